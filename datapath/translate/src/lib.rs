//! Rewrites the packets that carry link-layer addresses, between Ethernet and IPoIB.
