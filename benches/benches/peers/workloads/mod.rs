//! The workloads, each with its targets.

pub(crate) mod bank;
mod buffer;
mod clients;
#[cfg(feature = "replica")]
mod expiry;
mod faults;
mod growth;
pub(crate) mod hot_key;
mod locks;
mod memory;
mod shards;
#[cfg(feature = "replica")]
mod soak;

use anyhow::Result;

use crate::contest::Pace;
use crate::report::Report;

/// It is given its own name.
type Workload = (&'static str, fn(&str, &Pace, &mut Report) -> Result<()>);

pub(crate) const ALL: &[Workload] = &[
    ("lock-remote", locks::remote),
    ("lock-again", locks::again),
    ("lock-contended", locks::contended),
    ("lock-many", locks::many),
    ("lock-batched", locks::batched),
    ("lock-client", locks::client),
    ("failover", faults::failover),
    ("deadlock", faults::deadlock),
    ("txn-nosync", |name, pace, report| bank::embedded(name, pace, report, (false, 2), 4.0)),
    ("txn-sync-1", |name, pace, report| bank::embedded(name, pace, report, (true, 1), 0.95)),
    ("txn-sync-16", |name, pace, report| bank::embedded(name, pace, report, (true, 16), 3.5)),
    ("commit-2pc", bank::across),
    ("replicated-put", bank::replicated),
    ("buffer", buffer::pass),
];

pub(crate) const ON_REQUEST: &[Workload] = &[
    ("growth-idle", growth::idle),
    ("growth-handover", faults::handover),
    ("growth-processes", growth::processes),
    ("growth-clients", growth::clients),
    ("growth-held", growth::held),
    ("growth-delay", growth::delay),
    ("hot-key-remote", hot_key::remote),
    ("hot-key-replicated", hot_key::replicated),
    ("memory", memory::replicated),
    ("tls", locks::tls),
    ("algorithms", locks::algorithms),
    ("crowd-100", |name, pace, report| clients::crowd(name, pace, report, 100)),
    ("crowd-1k", |name, pace, report| clients::crowd(name, pace, report, 1000)),
    ("crowd-flood", clients::flood),
    ("shards", shards::shards),
    #[cfg(feature = "replica")]
    ("expiry", expiry::million),
    #[cfg(feature = "replica")]
    ("soak", soak::soak),
];
