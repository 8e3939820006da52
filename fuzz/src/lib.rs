//! What the fuzz targets share.
//!
//! Random bytes seldom get past a checksum or into a conversation. So each target makes real files
//! or real messages, and the fuzzer's input is a [`Script`] that says how to spoil them.

mod cluster;
#[cfg(feature = "replica")]
pub mod nodes;
mod records;
mod script;
pub mod store;
mod world;

pub use cluster::{CLIENT, Cluster, NODES};
pub use records::Records;
pub use script::Script;
pub use world::World;
