//! What every Entente algorithm stands on.
//!
//! - [`Transport`], [`Clock`] and [`Storage`] are the three ways to the outside world.
//! - A [`Protocol`] is a distributed algorithm written as a plain state machine.
//! - A [`Driver`] steps it, makes its messages ordered and exactly-once, and holds its effects back
//!   until the records that they rest on are durable.
//! - A [`Runner`] runs that driver under threads; `entente-sim` runs it under faults.

#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

mod clock;
mod cork;
mod driver;
mod id;
mod journal;
mod lamport;
mod link;
mod machine;
#[doc(hidden)]
pub mod measure;
mod multiplexer;
mod protocol;
mod runner;
mod service;
mod settings;
mod storage;
#[doc(hidden)]
pub mod sync;
mod token;
mod transport;
mod view;
pub mod wait;

pub use clock::{Clock, Time};
pub use driver::{Driver, StartError};
pub use id::{Incarnation, Member, NodeId};
pub use lamport::{LamportClock, Timestamp};
pub use link::MAX_MESSAGE;
pub use protocol::{Checkpoint, Context, Effect, Never, PeerEvent, Protocol};
pub use runner::{Environment, Host, Runner, Turn, WeakRunner};
pub use service::Service;
pub use settings::Settings;
pub use storage::{Log, MAX_RECORD, Storage, StorageError, Visitor};
pub use token::{FencingToken, InvalidToken};
pub use transport::{Inbox, MIN_PACKET, Receiver, Transport, TransportError};
pub use view::View;

// For the simulator, the model checker and `Node`. These may change in any release.
#[doc(hidden)]
pub use {
    driver::Observer,
    journal::Batch,
    link::Packets,
    machine::{Input, Machine, Output},
    multiplexer::{Channel, Multiplexer},
};
