//! The least that any program between two TAPs must do: read each frame, and write it.

use std::os::fd::AsFd;
use std::thread;

use anyhow::Result;
use datapath::Tap;
use rustix::io::{ioctl_fionbio, read, write};

/// Room for the largest super-packet and its headers.
const FRAME_BYTES: usize = 65 * 1024;

/// Joins `tap1` and `tap2`, with ipoibd's offloads, until it is killed.
pub fn run() -> Result<()> {
    let [one, other] = [Tap::open("tap1", true, None)?, Tap::open("tap2", true, None)?];
    for tap in [&one, &other] {
        ioctl_fionbio(tap, false)?;
        tap.set_carrier(true)?;
    }
    println!("ready");
    thread::scope(|scope| {
        scope.spawn(|| copy(&other, &one));
        copy(&one, &other);
    });
    Ok(())
}

fn copy(from: &impl AsFd, to: &impl AsFd) {
    let mut frame = vec![0; FRAME_BYTES];
    while let Ok(len) = read(from, &mut frame) {
        // A TAP that is still down refuses the frame.
        let _ = write(to, &frame[..len]);
    }
}
