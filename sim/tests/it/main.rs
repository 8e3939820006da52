//! The shipped protocols in the simulator.

mod algorithms;
mod membership;
mod models;
mod scripted;
mod seeds;
mod stored;
mod planted;
mod suite;
