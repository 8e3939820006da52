//! Stories: each test scripts one schedule of faults, while a `Checker` judges every event.
//!
//! Times are in leases. `tools/mutants.py` takes each rule out, and names the test that must fail.

mod acceptance;
mod backoff;
mod changes;
mod elections;
mod identity;
mod leases;
mod locks;
mod progress;
mod restarts;
mod scene;
mod sessions;
mod succession;
mod tenures;
