//! Two-phase commit on whole nodes: scripted situations, what a commit costs, crashes at every moment, and
//! random faults.

#![cfg(feature = "replica")]

mod costs;
mod crashes;
mod database;
mod history;
mod owners;
mod random;
mod refusals;
mod scene;
mod scripted;
mod shared_log;
