//! Users and groups from the local files alone. The C library would also ask a directory server.

use std::fs;

use anyhow::Context;

use crate::diagnosis::Diagnosis;

/// Names the user that root's `run`, `reload` and `wait` are to become.
const USER_VARIABLE: &str = "IPOIBD_USER";

#[derive(Debug, PartialEq, Eq)]
pub struct Account {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

impl Account {
    /// The account that this process is to change to, if any.
    pub fn wanted() -> anyhow::Result<Option<Self>> {
        let name = std::env::var(USER_VARIABLE).unwrap_or_default();
        if name.is_empty() || !rustix::process::geteuid().is_root() {
            return Ok(None);
        }
        let cause = format!("{USER_VARIABLE} names {name:?}, who is not in /etc/passwd");
        let missing = Diagnosis::new(cause, "run `systemd-sysusers ipoibd.conf`");
        Ok(Some(Self::find(&name, &read("/etc/passwd")?, &read("/etc/group")?).ok_or(missing)?))
    }

    fn find(name: &str, passwd: &str, group: &str) -> Option<Self> {
        let [_, _, uid, gid] = entries(passwd).find(|[user, ..]| *user == name)?;
        let memberships =
            entries(group).filter(|[.., members]| members.split(',').any(|user| user == name));
        let groups = memberships.filter_map(|[_, _, gid, _]| gid.parse().ok()).collect();
        Some(Self { uid: uid.parse().ok()?, gid: gid.parse().ok()?, groups })
    }
}

/// The number of a group that is given by its number, or is in `/etc/group`.
pub fn local_group(name: &str) -> Option<u32> {
    let from_file =
        || entries(&read("/etc/group").ok()?).find(|entry| entry[0] == name)?[2].parse().ok();
    name.parse().ok().or_else(from_file)
}

fn read(path: &str) -> anyhow::Result<String> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {path}"))?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

/// The first four fields of each line, as passwd(5) and group(5) have them.
fn entries(text: &str) -> impl Iterator<Item = [&str; 4]> {
    text.lines()
        .filter_map(|line| line.trim().split(':').collect::<Vec<_>>().first_chunk().copied())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_account_has_the_groups_that_list_it() {
        let passwd =
            "root:x:0:0::/root:/bin/sh\n+::::::\nipoibd:x:990:980:IPoIB:/nonexistent:/bin/false\n";
        let group = "ipoibd:x:980:\nadm:x:4:syslog,ipoibd\n\nops:x:50:ipoibd2\n";
        let account = Account { uid: 990, gid: 980, groups: vec![4] };
        assert_eq!(
            ["ipoibd", "ipoib"].map(|name| Account::find(name, passwd, group)),
            [Some(account), None]
        );
    }
}
