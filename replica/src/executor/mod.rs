//! openraft's runtime trait, on an executor with no thread, clock or randomness of its own.
//!
//! That turns openraft into a state machine like any other here: it runs within a step of the
//! [protocol](crate::protocol), on whichever thread brought the input, and a seed replays it exactly.
//! The channels are written here because tokio's consult the caller's tokio task, when there is one.

mod instant;
mod mpsc;
mod rate;
mod runtime;
mod tasks;
mod wakers;
mod watch;

pub(crate) use self::instant::Instant;
pub(crate) use self::runtime::RaftRuntime;
pub(crate) use self::tasks::Executor;
