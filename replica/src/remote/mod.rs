//! The store for a node that keeps no copy of it.
//!
//! Such a node has a *proxy*, which sends each call to one voter, its *gateway*. The gateway makes the call as it
//! would for one of its own users, so the guarantees are those of a copy. The proxy keeps all that it needs to go
//! on with another voter:
//!
//! | Call | The gateway keeps | At the next gateway |
//! |---|---|---|
//! | A commit | Nothing | It is sent again, and the record of outcomes makes it apply once |
//! | A read | The transaction's snapshot | A new snapshot is taken, if all that was read so far is the same there |
//! | A claim | Its place in the leader's queue | It is sent again if it still waits |
//! | A watch | One request for the next changes | It goes on after the last revision that it was given |
//!
//! | File | Job |
//! |---|---|
//! | [`wire`] | The messages, and the limits that both ends know |
//! | [`gateway`] | The voter's end: what it keeps for each proxy, and for how long |
//! | [`serving`] | What a proxy may ask, and the answers |
//! | [`proxy`], [`calls`] | The other end: sends calls, sends them again, and times them out |
//! | [`chooser`] | Picks the gateway |
//! | [`handle`] | Starts the proxy when it is first needed |
//! | [`reader`] | One transaction's reads |

mod calls;
mod chooser;
mod gateway;
mod handle;
mod proxy;
mod reader;
mod serving;
mod wire;

pub(crate) use self::gateway::Gateway;
pub(crate) use self::handle::Remote;
pub(crate) use self::reader::Reader;
pub(crate) use self::wire::{Answer, Call, FromGateway, Report, ToGateway};
#[cfg(test)]
pub(crate) use self::wire::{MAX_CALLS, MAX_SNAPSHOTS, MAX_UNRECEIVED, MAX_WATCHES, Query, Source};
