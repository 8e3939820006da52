//! Where a node gets its time, randomness, timers and tasks.
//!
//! Everything comes from one [`Runtime`]. [`Threads`] implements it for a service, and `entente-sim`
//! implements it for tests, so the simulator runs the same code that ships. The parts of a node share it
//! through a [`Handle`], which also carries the first [`Failure`] of any of them to all the others.

pub(crate) mod context;
mod cork;
mod environment;
mod handle;
mod mailbox;
pub(crate) mod multiplexer;
mod pending;
mod pool;
mod runner;
mod threads;
mod timers;

use std::io;
use std::pin::Pin;
use std::task::Waker;
use std::time::SystemTime;

pub use self::context::{may_block, simulated};
pub use self::environment::Environment;
pub use self::handle::{Failure, Handle, Sleep};
pub use self::pending::Pending;
pub use self::runner::{Host, Runner, Turn, WeakRunner};
pub use self::threads::Threads;
pub use self::timers::{TimerId, Timers};
use crate::Clock;

/// A future that a [`Runtime`] runs to its end.
pub type Task = Pin<Box<dyn Future<Output = ()> + Send>>;

/// What a task may do, which decides where it runs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TaskKind {
    /// It has this name, lasts as long as its node, and may block on a disk or a lock. It must hold up no
    /// other task. A node has about ten.
    Dedicated(String),
    /// Like a dedicated task, but all that it does is fire timers, so no work is gained by staying awake.
    Timers(String),
    /// It never blocks for long, so any number can share a thread.
    Quick,
    /// It runs a user's code, which may block. Only a bounded number are polled at once.
    Blocking,
}

/// A source of time, randomness, timers and tasks.
///
/// Its methods and its wakers may be called under a lock, so none of them may poll a task before it returns.
pub trait Runtime: Clock {
    /// The date. It names ticks and orders restores, but leases rest on the [`Clock`].
    fn wall_clock(&self) -> SystemTime;

    /// A number that no other node, and no other start of this one, is likely to draw.
    fn random(&self) -> u64;

    /// Wakes `waker` once the clock has reached the timer's time. It replaces any earlier waker of that timer.
    fn set_timer(&self, timer: TimerId, waker: &Waker);

    /// Forgets a timer, if it is set.
    fn cancel_timer(&self, timer: TimerId);

    /// Starts a task.
    fn spawn(&self, kind: TaskKind, task: Task) -> io::Result<()>;

    /// A future that is awaited before each write to a log. A real write takes its time by blocking, so it
    /// needs none. A simulated write is instant, so this stands for the time that the disk takes.
    fn disk_delay(&self) -> Option<Task> {
        None
    }
}
