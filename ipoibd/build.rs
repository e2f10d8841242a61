//! Sets `IPOIBD_VERSION`, which `ipoibd --version` prints.
//!
//! A release build from a git checkout names its commit, and the packages take their version from
//! that. A debug build does not, since every commit would then make it compile again.

use std::env;
use std::path::Path;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let is_release = env::var("PROFILE").is_ok_and(|profile| profile == "release");
    // An unpacked archive may lie inside a packager's repository, whose commits are not ours.
    let is_checkout = Path::new("../.git").exists();
    let mut version = env!("CARGO_PKG_VERSION").to_owned();
    if is_release && is_checkout {
        match last_commit() {
            Some(commit) => version = format!("{version} ({commit})"),
            None => println!("cargo::warning=`git log` failed, so --version will name no commit"),
        }
    }
    println!("cargo::rustc-env=IPOIBD_VERSION={version}");
}

/// The commit's hash and time, in a form that no setting of git's or time zone changes.
fn last_commit() -> Option<String> {
    // A checkout rewrites the first of these files, and a commit adds to the second.
    let files = git(&["rev-parse", "--git-path", "HEAD", "--git-path", "logs/HEAD"])?;
    for file in files.lines() {
        println!("cargo::rerun-if-changed={file}");
    }
    let date = "--date=format-local:%Y-%m-%d %H:%M:%S";
    let line = git(&["log", "-1", "--no-show-signature", "--format=%H %cd", date])?;
    let (hash, time) = line.trim().split_once(' ')?;
    Some(format!("{hash:.7} {time}"))
}

fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").args(arguments).env("TZ", "UTC").output().ok()?;
    String::from_utf8(output.stdout).ok().filter(|_| output.status.success())
}
