//! Tests that need the crate's private items. Faults are tested on whole nodes, in `sim/tests`.

mod api;
mod bounds;
mod branches;
mod codecs;
mod expiry;
mod formats;
mod gateway;
mod members;
mod nonsense;
mod setup;
mod stepper;
mod upgrades;
