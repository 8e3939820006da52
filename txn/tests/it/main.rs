//! The store's tests, through its public interface.

#![cfg(not(entente_loom))]

mod anomalies;
mod branches;
mod calls;
mod coordinator;
mod crashes;
mod format;
mod histories;
mod locks;
mod log_properties;
mod model;
#[cfg(feature = "postgres")]
mod postgres;
mod support;
mod threads;
mod transactions;
mod typed;
