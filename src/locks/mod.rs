//! Locks, semaphores and elections, as users see them. `entente-mutex-algos` has the algorithms.

pub(crate) mod acquire;
pub(crate) mod campaign;
pub(crate) mod detector;
pub(crate) mod elections;
pub(crate) mod grant;
pub(crate) mod guard;
pub(crate) mod holder;
pub(crate) mod host;
pub(crate) mod leader;
pub(crate) mod lock_all;
pub(crate) mod owner;
pub(crate) mod semaphore;
pub(crate) mod space;
mod subscription;
pub(crate) mod topic;
mod watches;
mod yielding;
