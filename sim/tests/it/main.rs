//! The shipped protocols in the simulator.

mod algorithms;
mod membership;
mod models;
mod planted;
mod scripted;
mod seeds;
mod stored;
mod suite;
