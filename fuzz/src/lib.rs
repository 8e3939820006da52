//! What the fuzz targets share.
//!
//! Random bytes seldom get past a checksum or into a conversation. So each target makes real files
//! or real messages, and the fuzzer's input is a [`Script`] that says how to spoil them.

mod cluster;
mod script;
pub mod store;

pub use cluster::{CLIENT, Cluster, NODES};
pub use script::Script;
