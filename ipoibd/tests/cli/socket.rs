//! The control socket's file.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use ipoibd::control::server::Listener;
use tempfile::TempDir;

use crate::mock::assert_has;

fn refusal(path: &Path, group: Option<&str>) -> String {
    format!("{:#}", Listener::bind(path, group).unwrap_err())
}

#[test]
fn is_made_for_its_group_alone_and_removed() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("new/control.sock");
    // Only root can give a file to a group that it is not in.
    let own = rustix::process::getegid().as_raw();
    let gid = if rustix::process::geteuid().is_root() { own + 1 } else { own };
    let listener = Listener::bind(&path, Some(&gid.to_string())).unwrap();
    let file = fs::metadata(&path).unwrap();
    assert_eq!((file.mode() & 0o7777, file.gid()), (0o660, gid));
    drop(listener);
    assert!(!path.exists());
    assert_has(&refusal(&path, Some("no such group")), "there is no group named no such group");
    assert!(!path.exists());
}

#[test]
fn replaces_only_a_stale_socket() {
    let directory = TempDir::new().unwrap();
    let [stale, file] = ["stale", "file"].map(|name| directory.path().join(name));
    // Never having listened, it is stale even while a child of another test still holds it.
    let socket = socket2::Socket::new(socket2::Domain::UNIX, socket2::Type::STREAM, None).unwrap();
    socket.bind(&socket2::SockAddr::unix(&stale).unwrap()).unwrap();
    let _live = Listener::bind(&stale, None).unwrap();
    assert_has(&refusal(&stale, None), "already running");
    UnixStream::connect(&stale).unwrap();

    fs::write(&file, "precious").unwrap();
    assert_has(&refusal(&file, None), "is not a socket");
    assert_eq!(fs::read_to_string(&file).unwrap(), "precious");
}

#[test]
fn leaves_a_successor_s_socket_alone() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("control.sock");
    let first = Listener::bind(&path, None).unwrap();
    fs::remove_file(&path).unwrap();
    let _second = UnixListener::bind(&path).unwrap();
    drop(first);
    UnixStream::connect(&path).unwrap();
}
