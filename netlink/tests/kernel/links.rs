//! Reading and changing one interface.

use std::thread;

use ipoib_netlink::{AddrGenMode, LinkKind};
use wire::Mac;

use crate::support::*;

#[test]
fn reads_what_ip_set() {
    isolated(|netlink| {
        ip(
            "tuntap add tap0 mode tap\nlink set tap0 mtu 2044 address 02:00:00:00:0a:0b alias hi up",
        );
        let link = netlink.link_by_name("tap0").unwrap().unwrap();
        assert_eq!((link.index, link.kind, link.mtu), (index_of("tap0"), LinkKind::Tun, 2044));
        assert_eq!((link.mac, link.alias.as_deref()), (Mac([2, 0, 0, 0, 10, 11]), Some("hi")));
        assert_eq!((link.up, link.carrier, link.master), (true, false, None));
        assert_eq!(netlink.link_by_index(link.index).unwrap().as_ref(), Some(&link));
        assert!(netlink.links().unwrap().contains(&link));

        let near = netlink.link_by_index(cable()).unwrap().unwrap();
        assert_eq!((near.kind, near.carrier, near.alias), (LinkKind::Other, true, None));
        assert_eq!(netlink.kernel_ipoib().unwrap(), []);
    });
}

#[test]
fn ip_reads_what_was_set() {
    isolated(|netlink| {
        let near = cable();
        netlink.set_up(near, false).unwrap();
        netlink.set_mtu(near, 4092).unwrap();
        netlink.set_mac(near, Mac([2, 1, 2, 3, 4, 5])).unwrap();
        netlink.set_alias(near, "ipoibd vib0/1").unwrap();
        netlink.set_gso_max_segs(near, 32).unwrap();
        let shown = ip_link("near");
        assert_eq!(shown["mtu"], 4092);
        assert_eq!(shown["address"], "02:01:02:03:04:05");
        assert_eq!(shown["ifalias"], "ipoibd vib0/1");
        assert_eq!(shown["gso_max_segs"], 32);

        let is_up = || ip_link("near")["flags"].as_array().unwrap().contains(&"UP".into());
        assert!(!is_up());
        netlink.set_up(near, true).unwrap();
        assert!(is_up());
    });
}

#[test]
fn long_alias_is_cut_between_characters() {
    isolated(|netlink| {
        let near = cable();
        netlink.set_alias(near, &"é".repeat(40_000)).unwrap();
        assert_eq!(ip_link("near")["ifalias"], "é".repeat(127));
        netlink.set_alias(near, "").unwrap();
        assert!(ip_link("near")["ifalias"].is_null());
    });
}

#[test]
fn absent_interface_reads_as_nothing_and_cannot_be_changed() {
    isolated(|netlink| {
        for name in ["nothing", "", "lo:1", "lo\0", "a-name-that-is-far-too-long"] {
            assert_eq!(netlink.link_by_name(name).unwrap(), None, "{name:?}");
        }
        for index in [0, 999, u32::MAX] {
            assert_eq!(stack(&netlink, index), None);
            assert_eq!(netlink.addresses(index).unwrap(), []);
            assert_eq!(netlink.neighbours(index).unwrap(), []);
            assert!(groups(&netlink, &[index]).is_empty());
        }
        assert!(netlink.set_up(999, true).unwrap_err().is_gone());
        assert!(netlink.add_address(999, cidr("10.0.0.1/8")).unwrap_err().is_gone());
    });
}

#[test]
fn refusal_carries_the_kernels_explanation() {
    isolated(|netlink| {
        let near = cable();
        let error = netlink.set_mtu(near, 10).unwrap_err();
        assert_eq!(error.errno(), Some(libc::EINVAL));
        let start = format!("cannot set MTU 10 on interface {near}: mtu less than device minimum");
        assert!(error.to_string().starts_with(&start), "{error}");
    });
}

#[test]
fn ipv6_settings_round_trip() {
    isolated(|netlink| {
        let near = cable();
        let settings = || netlink.link_by_index(near).unwrap().unwrap().ipv6.unwrap();
        for (mode, name) in [(AddrGenMode::None, "none"), (AddrGenMode::Eui64, "eui64")] {
            netlink.set_addr_gen_mode(near, mode).unwrap();
            assert_eq!(ip_link("near")["inet6_addr_gen_mode"], name);
            assert_eq!(settings().addr_gen_mode, Some(mode));
        }
        ip("link set near addrgenmode random");
        assert_eq!(settings().addr_gen_mode, None);

        for (token, shown) in [("::7:2:1".parse().ok(), "::7:2:1"), (None, "::")] {
            netlink.set_ipv6_token(near, token).unwrap();
            assert_eq!(ip_json("token get dev near")[0]["token"], shown);
            assert_eq!(settings().token, token);
        }

        assert!(!settings().forwarding);
        ipv6_sysctl("near/forwarding", "1");
        assert!(settings().forwarding);
    });
}

#[test]
fn works_without_ipv6() {
    isolated(|netlink| {
        let near = cable();
        ipv6_sysctl("near/disable_ipv6", "1");
        // This one loses its IPv6 state altogether.
        ip("link set far mtu 1000");
        for index in [near, index_of("far")] {
            netlink.add_address(index, cidr("10.0.0.1/24")).unwrap();
            netlink.add_address(index, cidr("fd00::1/64")).unwrap_err();
            netlink.delete_address(index, cidr("fd00::1/64")).unwrap();
            let stack = stack(&netlink, index).unwrap();
            assert_eq!((stack.base.ipv6, stack.addresses(&stack.base).len()), (None, 1));
            assert!(groups(&netlink, &[index]).contains(&[224, 0, 0, 1].into()));
        }
    });
}

#[test]
fn long_list_is_whole_while_interfaces_come_and_go() {
    isolated(|netlink| {
        let pairs = |count, line: fn(u32) -> String| (0..count).map(line).collect::<String>();
        ip(&pairs(30, |i| format!("link add gone{i} type veth peer name other{i}\n")));
        ip(&pairs(50, |i| format!("link add stay{i}a type veth peer name stay{i}b\n")));
        let churn = thread::spawn(move || ip(&pairs(30, |i| format!("link del gone{i}\n"))));
        loop {
            let links = netlink.links().unwrap();
            assert_eq!(links.iter().filter(|link| link.name.starts_with("stay")).count(), 100);
            if churn.is_finished() {
                break churn.join().unwrap();
            }
        }
    });
}
