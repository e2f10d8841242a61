//! Assigned numbers.

pub mod protocol {
    pub const HOP_BY_HOP: u8 = 0;
    pub const ICMP: u8 = 1;
    pub const IGMP: u8 = 2;
    pub const UDP: u8 = 17;
    pub const ICMPV6: u8 = 58;
}

/// The low bytes of DHCP's UDP ports (RFC 2131, 4.1). Their high bytes are zero.
pub mod port {
    pub const DHCP_SERVER: u8 = 67;
    pub const DHCP_CLIENT: u8 = 68;
}
