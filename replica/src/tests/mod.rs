//! These are inside the crate, since they run the protocol in the simulator and plant bugs in it.

mod api;
mod faults;
mod judge;
mod scenes;
mod suites;
mod workload;
mod world;
