//! `ipoibd capture`: saves the daemon's pcapng stream in whole blocks.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::num::NonZeroU64;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use pcap_file::pcapng::blocks::interface_statistics::InterfaceStatisticsOption;
use pcap_file::pcapng::{Block, PcapNgReader, PcapNgWriter};

use super::args::DaemonArgs;
use crate::control::client::{ANSWER_TIMEOUT, Client};
use crate::control::protocol::{Message, Request};
use crate::diagnosis::Diagnosis;
use crate::output::remark;

#[derive(Debug, Args)]
pub struct CaptureArgs {
    /// The file to write, or - for standard output
    #[arg(long, short, value_name = "FILE")]
    pub write: PathBuf,
    /// Stop after this many packets
    #[arg(long, short)]
    pub count: Option<NonZeroU64>,
    /// Only this interface, and its port's subnet administration
    #[arg(long, short, value_name = "NAME")]
    pub interface: Option<String>,
    /// Leave out subnet administration, for readers such as tcpdump that take one link type
    #[arg(long)]
    pub no_sa: bool,
    #[command(flatten)]
    pub daemon: DaemonArgs,
}

#[derive(Default)]
struct Totals {
    captured: u64,
    dropped: u64,
}

pub fn main(args: CaptureArgs) -> Result<()> {
    let CaptureArgs { write: path, count, interface, no_sa, daemon } = args;
    let mut client = Client::connect(&daemon.socket, ANSWER_TIMEOUT)?;
    client.request::<Message>(&Request::Capture { interface, count, sa: Some(!no_sa) })?;
    // The file is created only now, so that a refusal leaves an earlier one alone.
    let cannot_write = || format!("cannot write to {}", path.display());
    let file = create(&path).with_context(cannot_write)?;
    client.follow_until_interrupted()?;
    remark("capturing");
    let Totals { captured, dropped } = copy(&mut client, file).with_context(cannot_write)?;
    remark(format!("{captured} packets captured, {dropped} missed"));
    if count.is_some_and(|count| count.get() == captured) { Ok(()) } else { client.finish() }
}

fn create(path: &Path) -> Result<File> {
    let file = if path == Path::new("-") {
        io::stdout().as_fd().try_clone_to_owned()?.into()
    } else {
        File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?
    };
    ensure!(!file.is_terminal(), Diagnosis::new("it is a terminal", "pipe it to `tshark -r -`"));
    Ok(file)
}

/// Copies until the stream ends. A block that the daemon's death cut off is left out.
fn copy(client: &mut Client, mut file: File) -> Result<Totals> {
    let mut totals = Totals::default();
    let mut encoder = PcapNgWriter::new(Vec::new())?;
    file.write_all(encoder.get_ref())?;
    let Ok(mut reader) = PcapNgReader::new(client.raw()) else { return Ok(totals) };
    while let Some(Ok((block, _))) = reader.next_block() {
        encoder.get_mut().clear();
        encoder.write_block(&block)?;
        file.write_all(encoder.get_ref())?;
        match block {
            Block::EnhancedPacket(_) => totals.captured += 1,
            Block::InterfaceStatistics(statistics) => {
                if let [InterfaceStatisticsOption::IsbOsDrop(dropped)] = statistics.options[..] {
                    totals.dropped = dropped;
                }
            }
            _ => {}
        }
    }
    Ok(totals)
}
