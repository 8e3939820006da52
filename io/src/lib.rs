//! Entente's ways to the world: implementations of the three traits of `entente-core`.
//!
//! | Trait | Between processes | Within one process |
//! |---|---|---|
//! | [`Transport`](entente_core::Transport) | | [`LocalNetwork`] |
//! | [`Storage`](entente_core::Storage) | [`FileStorage`] | [`MemoryStorage`] |
//! | [`Clock`](entente_core::Clock) | [`SystemClock`] | |

mod clock;
mod file;
mod frames;
mod local;
mod memory;
mod rules;

pub use clock::SystemClock;
pub use file::FileStorage;
#[cfg(feature = "simulated-disk")]
pub use file::simulated::SimulatedDisk;
pub use local::{LocalNetwork, LocalTransport};
pub use memory::MemoryStorage;
