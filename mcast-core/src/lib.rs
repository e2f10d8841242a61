//! Reference-counted InfiniBand multicast joins and path queries, with no I/O.
