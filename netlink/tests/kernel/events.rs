//! What the monitor reports.

use std::collections::BTreeSet;

use ipoib_netlink::{Changes, Monitor};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, SendFlags, SocketType};

use crate::support::*;

fn is_readable(monitor: &Monitor) -> bool {
    poll(&mut [PollFd::new(monitor, PollFlags::IN)], Some(&Timespec::default())).unwrap() == 1
}

#[test]
fn each_kind_of_change_sets_its_flag() {
    isolated(|_| {
        let mut monitor = Monitor::open().unwrap();
        assert!(!is_readable(&monitor) && !monitor.drain().unwrap().any());
        let links = Changes { links: true, ..Changes::default() };
        let addresses = Changes { addresses: true, ..Changes::default() };

        ipv6_sysctl("lo/forwarding", "1");
        assert!(is_readable(&monitor));
        assert_eq!(monitor.drain().unwrap(), links);
        for command in ["add 10.0.0.1/8", "del 10.0.0.1/8"] {
            ip(&format!("address {command} dev lo"));
            assert_eq!(monitor.drain().unwrap(), addresses, "{command}");
        }
        assert!(!is_readable(&monitor));
        ip("address add fd00::1/64 dev lo nodad");
        wait_for("the IPv6 address", || monitor.drain().unwrap().addresses.then_some(()));
    });
}

#[test]
fn quick_down_and_up_is_seen_and_a_new_link_is_not_mistaken_for_it() {
    isolated(|_| {
        let mut monitor = Monitor::open().unwrap();
        let near = cable();
        assert_eq!(monitor.drain().unwrap().went_down, BTreeSet::new());
        // This takes the carrier from `far`, which is not the same thing.
        ip("link set near down\nlink set near up");
        assert_eq!(monitor.drain().unwrap().went_down, [near].into());
    });
}

#[test]
fn released_moved_and_deleted_are_told_apart() {
    isolated(|_| {
        let (near, far) = (cable(), index_of("far"));
        let elsewhere = Elsewhere::new();
        let mut monitor = Monitor::open().unwrap();
        let mut deleted_and_moved = |commands: &str| {
            ip(commands);
            let changes = monitor.drain().unwrap();
            assert!(changes.links);
            [changes.deleted, changes.moved].map(Vec::from_iter)
        };
        let through_a_bridge =
            "link add br0 type bridge\nlink set near master br0\nlink set near nomaster";
        assert_eq!(deleted_and_moved(through_a_bridge), [[], []] as [[u32; 0]; 2]);
        let away = format!("link set far netns {}", elsewhere.pid());
        assert_eq!(deleted_and_moved(&away), [vec![], vec![far]]);
        assert_eq!(deleted_and_moved("link del near"), [vec![near], vec![]]);
    });
}

#[test]
fn overflow_reports_everything_and_listening_goes_on() {
    isolated(|netlink| {
        let near = cable();
        let mut monitor = Monitor::open().unwrap();
        net::sockopt::set_socket_recv_buffer_size(&monitor, 8192).unwrap();
        for mtu in 2000..2100 {
            netlink.set_mtu(near, mtu).unwrap();
        }
        let changes = monitor.drain().unwrap();
        assert!(changes.overflowed && changes.links && changes.addresses && changes.groups);
        netlink.set_up(near, false).unwrap();
        assert_eq!(monitor.drain().unwrap().went_down, [near].into());
    });
}

#[test]
fn only_the_kernel_is_believed() {
    isolated(|_| {
        let mut monitor = Monitor::open().unwrap();
        let port = SocketAddrNetlink::try_from(net::getsockname(&monitor).unwrap()).unwrap();
        let mut message = [0; 32];
        message[..4].copy_from_slice(&32_u32.to_ne_bytes());
        message[4..6].copy_from_slice(&libc::RTM_DELLINK.to_ne_bytes());
        let sender = net::socket(AddressFamily::NETLINK, SocketType::RAW, None).unwrap();
        net::sendto(sender, &message, SendFlags::empty(), &SocketAddrNetlink::new(port.pid(), 0))
            .unwrap();
        assert!(is_readable(&monitor));
        assert_eq!(monitor.drain().unwrap(), Changes::default());
    });
}
