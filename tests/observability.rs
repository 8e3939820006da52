//! What an operator sees of a cluster. Recorders and subscribers are global, so this has a process
//! to itself.

#![cfg(not(entente_loom))]

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use entente::io::LocalNetwork;
use entente::{LocalCluster, Node, NodeId, Operations, Tcp, Transport};
use metrics::{Counter, CounterFn, Gauge, GaugeFn, Histogram, HistogramFn, Key, KeyName, Metadata};
use metrics::{Recorder, SharedString, Unit};
use parking_lot::Mutex;

use self::support::{PATIENCE, together, until};

#[expect(dead_code, reason = "it is shared with the other tests")]
#[path = "it/support.rs"]
mod support;

/// Each series by its name and its label's value. A histogram is kept as its count.
static SERIES: Mutex<BTreeMap<String, f64>> = Mutex::new(BTreeMap::new());
/// The names that have a unit and a description.
static DESCRIBED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

struct Series(String);

impl GaugeFn for Series {
    fn increment(&self, by: f64) {
        *SERIES.lock().entry(self.0.clone()).or_default() += by;
    }

    fn decrement(&self, _: f64) {
        unreachable!("gauges are shifted");
    }

    fn set(&self, _: f64) {
        unreachable!("one node would overwrite another");
    }
}

impl CounterFn for Series {
    fn increment(&self, by: u64) {
        GaugeFn::increment(self, by as f64);
    }

    fn absolute(&self, _: u64) {
        unreachable!("one node would overwrite another");
    }
}

impl HistogramFn for Series {
    fn record(&self, seconds: f64) {
        assert!((0.0..PATIENCE.as_secs_f64()).contains(&seconds));
        GaugeFn::increment(self, 1.0);
    }
}

fn series(key: &Key) -> Arc<Series> {
    let name = key.labels().fold(key.name().to_owned(), |name, label| name + " " + label.value());
    SERIES.lock().entry(name.clone()).or_default();
    Arc::new(Series(name))
}

struct Tally;

impl Recorder for Tally {
    fn describe_counter(&self, name: KeyName, unit: Option<Unit>, description: SharedString) {
        assert_eq!(unit, Some(if name.as_str().ends_with("_seconds") { Unit::Seconds } else { Unit::Count }));
        assert!(!description.is_empty());
        DESCRIBED.lock().insert(name.as_str().into());
    }

    fn describe_gauge(&self, name: KeyName, unit: Option<Unit>, description: SharedString) {
        self.describe_counter(name, unit, description);
    }

    fn describe_histogram(&self, name: KeyName, unit: Option<Unit>, description: SharedString) {
        self.describe_counter(name, unit, description);
    }

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(series(key))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(series(key))
    }

    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::from_arc(series(key))
    }
}

fn value(name: &str) -> f64 {
    SERIES.lock().get(&format!("entente_{name}")).copied().unwrap_or(0.0)
}

/// Counts the lines of the log that have all these words.
type Log<'a> = &'a dyn Fn(&[&str]) -> usize;

/// A name that tries to pass for a line of the log.
const FORGED: &str = "a\nERROR forged\u{1b}[0m";

/// It returns the series.
fn a_node_that_never_joins_has_every_series_at_zero() -> Vec<String> {
    let _node =
        Node::builder(9).transport(LocalNetwork::new([1_u64, 9]).transport(9)).join().start().unwrap();
    let series = SERIES.lock().clone();
    assert_eq!(series.get("entente_leased"), Some(&0.0));
    assert!(series.keys().all(|it| DESCRIBED.lock().contains(it.split(' ').next().unwrap())));
    series.into_keys().collect()
}

fn sessions_and_revocations_are_counted(cluster: &mut LocalCluster, log: Log<'_>) {
    let client = cluster.client().unwrap();
    let _guard = client.lock("stuck").unwrap();
    assert_eq!(value("sessions_opened_total"), 1.0);
    until("the session is counted", || value("sessions") == 1.0);
    cluster[1].revoke("stuck").unwrap();
    assert_eq!((value("revocations_total"), log(&["WARN", "revoked", "stuck"])), (1.0, 1));
    client.shutdown();
    until("the session is closed", || value("sessions") == 0.0);
    assert_eq!(value("sessions_expired_total"), 0.0);
}

fn waits_are_timed_by_outcome(cluster: &LocalCluster) {
    let guard = cluster[0].lock(FORGED).unwrap();
    assert!(!cluster[1].try_lock(FORGED).unwrap_err().to_string().contains(char::is_control));
    cluster[1].lock_timeout(FORGED, Duration::from_millis(1)).unwrap_err();
    cluster[1].lock("").unwrap_err();
    assert_eq!(value("lock_hold_seconds"), 0.0);
    drop(guard);
    assert_eq!(value("lock_hold_seconds"), 1.0);
    for outcome in ["granted", "busy", "timeout", "refused"] {
        assert_eq!(value(&format!("lock_wait_seconds {outcome}")), 1.0, "{outcome}");
    }
}

fn a_deadlock_is_logged_on_one_line(cluster: &LocalCluster, log: Log<'_>) {
    let owners = [0, 1].map(|at| cluster[at].owner());
    let guards = [owners[0].lock(FORGED).unwrap(), owners[1].lock("b").unwrap()];
    thread::scope(|scope| {
        for ((owner, guard), other) in owners.iter().zip(guards).zip(["b", FORGED]) {
            scope.spawn(move || drop((owner.lock(other), guard)));
        }
    });
    assert_eq!(value("lock_wait_seconds deadlock"), 1.0);
    assert_eq!((log(&["WARN", "to end a deadlock", "forged"]), log(&["\u{1b}"])), (1, 0));
    assert_eq!(log(&["forged"]), 1);
}

