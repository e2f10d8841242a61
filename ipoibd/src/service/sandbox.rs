//! Keeps the service from writing or running files. Unlike a mount namespace, Landlock needs no
//! look at the folders that it protects. On a kernel without Landlock, only the user's own rights
//! limit the service.

use std::path::Path;

use landlock::{
    ABI, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError, path_beneath_rules,
};

use super::RUNTIME_DIRECTORY;

/// Keeps the calling thread from writing or running any file.
pub fn forbid_writes() -> Result<(), RulesetError> {
    let all = AccessFs::from_write(ABI::V3) | AccessFs::Execute;
    Ruleset::default().handle_access(all)?.create()?.restrict_self().map(drop)
}

/// Confines the calling thread and the threads that it starts.
pub fn confine(socket: &Path) -> Result<(), RulesetError> {
    let writes = AccessFs::from_write(ABI::V3);
    let own = [Path::new(RUNTIME_DIRECTORY), &socket.with_file_name(".")].map(Path::to_owned);
    Ruleset::default()
        .handle_access(writes | AccessFs::Execute)?
        .create()?
        .add_rules(path_beneath_rules(own, writes))?
        // The systemd unit narrows these down to the devices and sysctls that are needed.
        .add_rules(path_beneath_rules(
            ["/dev", "/proc/sys"],
            AccessFs::WriteFile | AccessFs::Truncate,
        ))?
        .restrict_self()
        .map(drop)
}
