//! A node runs or has stopped as a whole, and says which.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Wake, Waker};

use entente::io::{LocalNetwork, MemoryStorage};
use entente::{Error, Node, NodeId, block_on};

use super::disk::{Disk, Health};
use super::machines::{BALANCES, Machines, balance, deposit, ready, set_balance, until_it_says};
use crate::support::{eventually, poll_once, steady_cluster, together, until};
use crate::tapped::Tapped;

/// Has node 1 write to each of its logs, if it still can.
fn write_everywhere(machines: &Machines, nodes: &[Node]) {
    drop(deposit(&nodes[0]));
    drop(nodes[0].transact(|txn| (1..=3).try_for_each(|at| BALANCES.put(&mut txn.on(at), "k", &1))));
    let joiner = machines.diskless(4).start().unwrap();
    until("a view is made", || joiner.status().view.is_some());
}

/// Gives node 1's disk this fault, and returns why the node stops.
fn stops_for(fault: Health) -> Error {
    let machines = Machines::new();
    let nodes = machines.cluster(3, "data");
    let (guard, stopped) = (nodes[0].lock("ledger").unwrap(), nodes[0].stopped());
    let copy = nodes[0].replica().unwrap().clone();
    machines.disk(1).set(fault);
    until("it stops", || {
        write_everywhere(&machines, &nodes);
        poll_once(&mut Box::pin(nodes[0].stopped())).is_ready()
    });

    let why = block_on(stopped);
    let errors = [
        nodes[0].readiness().unwrap_err().to_string(),
        nodes[0].lock("other").unwrap_err().to_string(),
        nodes[0].status().summary,
        nodes[0].transact(|txn| BALANCES.put(&mut txn.on(2), "k", &2)).unwrap_err().to_string(),
        nodes[0].store().transact(|txn| BALANCES.put(txn, "k", &2)).unwrap_err().to_string(),
        copy.read(|txn| BALANCES.get(txn, "ann")).unwrap_err().to_string(),
    ];
    let cause = why.to_string().rsplit(": ").next().unwrap().to_owned();
    assert!(errors.iter().all(|error| error.contains(&cause)), "{why}: {errors:#?}");
    assert!(!guard.is_valid() && nodes[1].lock("ledger").unwrap().token() > guard.token());

    // Its port and its directory are free.
    machines.disk(1).set(Health::Sound);
    let back = machines.node(1, "data").start().unwrap();
    until("it is ready again", || back.is_ready());
    why
}

#[test]
fn a_node_whose_disk_fills_up_stops_and_says_why_whichever_log_finds_out() {
    for log in ["views", "store", "commit", "replica"] {
        let why = stops_for(Health::Full(log));
        assert!(
            matches!(&why, Error::Storage(it) if it.to_string().contains("no space left")),
            "{log}: {why}"
        );
    }
}

#[test]
fn a_panic_on_one_of_its_threads_stops_a_node_and_says_why() {
    let why = stops_for(Health::Panics("replica"));
    assert!(matches!(&why, Error::Failed(it) if it.contains("the driver has a bug")), "{why}");
}

#[test]
fn a_transport_that_panics_at_every_send_stops_its_node_and_is_stopped_itself() {
    let (network, broken) = (LocalNetwork::new([1, 2]), Arc::new(AtomicBool::new(false)));
    let is_broken = broken.clone();
    let tap = move |_: &[u8]| assert!(!is_broken.load(Ordering::SeqCst), "the transport has a bug");
    let node = |id| Node::builder(id).replicated().storage(MemoryStorage::new());
    let nodes = ready([
        node(1).transport(Tapped(network.transport(1), tap)),
        node(2).transport(network.transport(2)),
    ]);
    broken.store(true, Ordering::SeqCst);
    let why = block_on(nodes[0].stopped());
    assert!(matches!(&why, Error::Failed(it) if it.contains("the transport has a bug")), "{why}");
    node(1).transport(network.transport(1)).start().unwrap();
}

/// Hangs a disk until it is dropped, so that a test which fails doesn't hang too.
struct Hung<'a>(&'a Disk);

impl Drop for Hung<'_> {
    fn drop(&mut self) {
        self.0.set(Health::Sound);
    }
}

