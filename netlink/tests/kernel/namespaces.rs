//! The links of other namespaces.

use crate::support::{Elsewhere, cable, ip, isolated};

#[test]
fn a_macvlan_in_another_namespace_is_found_on_its_parent_and_a_veth_is_not() {
    isolated(|netlink| {
        let (near, pod) = (cable(), Elsewhere::new());
        ip(&format!("link add eth0 link near type macvlan\nlink set eth0 netns {}", pod.pid()));
        ip(&format!("link set far netns {}", pod.pid()));
        let children = netlink.foreign_children().unwrap();
        let found: Vec<_> = children.iter().map(|link| (&*link.name, link.parent)).collect();
        assert_eq!(found, [("eth0", Some(near))]);
        assert_eq!(netlink.foreign_kernel_ipoib().unwrap(), []);
    });
}