fn a_lapse_and_the_next_view_show(cluster: &LocalCluster, log: Log<'_>) {
    assert_eq!((value("leased"), value("leading"), value("lease_lapses_total")), (3.0, 1.0, 0.0));
    let views = value("views_total");
    cluster.isolate([1]);
    // Whoever leads, one of these has to cross the cut.
    cluster.iter().for_each(|node| drop(node.lock_timeout("c", Duration::from_millis(1))));
    together(&cluster[1..]);
    let unavailable = value("lock_wait_seconds unavailable");
    assert!(cluster[0].lock_timeout("c", Duration::from_millis(1)).is_err());
    assert_eq!((value("leased"), value("leading"), value("lease_lapses_total")), (2.0, 1.0, 1.0));
    assert!(value("views_total") >= views + 2.0 && value("link_resends_total") > 0.0);
    assert_eq!(value("lock_wait_seconds unavailable"), unavailable + 1.0);
    assert_eq!(log(&["WARN", "the lease has run out", "node=1"]), 1);
    assert!(log(&["INFO", "a view starts", "node=2", "members=[2, 3]"]) > 0);
}

fn commits_are_timed_and_doubts_are_reported(cluster: &LocalCluster, log: Log<'_>) {
    cluster[1].transact(|txn| txn.on(2).put("t", "a", "1").and(txn.on(3).put("t", "a", "1"))).unwrap();
    cluster[1].store().transact(|txn| txn.put("t", "b", "1")).unwrap();
    assert_eq!((value("commit_seconds committed"), value("store_commit_seconds committed")), (1.0, 1.0));

    // Node 3 is asked for its vote, and hears no more.
    let mut txn = cluster[1].begin();
    txn.on(2).put("t", "a", "2").and(txn.on(3).put("t", "a", "2")).unwrap();
    cluster.network().cut(3, 2);
    let committing = txn.commit_async();
    until("it has voted", || !cluster[2].store().prepared().is_empty());
    cluster.network().cut(2, 3);
    until("it is in doubt", || log(&["WARN", "transactions are in doubt", "node=3"]) == 1);
    assert!(value("transactions_in_doubt") >= 1.0);
    assert!(entente::block_on(committing).is_err() && value("commit_seconds aborted") == 1.0);
    cluster.heal();
    until("it is resolved", || log(&["INFO", "no transaction is in doubt", "node=3"]) == 1);
    until("nothing is in doubt", || value("transactions_in_doubt") == 0.0);
}

struct Deaf;

impl entente::protocol::Receiver for Deaf {
    fn receive(&self, _: NodeId, _: &mut dyn Iterator<Item = &[u8]>) {}
}

fn strangers_are_counted_but_fill_neither_log_nor_status(network: &LocalNetwork, node: &Node, log: Log<'_>) {
    for id in 100..600 {
        let stranger = network.transport(id);
        stranger.start(entente::protocol::Inbox::new(NodeId(id), "entente", Arc::new(Deaf))).unwrap();
        // Channel 0, version 3, and a refusal with its text.
        stranger.send(node.id(), &[&[0, 3, 1, FORGED.len() as u8], FORGED.as_bytes()].concat());
    }
    until("all are counted", || value("refusals_total") == 500.0);
    let (logged, status) = (log(&["WARN", "can't talk to a peer", "forged"]), node.status());
    assert!((10..500).contains(&logged) && log(&["forged"]) == logged + 1, "{logged}");
    assert!(status.refused.len() == 500 && status.to_string().ends_with("nor with 497 more"), "{status}");
}

fn connections_and_syncs_are_counted() {
    let directory = tempfile::tempdir().unwrap();
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let joining = Tcp::listen("127.0.0.1:0").peer(1, listener.local_addr().unwrap());
    let _first =
        Node::builder(1).tcp(Tcp::from_listener(listener)).data_dir(directory.path()).start().unwrap();
    let second = Node::builder(2).tcp(joining).join().start().unwrap();
    second.lock("d").unwrap().release();
    assert!(value("tcp_connections_total") >= 2.0 && value("disk_sync_seconds") > 0.0);
}

#[test]
fn what_happens_shows_in_metrics_and_logs() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let writer = File::options().append(true).open(&file).unwrap();
    tracing_subscriber::fmt().with_ansi(false).with_writer(writer).init();
    metrics::set_global_recorder(Tally).unwrap();
    let log = &|words: &[&str]| {
        let text = fs::read_to_string(&file).unwrap();
        text.lines().filter(|line| words.iter().all(|word| line.contains(word))).count()
    };

    let from_the_start = a_node_that_never_joins_has_every_series_at_zero();
    let patience = Duration::from_secs(3);
    let mut cluster =
        Node::local_cluster_with(3, move |node| node.lease(patience).coordinator(|it| it.patience(patience)))
            .unwrap();
    together(cluster.iter());
    waits_are_timed_by_outcome(&cluster);
    a_deadlock_is_logged_on_one_line(&cluster, log);
    a_lapse_and_the_next_view_show(&cluster, log);
    commits_are_timed_and_doubts_are_reported(&cluster, log);
    sessions_and_revocations_are_counted(&mut cluster, log);
    strangers_are_counted_but_fill_neither_log_nor_status(cluster.network(), &cluster[1], log);
    drop(cluster);
    connections_and_syncs_are_counted();
    until("the gauges are back at zero", || value("leased") == 0.0 && value("leading") == 0.0);

    assert!(SERIES.lock().keys().eq(&from_the_start), "a series is missing at the start");
    let manual = include_str!("../docs/observability.md");
    for word in SERIES.lock().keys().flat_map(|series| series.split(' ')) {
        assert!(manual.contains(&format!("`{word}`")), "the manual lacks {word}");
    }
}
