//! The `entente` command as an operator uses it, against real processes.

#![cfg(not(entente_loom))]

mod commands;
mod load;
mod lock;
mod manual;
mod procedures;
mod support;
mod tls;
