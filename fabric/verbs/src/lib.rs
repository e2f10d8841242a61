//! The fabric back end for libibverbs and libibumad.
