//! Heartbeats wait for no other channel's lock or work.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};

use entente::{Guard, Node, Operations, block_on};

use super::machines::{BALANCES, Machines, ready, set_balance};
use crate::support::{PATIENCE, until};

/// A waker that says that it was called, and then holds on to the thread that called it.
struct Stuck(Sender<()>, Mutex<Receiver<()>>);

impl Wake for Stuck {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
        let _released = self.1.lock().unwrap().recv();
    }
}

/// Waits until a guard's lease has been renewed this many times, each of which takes heartbeats both ways.
fn outlasts_renewals(guard: &Guard, count: usize) {
    for _ in 0..count {
        let mut last = guard.remaining();
        until("the lease is renewed", || {
            assert!(guard.is_valid());
            std::mem::replace(&mut last, guard.remaining()) < last
        });
    }
}

/// Gets the thread that answers `future` stuck, and sees that the node's locks go on meanwhile.
fn locks_outlast(nodes: &[Node], future: impl Future, cause: impl FnOnce()) {
    let guard = nodes[0].lock("held").unwrap();
    let ((called, was_called), (release, released)) = (channel(), channel());
    let (mut future, waker) = (Box::pin(future), Waker::from(Arc::new(Stuck(called, released.into()))));
    assert!(future.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    cause();
    was_called.recv_timeout(PATIENCE).unwrap();
    outlasts_renewals(&guard, 5);
    drop(nodes[1].lock("other").unwrap());
    drop(nodes[0].lock("other").unwrap());
    drop(release);
}

fn with_a_long_lease(machines: &Machines) -> Vec<Node> {
    let node = |id| machines.plain(id, "data").lease(std::time::Duration::from_secs(4));
    ready((1..=3).map(|id| node(id).replica(|replica| replica.timeout(PATIENCE))))
}

#[test]
fn locks_go_on_while_the_other_channels_are_stuck() {
    let machines = Machines::new();
    let nodes = with_a_long_lease(&machines);
    let mut holder = nodes[1].store().begin();
    BALANCES.put(&mut holder, "k", &1).unwrap();
    let mut txn = nodes[0].begin();
    locks_outlast(&nodes, BALANCES.get_async(&mut txn.on(2), "k"), || drop(holder));

    let replica = nodes[0].replica().unwrap();
    let mut watch = replica.watch("balances", .., replica.begin().revision().unwrap()).unwrap();
    locks_outlast(&nodes, watch.wait_async(), || {
        let writer = nodes[1].clone();
        std::thread::spawn(move || set_balance(&writer, 5));
    });
}

/// Has `count` transactions each scan `rows` replicated rows, write one, and commit together.
fn no_lock_is_lost_to_scans(nodes: &[Node], count: usize, rows: u32) {
    let replica = nodes[0].replica().unwrap();
    for first in (0..rows).step_by(10_000) {
        let keys = first..rows.min(first + 10_000);
        replica
            .transact(|txn| keys.clone().try_for_each(|key| txn.put("rows", key.to_be_bytes(), "v")))
            .unwrap();
    }
    let scan = |number: usize| {
        let mut txn = replica.begin();
        assert_eq!(txn.scan("rows", ..).unwrap().len(), rows as usize);
        txn.put("results", number.to_be_bytes(), "v").unwrap();
        txn
    };
    let scanned: Vec<_> = (0..count).map(scan).collect();
    let guards: Vec<_> = nodes.iter().map(|node| node.lock(&node.id().to_string()).unwrap()).collect();
    let commits: Vec<_> = scanned.into_iter().map(|txn| txn.commit_async()).collect();
    block_on(futures_util::future::try_join_all(commits)).unwrap();
    guards.iter().for_each(|guard| outlasts_renewals(guard, 2));
}

#[test]
fn no_lock_is_lost_when_many_large_scans_commit_together() {
    let machines = Machines::new();
    no_lock_is_lost_to_scans(&with_a_long_lease(&machines), 250, 10_000);
}

#[test]
#[ignore = "it takes minutes unless it is optimised"]
fn no_lock_is_lost_when_250_scans_of_300_000_rows_commit_together() {
    let machines = Machines::new();
    no_lock_is_lost_to_scans(&ready((1..=3).map(|id| machines.plain(id, "data").replicated())), 250, 300_000);
}
