//! Which TAPs NetworkManager's profiles expect to have one queue.
//!
//! A profile applies only to a TAP of the kind that it describes. With a TAP of the other kind, a
//! node would come up without its addresses.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::OnceLock;

const PROFILES: [&str; 3] = [
    "/etc/NetworkManager/system-connections",
    "/run/NetworkManager/system-connections",
    "/usr/lib/NetworkManager/system-connections",
];
const LONGEST_PROFILE: u64 = 1 << 20;

/// For each TAP that has profiles, whether one of them takes several queues.
static IS_MULTI_QUEUE: OnceLock<BTreeMap<String, bool>> = OnceLock::new();

/// Only root can read the profiles, so call this before the daemon changes its user.
pub fn read_profiles() {
    IS_MULTI_QUEUE.get_or_init(|| multi_queue_by_name(&PROFILES.map(Path::new)));
}

pub fn expects_one_queue(name: &str) -> bool {
    IS_MULTI_QUEUE.get().and_then(|kinds| kinds.get(name)) == Some(&false)
}

fn multi_queue_by_name(folders: &[&Path]) -> BTreeMap<String, bool> {
    let paths = folders.iter().flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.path());
    let is_plain = |data: fs::Metadata| data.is_file() && data.len() <= LONGEST_PROFILE;
    let files = paths.filter(|path| fs::metadata(path).is_ok_and(is_plain));
    let mut kinds = BTreeMap::new();
    for text in files.filter_map(|path| fs::read_to_string(path).ok()) {
        let pairs = text.lines().filter_map(|line| line.split_once('='));
        let keys: BTreeMap<_, _> = pairs.map(|(key, value)| (key.trim(), value.trim())).collect();
        if let (Some(&"tun"), Some(&name)) = (keys.get("type"), keys.get("interface-name")) {
            let is_multi_queue = matches!(keys.get("multi-queue"), Some(&("true" | "1")));
            *kinds.entry(name.to_owned()).or_default() |= is_multi_queue;
        }
    }
    kinds
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tap_may_have_several_queues_if_any_of_its_profiles_says_so() {
        let folder = tempfile::tempdir().unwrap();
        let profiles = [
            ("tun", "old", "#multi-queue=true"),
            ("tun", "new", "multi-queue = true\r"),
            ("tun", "both", "multi-queue=1"),
            ("tun", "both", "multi-queue=false"),
            ("infiniband", "ib0", ""),
        ];
        for (number, (kind, name, line)) in profiles.into_iter().enumerate() {
            let text = format!("[connection]\ntype={kind}\ninterface-name={name}\n[tun]\n{line}\n");
            fs::write(folder.path().join(number.to_string()), text).unwrap();
        }
        let expected = [("both", true), ("new", true), ("old", false)];
        assert_eq!(
            multi_queue_by_name(&[Path::new("/absent"), folder.path()]),
            expected.map(|(name, is)| (name.into(), is)).into()
        );
    }
}
