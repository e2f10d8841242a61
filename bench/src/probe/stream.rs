//! A seeded TCP stream, which the receiver compares byte for byte.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};

use anyhow::{Context, Result, ensure};
use socket2::SockRef;

use crate::process::GRACE_TIME;

const BLOCK: usize = 1 << 16;
const BLOCKS: usize = 1 << 10;

fn blocks() -> impl Iterator<Item = Vec<u8>> {
    let mut random = fastrand::Rng::with_seed(4391);
    (0..BLOCKS).map(move |_| {
        let mut block = vec![0; BLOCK];
        random.fill(&mut block);
        block
    })
}

pub fn send(checker: SocketAddr) -> Result<()> {
    let mut stream = TcpStream::connect_timeout(&checker, GRACE_TIME)?;
    stream.set_write_timeout(Some(GRACE_TIME))?;
    Ok(blocks().try_for_each(|block| stream.write_all(&block))?)
}

/// Prints the number of bytes, if all were right.
pub fn check(local: Ipv4Addr) -> Result<()> {
    let listener = TcpListener::bind((local, 0))?;
    // This limits the wait for a connection, and the connection inherits it.
    SockRef::from(&listener).set_read_timeout(Some(GRACE_TIME))?;
    println!("ready {}", listener.local_addr()?);
    println!("{}", compare(listener.accept().context("no connection came")?.0)?);
    Ok(())
}

fn compare(mut stream: impl Read) -> Result<usize> {
    let mut block = vec![0; BLOCK];
    let mut bytes = 0;
    for expected in blocks() {
        stream.read_exact(&mut block).with_context(|| format!("cut off after {bytes} bytes"))?;
        ensure!(block == expected, "damaged within the {BLOCK} bytes after {bytes}");
        bytes += BLOCK;
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damage_and_loss_are_noticed() {
        let mut bytes = blocks().take(2).collect::<Vec<_>>().concat();
        assert_eq!(compare(&bytes[..]).unwrap_err().to_string(), "cut off after 131072 bytes");
        bytes[BLOCK + 5] ^= 1;
        assert!(compare(&bytes[..]).unwrap_err().to_string().starts_with("damaged"));
    }
}
