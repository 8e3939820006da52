//! Scripted faults against the replicated store, on whole nodes. Random faults are in `tests/node`.

mod branches;
mod clients;
mod commits;
mod counters;
mod disks;
mod leaders;
mod members;
mod proxies;
mod queues;
mod quotas;
mod random;
mod restores;
mod script;
mod watches;
mod workers;
