//! Subnet managers and adapters that differ from OpenSM on a plain port.

use std::time::Duration;

use fabric_soft::{SaQuirk, Subnet};
use wire::PKey;

use crate::support::*;

#[test]
fn traffic_flows_and_an_eviction_is_repaired_under_each_quirk() {
    for quirk in SaQuirk::EACH {
        let subnet = Subnet::default();
        let [a, b] = hosts_with(&subnet, |host| {
            host.adapter.set_sa_quirk(quirk, true);
            host.config.audit_interval = Some(Duration::from_millis(200));
        });
        await_traffic(&a, &b);
        let group = ip("239.1.1.1");
        let listener = Listener::join(&a, group);
        listener.await_from(&b);
        let audit = if quirk == SaQuirk::OmniPathMtu { "table" } else { "rejoin" };
        wait_for(audit, || a.status().audit.as_deref() == Some(audit));

        for evicted in [broadcast(PKey::DEFAULT), mgid(group)] {
            a.adapter.delete_membership(evicted);
            wait_for("the repair", || a.adapter.memberships().contains_key(&evicted));
        }
        drop(listener);
        wait_for("the leave", || !a.adapter.memberships().contains_key(&mgid(group)));
        assert_eq!(a.status().sm_reachable, Some(true));
    }
}
