//! Configures a Linux interface and follows its state, addresses and groups.
