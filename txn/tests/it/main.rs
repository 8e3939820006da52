//! The store's tests, through its public interface.

#![cfg(not(entente_loom))]

mod anomalies;
mod branches;
mod coordinator;
mod crashes;
mod format;
mod histories;
mod locks;
mod model;
mod postgres;
mod support;
mod threads;
mod transactions;
mod typed;
