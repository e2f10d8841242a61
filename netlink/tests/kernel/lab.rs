//! What needs the lab's kernel: bonds, VRFs and `ib_ipoib`.

use std::fs;
use std::os::unix::process::parent_id;
use std::process::{self, Command};

use ipoib_netlink::{LinkKind, Observer};
use wire::{Guid, PKey};

use crate::support::*;

#[test]
#[ignore = "runs in the lab, which has bonding"]
fn bond_in_a_bridge_fails_over() {
    isolated(|netlink| {
        ip("link add br0 up type bridge
            link add bond0 up master br0 type bond mode active-backup miimon 10
            link add one type veth peer name one-far
            link add two type veth peer name two-far
            link set one-far up
            link set two-far up
            link set one master bond0
            link set two master bond0");
        let [one, two, bond, bridge] = ["one", "two", "bond0", "br0"].map(index_of);
        let read = |index| stack(&netlink, index).unwrap();
        let is_standby = |index| read(index).base.standby;
        wait_for("the first slave", || (!is_standby(one)).then_some(()));
        assert!(is_standby(two));
        assert!(read(two).links().map(|link| link.index).eq([two, bond, bridge]));
        let kind = LinkKind::Bond { takes_active_mac: false, has_one_active_port: true };
        assert_eq!(read(two).masters[0].kind, kind);
        assert_eq!(ip_link("br0")["address"], read(two).top().mac.to_string());

        let mut observer = Observer::open(&netlink).unwrap();
        ip("link set one-far down");
        wait_for("an event that shows the failover", || {
            (observer.read(&netlink).unwrap().links && is_standby(one) && !is_standby(two))
                .then_some(())
        });
    });
}

#[test]
#[ignore = "runs in the lab, which has VRFs"]
fn a_vrf_gives_its_table_and_is_not_the_host() {
    isolated(|netlink| {
        let near = cable();
        ip("link add blue type vrf table 1000\nlink add br0 up master blue type bridge");
        for (master, top, table) in [
            ("master blue", near, Some(1000)),
            ("master br0", index_of("br0"), Some(1000)),
            ("nomaster", near, None),
        ] {
            ip(&format!("link set near {master}"));
            let stack = stack(&netlink, near).unwrap();
            assert_eq!((stack.top().index, stack.vrf_table), (top, table), "{master}");
        }
    });
}

#[test]
#[ignore = "runs in the lab, which has InfiniBand"]
fn kernel_interfaces_are_found_by_port_and_partition() {
    isolated(|netlink| {
        let mut names = fs::read_dir("/sys/class/infiniband/vib1/device/net").unwrap();
        let borrowed = Command::new("nsenter")
            .args(["--net", "--target", &parent_id().to_string(), "ip", "link", "set"])
            .arg(names.next().unwrap().unwrap().file_name())
            .args(["netns", &process::id().to_string(), "name", "lent"])
            .status();
        assert!(borrowed.unwrap().success());
        ip("link add link lent name child type ipoib pkey 0x8001
            link add bond0 type bond mode active-backup
            link set child master bond0");

        let mut found = netlink.kernel_ipoib().unwrap();
        found.sort_by_key(|interface| interface.pkey);
        let summary = found.iter().map(|it| (it.name.as_str(), it.up, it.guid, it.pkey));
        let guid = Guid(0x0014_05a1_b2c3_0011);
        let expected = [("child", true, guid, PKey(0x8001)), ("lent", false, guid, PKey::DEFAULT)];
        assert_eq!(summary.collect::<Vec<_>>(), expected);

        let mut observer = Observer::open(&netlink).unwrap();
        ip("link set lent up\nlink set lent down");
        // A child goes down with its parent.
        assert_eq!(
            observer.read(&netlink).unwrap().went_down,
            [found[0].index, found[1].index].into()
        );
    });
}
