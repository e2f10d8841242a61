//! Captures, through the control socket. The lab's tests have tshark decode them.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use fabric_soft::Subnet;
use serde_json::json;

use crate::support::*;

#[test]
fn a_capture_outlasts_the_restart_of_its_interface() {
    for interface in [None, Some("ipoib0")] {
        let [mut a, b] = hosts(&Subnet::default());
        let mut stream = UnixStream::connect(&a.config.socket).unwrap();
        let request = json!({"version": 1, "op": "capture", "interface": interface});
        writeln!(stream, "{request}").unwrap();
        stream.read_exact(&mut [0]).unwrap();

        a.settings().offload = false;
        a.reload();
        wait_for("the change", || !a.status().offload);
        a.await_up();
        await_traffic(&a, &b);
        let marker = noise(1, 64);
        let socket = a.inside(|| std::net::UdpSocket::bind("0.0.0.0:0")).unwrap();
        socket.send_to(&marker, (b.ipv4, 9)).unwrap();

        stream.set_nonblocking(true).unwrap();
        let mut file = Vec::new();
        wait_for("the datagram in the capture", || {
            // It ends with `WouldBlock`, and keeps what it has read.
            let _ = stream.read_to_end(&mut file);
            file.windows(marker.len()).any(|bytes| bytes == marker)
        });
    }
}
