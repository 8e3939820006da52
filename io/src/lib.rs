//! Entente's network, storage and clock: implementations of the three traits of `entente-core`.
//!
//! | Trait | Between processes | Within one process |
//! |---|---|---|
//! | [`Transport`](entente_core::Transport) | [`Tcp`] | [`LocalNetwork`] |
//! | [`Storage`](entente_core::Storage) | [`FileStorage`] | [`MemoryStorage`] |
//! | [`Clock`](entente_core::Clock) | [`SystemClock`] | |
//!
//! The feature `tls` adds `Tls`, mutual TLS for [`Tcp`]. The feature `simulated-disk` adds
//! `SimulatedDisk`, on which a test can cut the power under a [`FileStorage`].

mod clock;
mod file;
mod frames;
mod local;
mod memory;
mod panics;
mod process;
mod rules;
mod tcp;

pub use clock::SystemClock;
pub use file::FileStorage;
#[cfg(feature = "simulated-disk")]
pub use file::simulated::SimulatedDisk;
pub use local::{LocalNetwork, LocalTransport};
pub use memory::MemoryStorage;
pub use process::process_name;
pub use tcp::Tcp;
#[cfg(feature = "tls")]
pub use tcp::tls::Tls;
