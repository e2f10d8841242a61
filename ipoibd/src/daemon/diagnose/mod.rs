//! Finds out why a peer cannot be reached.
//!
//! `route` picks the interface. `inquiry` asks the link and the SA, in a task of its own, and
//! `diagnosis::peer` says what their answers mean.

mod inquiry;
mod route;
