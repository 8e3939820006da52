//! One replica, as a [`Protocol`](entente_core::Protocol): openraft on its executor, and the requests of this
//! node's users.
//!
//! Each step hands its input to a part of the replica, runs openraft's tasks until all of them wait, and passes
//! on the messages and records that they left. openraft itself waits for the disk wherever it must, so the
//! driver is asked to hold nothing back.
//!
//! | File | Job |
//! |---|---|
//! | [`replication`] | Recovers the log and starts, and passes the calls of nodes with no copy through the [gateway](crate::remote) |
//! | [`running`] | Hands each input to the parts below |
//! | [`client`] | Sends this node's reads and commits to the leader, and answers the callers |
//! | [`leader`] | Serves those of all nodes, while this one leads |
//! | [`queueing`] | Passes the claims on keys to the [queues](crate::queue), and keeps those while this node leads |
//! | [`founding`] | Begins a new store |
//! | [`reconfiguration`] | Changes the members, and hands over the lead |
//! | [`disk`], [`progress`] | Watch this node's disk and its copy |

mod batcher;
mod client;
mod cursor;
mod disk;
mod effects;
mod founding;
mod leader;
mod message;
mod peers;
mod progress;
mod queueing;
mod reconfiguration;
mod replication;
mod request;
mod reservations;
mod running;
mod waiters;

pub(crate) use self::cursor::{Advance, Cursor};
pub(crate) use self::effects::{Effects, Event, Timer};
pub(crate) use self::founding::Plan;
pub(crate) use self::message::Message;
pub use self::progress::Progress;
pub(crate) use self::replication::Replication;
pub(crate) use self::request::{Request, RequestId, Response};
