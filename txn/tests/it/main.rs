//! The store's tests, through its public interface.

#![cfg(not(entente_loom))]

mod anomalies;
mod branches;
mod calls;
mod coordinator;
mod crashes;
mod enclosing;
mod fences;
mod format;
mod histories;
mod hot_keys;
mod locks;
mod log_properties;
mod model;
#[cfg(feature = "postgres")]
mod postgres;
mod quota;
mod ranges;
mod support;
mod threads;
mod transactions;
mod typed;
