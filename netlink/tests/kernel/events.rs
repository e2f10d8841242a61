//! What the observer reports.

use std::collections::BTreeSet;

use ipoib_netlink::{News, Observer};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, SendFlags, SocketType};

use crate::support::*;

fn is_readable(observer: &Observer) -> bool {
    poll(&mut [PollFd::new(observer, PollFlags::IN)], Some(&Timespec::default())).unwrap() == 1
}

#[test]
fn each_kind_of_change_touches_its_interface() {
    isolated(|netlink| {
        let mut observer = Observer::open(&netlink).unwrap();
        assert!(!is_readable(&observer));
        assert_eq!(observer.read(&netlink).unwrap(), News::default());
        let loopback = index_of("lo");
        let touched = News { touched: [loopback].into(), ..News::default() };

        ipv6_sysctl("lo/forwarding", "1");
        assert!(is_readable(&observer));
        assert!(observer.read(&netlink).unwrap().touches(loopback));
        for command in ["add 10.0.0.1/8", "del 10.0.0.1/8"] {
            ip(&format!("address {command} dev lo"));
            assert_eq!(observer.read(&netlink).unwrap(), touched, "{command}");
        }
        assert!(!is_readable(&observer));
        ip("address add fd00::1/64 dev lo nodad");
        wait_for("the IPv6 address", || {
            observer.read(&netlink).unwrap().touches(loopback).then_some(())
        });
    });
}

#[test]
fn quick_down_and_up_is_seen_and_a_new_link_is_not_mistaken_for_it() {
    isolated(|netlink| {
        let mut observer = Observer::open(&netlink).unwrap();
        let near = cable();
        assert_eq!(observer.read(&netlink).unwrap().went_down, BTreeSet::new());
        // This takes the carrier from `far`, which is not the same thing.
        ip("link set near down\nlink set near up");
        assert_eq!(observer.read(&netlink).unwrap().went_down, [near].into());
    });
}

#[test]
fn a_move_is_told_from_a_release_and_a_deletion() {
    isolated(|netlink| {
        cable();
        let far = index_of("far");
        let elsewhere = Elsewhere::new();
        let mut observer = Observer::open(&netlink).unwrap();
        let mut moved_by = |commands: &str| {
            ip(commands);
            let changes = observer.read(&netlink).unwrap();
            assert!(changes.links);
            changes.moved
        };
        let through_a_bridge =
            "link add br0 type bridge\nlink set near master br0\nlink set near nomaster";
        assert_eq!(moved_by(through_a_bridge), [].into());
        let away = format!("link set far netns {}", elsewhere.pid());
        assert_eq!(moved_by(&away), [far].into());
        assert_eq!(moved_by("link del near"), [].into());
    });
}

#[test]
fn overflow_reports_everything_and_listening_goes_on() {
    isolated(|netlink| {
        let near = cable();
        let mut observer = Observer::open(&netlink).unwrap();
        net::sockopt::set_socket_recv_buffer_size(&observer, 8192).unwrap();
        for mtu in 2000..2100 {
            netlink.set_mtu(near, mtu).unwrap();
        }
        let changes = observer.read(&netlink).unwrap();
        assert!(changes.overflowed && changes.links && changes.touches(index_of("far")));
        netlink.set_up(near, false).unwrap();
        assert_eq!(observer.read(&netlink).unwrap().went_down, [near].into());
    });
}

#[test]
fn only_the_kernel_is_believed() {
    isolated(|netlink| {
        let mut observer = Observer::open(&netlink).unwrap();
        let port = SocketAddrNetlink::try_from(net::getsockname(&observer).unwrap()).unwrap();
        let mut message = [0; 32];
        message[..4].copy_from_slice(&32_u32.to_ne_bytes());
        message[4..6].copy_from_slice(&libc::RTM_DELLINK.to_ne_bytes());
        let sender = net::socket(AddressFamily::NETLINK, SocketType::RAW, None).unwrap();
        net::sendto(sender, &message, SendFlags::empty(), &SocketAddrNetlink::new(port.pid(), 0))
            .unwrap();
        assert!(is_readable(&observer));
        assert_eq!(observer.read(&netlink).unwrap(), News::default());
    });
}
