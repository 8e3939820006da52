//! The shipped protocols in the simulator.

mod locks;
