//! The replicated state, and what each command does to it.
//!
//! Concurrency control is optimistic. A transaction reads one revision of the rows on its own node,
//! and sends what it read and wrote through the log. Every node then comes to the same verdict: it
//! commits if what it read is unchanged, which makes the log's order a serial order.
//!
//! A restart replays the log, so a later release must give each stored command the verdict that it had.

mod apply;
mod clients;
mod command;
mod counters;
mod data;
mod expiry;
mod history;
mod origin;
mod outcomes;
mod pieces;
mod rows;

pub(crate) use self::apply::State;
#[cfg(test)]
pub(crate) use self::clients::REMEMBERED;
pub(crate) use self::command::{Add, Command, Footprint, Proposal, Reads, Roster, Verdict, first_in};
pub use self::counters::Counter;
#[cfg(test)]
pub(crate) use self::counters::Width;
pub(crate) use self::data::{Data, Standing, reservation_length};
pub(crate) use self::expiry::{Reading, expiry_of, is_of_expiry, keeping_expiries};
pub(crate) use self::origin::{Origin, minute_of};
pub(crate) use self::pieces::{Piece, chunks};
pub(crate) use self::rows::{Row, Rows};
