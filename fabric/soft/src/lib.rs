//! An in-process InfiniBand switch, adapters and subnet administrator.
