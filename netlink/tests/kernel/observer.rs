//! Following a namespace by its events.

use ipoib_netlink::{Netlink, Observer};
use wire::Mac;

use crate::support::*;

fn names_above(observer: &Observer, netlink: &Netlink, index: u32) -> [Vec<String>; 2] {
    let stack = observer.stack(netlink, index).unwrap().unwrap();
    [stack.masters, stack.branches].map(|links| links.into_iter().map(|link| link.name).collect())
}

#[test]
fn a_stack_is_followed_at_any_depth_and_only_its_changes_touch_it() {
    isolated(|netlink| {
        let near = cable();
        ip("link add br0 type bridge\nlink set near master br0");
        let mut observer = Observer::open(&netlink).unwrap();
        ip("link add link br0 name mv0 type macvlan
            link add br1 type bridge
            link set mv0 master br1
            link add link br1 name mv1 type macvlan
            link add link far name apart type macvlan");
        assert!(observer.read(&netlink).unwrap().touches(index_of("br0")));
        assert_eq!(
            names_above(&observer, &netlink, near),
            [vec!["br0"], vec!["mv0", "br1", "mv1"]]
        );

        ip("link delete mv1\nlink add other type veth peer name another");
        let news = observer.read(&netlink).unwrap();
        assert!(news.touches(index_of("other")) && !news.touches(index_of("mv0")));
        assert_eq!(names_above(&observer, &netlink, near), [vec!["br0"], vec!["mv0", "br1"]]);
    });
}

#[test]
fn the_return_of_ipv6_is_news_though_it_brings_no_address() {
    isolated(|netlink| {
        let near = cable();
        ipv6_sysctl("near/addr_gen_mode", "1");
        wait_for("the carrier", || (ip_link("near")["operstate"] == "UP").then_some(()));
        ipv6_sysctl("near/disable_ipv6", "1");
        let mut observer = Observer::open(&netlink).unwrap();
        ipv6_sysctl("near/disable_ipv6", "0");
        assert!(observer.read(&netlink).unwrap().touches(near));
    });
}

#[test]
fn macvlans_in_other_namespaces_show_as_secondary_macs() {
    isolated(|netlink| {
        let (near, elsewhere) = (cable(), Elsewhere::new());
        let pid = elsewhere.pid();
        ip(&format!(
            "link add link near name pod address 02:00:00:00:00:21 netns {pid} type macvlan"
        ));
        assert_eq!(netlink.secondary_macs(near).unwrap(), []);
        elsewhere.on_thread(|| ip("link set pod up"));
        assert_eq!(netlink.secondary_macs(near).unwrap(), [Mac([2, 0, 0, 0, 0, 0x21])]);
    });
}

#[test]
fn isolation_shows_in_the_kernels_settings_and_is_undone() {
    isolated(|netlink| {
        let (near, observer) = (cable(), Observer::open(&netlink).unwrap());
        let read = || observer.stack(&netlink, near).unwrap().unwrap().base;
        for (on, expected) in [(true, ["8\n", "1\n", "1\n"]), (false, ["0\n"; 3])] {
            netlink.set_isolated(&read(), on).unwrap();
            let files =
                ["4/conf/near/arp_ignore", "4/conf/near/rp_filter", "6/conf/near/disable_ipv6"];
            let read_file = |name| std::fs::read_to_string(format!("/proc/sys/net/ipv{name}"));
            assert_eq!(files.map(|name| read_file(name).unwrap()), expected);
            assert_eq!((read().ipv4.is_isolated(), read().ipv6.is_none()), (on, on));
        }
    });
}
