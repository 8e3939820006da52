//! What every kind of transaction shares, whether it runs on one store, across nodes or on the replicated
//! store: keys, write sets, the reads and writes themselves, typed tables, fences, and retrying after a conflict.

pub(crate) mod bytes;
pub(crate) mod enclosing;
pub(crate) mod fence;
pub(crate) mod key;
pub(crate) mod nested;
pub(crate) mod operations;
pub(crate) mod range;
pub(crate) mod retry;
pub(crate) mod table;
pub(crate) mod writes;
