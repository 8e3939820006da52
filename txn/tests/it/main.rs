//! The store's tests, through its public interface.

#![cfg(not(entente_loom))]

mod anomalies;
mod branches;
mod crashes;
mod format;
mod histories;
mod locks;
mod model;
mod support;
mod threads;
mod transactions;
