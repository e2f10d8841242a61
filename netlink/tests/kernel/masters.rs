//! An interface in a bridge.

use ipoib_netlink::Observer;
use wire::Mac;

use crate::support::*;

#[test]
fn alone_it_is_the_host() {
    isolated(|netlink| {
        let near = cable();
        let stack = stack(&netlink, near).unwrap();
        assert!(stack.links().map(|link| link.index).eq([near]));
        assert_eq!(ip_link("near")["address"], stack.top().mac.to_string());
        assert_eq!((stack.base.standby, stack.vrf_table), (false, None));
        assert_eq!(netlink.set_multicast_router(near).unwrap_err().errno(), Some(libc::EOPNOTSUPP));
    });
}

#[test]
fn in_a_bridge_the_bridge_is_the_host() {
    isolated(|netlink| {
        let near = cable();
        ip("link add br0 up address 02:00:00:00:00:bb type bridge
            link set near master br0
            address add 10.0.0.1/24 dev br0
            address add 10.0.1.1/24 dev near
            address add 10.0.2.1/24 dev far");
        let stack = stack(&netlink, near).unwrap();
        assert!(stack.links().map(|link| link.index).eq([near, index_of("br0")]));
        assert_eq!(stack.top().mac, Mac([2, 0, 0, 0, 0, 0xbb]));
        assert!(stack.top().kind.is_switch() && !stack.base.standby);
        let addresses = stack.links().flat_map(|link| stack.addresses(link));
        let ipv4 = addresses.map(|found| found.cidr).filter(|cidr| cidr.address.is_ipv4());
        assert_eq!(ipv4.collect::<Vec<_>>(), ["10.0.1.1/24", "10.0.0.1/24"].map(cidr));
    });
}

#[test]
fn a_switch_that_is_not_up_is_not_the_host() {
    isolated(|netlink| {
        let near = cable();
        ip("link add br0 type bridge\nlink set near master br0");
        let stack = stack(&netlink, near).unwrap();
        assert_eq!((stack.top().index, stack.last().index), (near, index_of("br0")));
        assert!(stack.is_opaque());
    });
}

#[test]
fn port_becomes_a_multicast_router_once() {
    isolated(|netlink| {
        ip("link add br0 type bridge\nlink add near master br0 type veth peer name far");
        let near = index_of("near");
        netlink.set_multicast_router(near).unwrap();
        assert_eq!(ip_link("near")["linkinfo"]["info_slave_data"]["multicast_router"], 2);
        let mut observer = Observer::open(&netlink).unwrap();
        netlink.set_multicast_router(near).unwrap();
        assert!(!observer.read(&netlink).unwrap().links);
    });
}
