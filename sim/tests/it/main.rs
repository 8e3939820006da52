//! The shipped protocols in the simulator.

mod locks;
mod membership;