/// Hangs the disk of the node that `leader` names, and waits until it names another.
fn is_replaced_when_its_disk_hangs(leader: fn(&Node) -> Option<NodeId>) {
    let machines = Machines::new();
    let nodes = machines.cluster(3, "data");
    let old = eventually("it has a leader", || leader(&nodes[0]));
    let (hung, other) = (&nodes[old.0 as usize - 1], &nodes[old.0 as usize % 3]);
    let disk = Hung(machines.disk(old.0));
    disk.0.set(Health::Hung);
    set_balance(other, 5);
    until("another leads", || leader(other).is_some_and(|new| new != old));
    until_it_says(hung, "a write to the disk");
    assert!(!hung.is_ready());

    // That is more than any queue to the hung disk holds.
    for _ in 0..20 {
        let put = || {
            other.replica().unwrap().transact(|txn| entente::Operations::put(txn, "t", "k", vec![7; 2 << 20]))
        };
        until("it commits", || put().is_ok());
    }
    drop(disk);
    until("it is ready again", || hung.is_ready());
    assert_eq!(balance(hung), Some(5));
}

#[test]
fn the_stores_leader_is_replaced_when_its_disk_hangs() {
    is_replaced_when_its_disk_hangs(|node| node.status().replica?.leader);
}

#[test]
fn the_clusters_leader_is_replaced_when_its_disk_hangs() {
    is_replaced_when_its_disk_hangs(Node::leader);
}

#[derive(Default)]
struct Panics(AtomicBool);

impl Wake for Panics {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::SeqCst);
        panic!("this executor has a bug");
    }
}

/// Polls `future` with a waker that panics, calls `cause`, and waits until the waker has been woken.
fn wake_badly(mut future: Pin<Box<impl Future>>, cause: impl FnOnce()) {
    let waker = Arc::new(Panics::default());
    assert!(future.as_mut().poll(&mut Context::from_waker(&Waker::from(waker.clone()))).is_pending());
    cause();
    until("it is woken", || waker.0.load(Ordering::SeqCst));
}

#[test]
fn a_waker_that_panics_harms_no_part_of_the_node() {
    let machines = Machines::new();
    let nodes = machines.cluster(3, "data");
    let held = nodes[1].lock("ledger").unwrap();
    wake_badly(Box::pin(nodes[0].lock_async("ledger")), || drop(held));

    let replica = nodes[0].replica().unwrap();
    let mut watch = replica.watch("balances", .., replica.begin().revision().unwrap()).unwrap();
    wake_badly(Box::pin(watch.wait_async()), || set_balance(&nodes[1], 5));

    let disk = Hung(machines.disk(1));
    disk.0.set(Health::Hung);
    let mut txn = nodes[0].store().begin();
    BALANCES.put(&mut txn, "k", &1).unwrap();
    wake_badly(Box::pin(txn.commit_async()), || drop(disk));

    together(&nodes);
    drop(nodes[0].lock("ledger").unwrap());
    set_balance(&nodes[0], 6);
    block_on(nodes[0].store().transact_async(async |txn| BALANCES.put_async(txn, "k", &2).await)).unwrap();
}

#[test]
fn a_node_stays_ready_while_others_come_and_go_and_not_once_it_is_cut_off() {
    let mut cluster = steady_cluster(3);
    let (node, done) = (cluster[0].clone(), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let probe = scope.spawn(|| {
            while !done.load(Ordering::SeqCst) {
                node.readiness()?;
                std::thread::yield_now();
            }
            Ok::<_, Error>(())
        });
        for id in 4..8 {
            let worker = cluster.join(id).unwrap().clone();
            until("it has joined", || worker.is_ready());
            worker.shutdown();
        }
        cluster.crash(3);
        together(&cluster[..2]);
        done.store(true, Ordering::SeqCst);
        probe.join().unwrap().unwrap();
    });
    cluster.isolate([1]);
    until("it isn't ready", || matches!(node.readiness(), Err(Error::NoMajority { .. })));
}

#[test]
fn the_future_of_a_stop_keeps_no_node_running() {
    let machines = Machines::new();
    let node = machines.node(1, "data").start().unwrap();
    let mut stopped = Box::pin(node.stopped());
    assert!(!node.is_ready() && poll_once(&mut stopped).is_pending());
    drop(node);
    assert!(matches!(poll_once(&mut stopped), std::task::Poll::Ready(Error::ShutDown)));
}
