//! The arguments of `ipoibd demo`.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgAction, Args};
use wire::Mtu;

use crate::config::value;

#[derive(Clone, Debug, Args)]
pub struct DemoArgs {
    /// Run no traffic, and keep the hosts until interrupted
    #[arg(long)]
    pub keep: bool,
    /// How many hosts to make
    #[arg(long, value_name = "N", default_value_t = 2)]
    #[arg(value_parser = clap::value_parser!(u8).range(2..=254))]
    pub hosts: u8,
    /// Name the namespaces P1 to PN
    #[arg(long, value_name = "P", value_parser = value::namespace_prefix)]
    pub prefix: Option<String>,
    /// The broadcast group's MTU
    #[arg(long, value_name = "BYTES", default_value = "2048")]
    #[arg(value_parser = PossibleValuesParser::new(["2048", "4096"])
        .try_map(|bytes| value::ib_mtu(&bytes)))]
    pub ib_mtu: Mtu,
    /// Segment and coalesce TCP in the daemon
    #[arg(long, value_name = "on|off", default_value = "on")]
    #[arg(action = ArgAction::Set, value_parser = value::switch)]
    pub offload: bool,
    /// How many threads move each host's packets
    #[arg(long, value_name = "N", default_value = "1", value_parser = value::workers)]
    pub workers: usize,
}
