//! Every series that is recorded.

use metrics::{Unit, counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram};

const GAUGES: &[(&str, &str)] = &[
    ("entente_leased", "1 while the node has a lease, and so can hold locks"),
    ("entente_leading", "1 while the node leads the cluster"),
    ("entente_sessions", "Clients' sessions that are open, counted at the leader"),
    (
        "entente_transactions_in_doubt",
        "Branches that wait for a coordinator or participant that is out of reach",
    ),
    ("entente_heuristic_outcomes", "Branches that have not followed their transaction's decision"),
];

const COUNTERS: &[(&str, &str)] = &[
    ("entente_views_total", "Views that the node has run in"),
    ("entente_lease_lapses_total", "Times that the node's lease or session ran out"),
    ("entente_sessions_opened_total", "Sessions that the node has opened as the leader"),
    ("entente_sessions_expired_total", "Sessions that the node has ended as the leader, with no goodbye"),
    ("entente_sessions_refused_total", "Requests for a session that found the cluster at its limit"),
    ("entente_revocations_total", "Guards of the node that were revoked"),
    ("entente_tcp_connections_total", "Connections that passed the handshake"),
    ("entente_refusals_total", "Refused handshakes, peers and packets"),
    ("entente_link_resends_total", "Repeats for want of an acknowledgement"),
    ("entente_packets_dropped_total", "Packets that found a peer's queue full"),
];

const WAITS: &[&str] = &["granted", "busy", "timeout", "unavailable", "deadlock", "refused"];
const COMMITS: &[&str] = &["committed", "conflict", "aborted", "unknown"];

/// Each with the values of its label `outcome`, if it has that.
const HISTOGRAMS: &[(&str, &[&str], &str)] = &[
    ("entente_lock_wait_seconds", WAITS, "Waits for locks, permits and elections"),
    ("entente_lock_hold_seconds", &[], "Holds, from the grant to the release"),
    ("entente_commit_seconds", COMMITS, "Commits of distributed transactions"),
    ("entente_store_commit_seconds", COMMITS, "Commits on the node's own store"),
    ("entente_replica_commit_seconds", COMMITS, "Commits on the replicated store"),
    ("entente_disk_sync_seconds", &[], "Syncs of the node's logs"),
];

pub(super) fn register_all() {
    for &(name, description) in GAUGES {
        describe_gauge!(name, Unit::Count, description);
        gauge!(name).increment(0);
    }
    for &(name, description) in COUNTERS {
        describe_counter!(name, Unit::Count, description);
        counter!(name).increment(0);
    }
    for &(name, outcomes, description) in HISTOGRAMS {
        describe_histogram!(name, Unit::Seconds, description);
        if outcomes.is_empty() {
            drop(histogram!(name));
        }
        outcomes.iter().for_each(|&outcome| drop(histogram!(name, "outcome" => outcome)));
    }
}
