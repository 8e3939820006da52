//! The link, the machine, the journal and the runner, through their public interfaces.

#![cfg(not(entente_loom))]

mod disk;
mod journal;
mod link;
mod machine;
mod meeting;
mod order;
mod runner;
mod wire;
