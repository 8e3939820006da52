//! What every Entente algorithm stands on.
//!
//! - [`Transport`], [`Clock`] and [`Storage`] are the three ways to the outside world.
//! - A [`Protocol`] is a distributed algorithm written as a plain state machine.
//! - A driver steps it, makes its messages ordered and exactly-once, and holds its effects back
//!   until the records that they rest on are durable.
//! - A [`Runner`] runs that driver on a [`Runtime`](runtime::Runtime): real threads, or `entente-sim`.

#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

mod clock;
mod id;
#[doc(hidden)]
pub mod internal;
mod lamport;
mod protocol;
pub mod runtime;
mod storage;
mod token;
mod transport;
mod view;
pub mod wait;

pub use clock::{Clock, Time};
pub use id::{Incarnation, Member, NodeId};
pub use lamport::{LamportClock, Timestamp};
pub use protocol::driver::StartError;
pub use protocol::link::MAX_MESSAGE;
pub use protocol::service::{Service, SessionEvent};
pub use protocol::settings::Settings;
pub use protocol::{Checkpoint, Context, Effect, Never, PeerEvent, Protocol};
pub use runtime::{Environment, Host, Runner, Turn, WeakRunner};
pub use storage::{Log, MAX_RECORD, Storage, StorageError, Visitor};
pub use token::{FencingToken, InvalidToken};
pub use transport::{Inbox, MIN_PACKET, Receiver, Transport, TransportError};
pub use view::View;

use self::internal::{Batch, Driver, Input, Machine, Output, Packets, measure, sync};
