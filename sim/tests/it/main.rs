//! The shipped protocols in the simulator.

mod locks;
mod membership;
mod models;
mod scripted;
mod seeds;
mod stored;
