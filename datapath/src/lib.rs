//! Forwarding between an Ethernet TAP and an IPoIB queue pair.
