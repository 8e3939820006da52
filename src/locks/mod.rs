//! Locks, semaphores and elections, as users see them. `entente-mutex-algos` has the algorithms.

pub(crate) mod acquire;
pub(crate) mod campaign;
pub(crate) mod detector;
mod doorkeeper;
pub(crate) mod elections;
pub(crate) mod grant;
pub(crate) mod guard;
pub(crate) mod holder;
pub(crate) mod host;
pub(crate) mod inspection;
pub(crate) mod kind;
pub(crate) mod leader;
pub(crate) mod lock_all;
pub(crate) mod owner;
mod release;
mod revocation;
pub(crate) mod semaphore;
mod subscription;
pub(crate) mod survey;
pub(crate) mod topic;
mod watches;
