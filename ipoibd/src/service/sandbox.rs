//! Keeps the service from writing or running files. Unlike a mount namespace, Landlock needs no
//! look at the folders that it protects. A kernel without it leaves only the user's own rights.

use std::path::Path;

use landlock::{
    ABI, AccessFs, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError, path_beneath_rules,
};

use super::RUNTIME_DIRECTORY;

/// Holds for the calling thread and those that it starts.
pub fn confine(socket: &Path) -> Result<(), RulesetError> {
    let writes = AccessFs::from_write(ABI::V3);
    let own = [Path::new(RUNTIME_DIRECTORY), &socket.with_file_name(".")].map(Path::to_owned);
    Ruleset::default()
        .handle_access(writes | AccessFs::Execute)?
        .create()?
        .add_rules(path_beneath_rules(own, writes))?
        // The unit says which devices and which sysctls.
        .add_rules(path_beneath_rules(
            ["/dev", "/proc/sys"],
            AccessFs::WriteFile | AccessFs::Truncate,
        ))?
        .restrict_self()
        .map(drop)
}
