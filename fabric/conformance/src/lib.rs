//! One test suite for every fabric back end.
