//! These are inside the crate, since they run the protocol in the simulator and plant bugs in it.

mod api;
mod branches;
mod faults;
mod formats;
mod judge;
mod nonsense;
mod reads;
mod restores;
mod scenes;
mod upgrades;
mod workload;
mod world;
