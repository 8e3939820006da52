//! What every Entente algorithm stands on.
//!
//! - [`Transport`], [`Clock`] and [`Storage`] are the three ways to the outside world.
//! - A [`Protocol`] is a distributed algorithm written as a plain state machine.

#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

mod clock;
mod id;
mod lamport;
mod protocol;
mod storage;
#[doc(hidden)]
pub mod sync;
mod token;
mod transport;
mod view;

pub use clock::{Clock, Time};
pub use id::{Incarnation, Member, NodeId};
pub use lamport::{LamportClock, Timestamp};
pub use protocol::{Context, Effect, Never, PeerEvent, Protocol};
pub use storage::{Log, MAX_RECORD, Storage, StorageError, Visitor};
pub use token::FencingToken;
pub use transport::{Inbox, MIN_PACKET, Receiver, Transport, TransportError};
pub use view::View;
