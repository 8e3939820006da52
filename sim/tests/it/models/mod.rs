//! Model checking: stateright tries every schedule of the shipped code on a few nodes, within bounds.
//!
//! The tests that are ignored have deeper bounds. `docs/testing.md` states them all.

mod cluster;
mod coordinator;
mod elections;
mod explore;
mod locks;
mod sessions;
mod views;
