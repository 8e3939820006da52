//! What lies between a node's layers, with real threads, files and TCP: locks, two-phase commit and the
//! replicated store have one identity, one admission, one change of members and one lifecycle.

mod admission;
mod disk;
mod fast_lane;
mod identity;
mod lifecycle;
mod machines;
mod members;
