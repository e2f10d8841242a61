//! The TAP's MTU: the link's, unless the settings or an administrator want a lower one.

use wire::{Mtu, ipoib};

/// What every IPoIB link of today offers, for an interface that has not met its link yet.
const USUAL: u32 = 2044;

#[derive(Debug)]
pub struct MtuPolicy {
    /// The settings' limit, or the one that someone has set on the TAP since.
    limit: Option<u32>,
    link: Option<u32>,
    /// What the TAP had when we last set or saw it.
    current: u32,
}

impl MtuPolicy {
    pub fn initial(configured: Option<u16>) -> u32 {
        configured.map_or(USUAL, u32::from)
    }

    /// An MTU that no link would give is taken to be an administrator's.
    pub fn new(configured: Option<u16>, current: u32) -> Self {
        let is_a_links = Mtu::from_bytes(current as usize + ipoib::HEADER_LEN).is_some();
        let limit = configured.map(u32::from).or((!is_a_links).then_some(current));
        Self { limit, link: None, current }
    }

    pub fn set_limit(&mut self, configured: Option<u16>) {
        self.limit = configured.map(u32::from);
    }

    pub fn set_link(&mut self, mtu: usize) {
        self.link = Some(mtu as u32);
    }

    /// Takes note of the TAP's MTU. Raising it to the link's or beyond lifts the limit.
    pub fn observe(&mut self, mtu: u32) {
        if std::mem::replace(&mut self.current, mtu) != mtu {
            self.limit = self.link.is_none_or(|link| mtu < link).then_some(mtu);
        }
    }

    pub fn wanted(&self) -> u32 {
        self.limit.into_iter().chain(self.link).min().unwrap_or(self.current)
    }

    /// The MTU to set, which from now on is not taken for an administrator's doing.
    pub fn commit(&mut self) -> u32 {
        self.current = self.wanted();
        self.current
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after_link(policy: &mut MtuPolicy, link: usize) -> u32 {
        policy.set_link(link);
        let mtu = policy.commit();
        policy.observe(mtu);
        mtu
    }

    #[test]
    fn it_follows_the_link_both_ways() {
        let mut policy = MtuPolicy::new(None, USUAL);
        assert_eq!(
            [4092, 1020, 2044].map(|link| after_link(&mut policy, link)),
            [4092, 1020, 2044]
        );
    }

    #[test]
    fn a_lowered_mtu_is_kept_and_only_clamped() {
        let mut policy = MtuPolicy::new(None, USUAL);
        after_link(&mut policy, 2044);
        policy.observe(1500);
        assert_eq!(
            [4092, 1020, 2044].map(|link| after_link(&mut policy, link)),
            [1500, 1020, 1500]
        );
    }

    #[test]
    fn a_raised_mtu_is_clamped_and_follows_the_link_again() {
        let mut policy = MtuPolicy::new(Some(1500), 1500);
        after_link(&mut policy, 2044);
        policy.observe(9000);
        assert_eq!([2044, 4092].map(|link| after_link(&mut policy, link)), [2044, 4092]);
    }

    #[test]
    fn an_adopted_interface_keeps_only_an_administrators_mtu() {
        assert_eq!(after_link(&mut MtuPolicy::new(None, 1400), 4092), 1400);
        assert_eq!(after_link(&mut MtuPolicy::new(None, 2044), 4092), 4092);
    }
}
