//! Checksums, segmentation and coalescing, as functions over byte slices.
