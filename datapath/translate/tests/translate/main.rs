//! Checks the crate against captures of Linux and dnsmasq, the RFCs' layouts and etherparse.

mod arp;
mod dhcp;
mod fragment;
mod icmp;
mod ip;
mod membership;
mod ndp;
mod support;
