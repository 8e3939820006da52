//! Futures that are dropped at awkward moments, and wakers that do awkward things.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};
use std::thread::{self, ThreadId};
use std::time::Duration;

use entente::{Error, Guard, Node, Progress, block_on};

use crate::support::{
    PATIENCE, eventually, free_address, over_tcp, poll_once, steady_cluster, together, until,
};

#[test]
fn a_future_that_was_never_polled_holds_nothing() {
    let cluster = steady_cluster(2);
    let unpolled = cluster[0].lock_async("a");
    assert_eq!(unpolled.progress(), Progress::NotAsked);
    assert!(cluster[1].try_lock("a").is_ok());
}

#[test]
fn a_future_dropped_after_it_was_woken_passes_the_lock_on() {
    let cluster = steady_cluster(2);
    for next in cluster.iter() {
        let held = cluster[0].lock("a").unwrap();
        let mut woken = cluster[1].lock_async("a");
        assert!(poll_once(&mut woken).is_pending());
        drop(held);
        until("it is granted", || woken.progress() == Progress::Over);
        let mut waiter = next.lock_timeout_async("a", PATIENCE);
        assert!(poll_once(&mut waiter).is_pending());
        drop(woken);
        assert!(block_on(waiter).is_ok());
    }
}

#[test]
fn a_future_dropped_while_its_grant_is_on_the_way_passes_the_lock_on() {
    let cluster = steady_cluster(3);
    for round in 0..300 {
        let _ = poll_once(&mut cluster[round % 3].lock_async("a"));
        assert!(cluster[(round + round / 3) % 3].lock_timeout("a", PATIENCE).is_ok());
    }
}

/// A task that owns a guard, as a spawned future may.
struct Task(Mutex<Option<Guard>>);

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        self.0.lock().unwrap().take();
    }
}

#[test]
fn a_waker_may_drop_a_guard_of_the_same_lock() {
    let cluster = steady_cluster(1);
    for drop_the_future in [false, true] {
        let waker = Waker::from(Arc::new(Task(Mutex::new(cluster[0].lock("a").ok()))));
        let mut waiter = cluster[0].lock_async("a");
        assert!(Pin::new(&mut waiter).poll(&mut Context::from_waker(&waker)).is_pending());
        // The node now has the only reference to the task, and lets go of it in one of two ways.
        drop(waker);
        if drop_the_future {
            waiter = cluster[0].lock_async("a");
        }
        assert!(block_on(waiter).is_ok());
    }
}

#[test]
fn a_waker_may_call_the_node_when_it_is_woken() {
    let cluster = steady_cluster(2);
    let held = cluster[0].lock("a").unwrap();
    let waker = Waker::from(Arc::new(Task(Mutex::new(cluster[1].lock("b").ok()))));
    let mut waiter = cluster[1].lock_async("a");
    assert!(Pin::new(&mut waiter).poll(&mut Context::from_waker(&waker)).is_pending());
    drop(held);
    assert!(cluster[0].lock_timeout("b", PATIENCE).is_ok());
}

/// A task that notes which thread wakes it.
#[derive(Default)]
struct Witness(Mutex<Option<ThreadId>>);

impl Wake for Witness {
    fn wake(self: Arc<Self>) {
        *self.0.lock().unwrap() = Some(thread::current().id());
    }
}

/// An executor may queue a task for the thread that wakes it, and that thread may go on to wait for the task.
#[test]
fn a_blocked_caller_that_reads_the_grant_of_a_task_does_not_wake_it_itself() {
    let addresses = [free_address(), free_address()];
    let nodes = [1, 2].map(|id| over_tcp(id, &addresses).lease(Duration::from_secs(4)).start().unwrap());
    together(&nodes);
    let follower = nodes.iter().find(|node| node.leader() != Some(node.id())).unwrap();
    let (mut round, mut woken) = (0, 0);
    while woken < 200 {
        round += 1;
        let (witness, mut task) = (Arc::<Witness>::default(), follower.lock_async(&format!("task-{round}")));
        if Pin::new(&mut task).poll(&mut Context::from_waker(&witness.clone().into())).is_pending() {
            let _guard = follower.lock(&format!("caller-{round}")).unwrap();
            let waker = eventually("the task is woken", || *witness.0.lock().unwrap());
            assert_ne!(waker, thread::current().id());
            woken += 1;
        }
    }
}

#[test]
fn a_release_is_a_loss_for_that_guard_alone() {
    let cluster = steady_cluster(1);
    let [released, kept] = ["a", "b"].map(|name| cluster[0].lock(name).unwrap());
    let (mut lost, mut other) = (released.lost(), kept.lost());
    let task = Arc::new(Task(Mutex::new(cluster[0].lock("c").ok())));
    assert!(Pin::new(&mut lost).poll(&mut Context::from_waker(&task.clone().into())).is_pending());
    drop(released);
    assert!(task.0.lock().unwrap().is_none(), "it was not woken");
    assert!(poll_once(&mut lost).is_ready() && poll_once(&mut other).is_pending());
}

#[test]
fn an_awaited_shutdown_ends_guards_and_frees_the_directory() {
    let directory = tempfile::tempdir().unwrap();
    let start = || Node::builder(1).data_dir(directory.path()).start();
    let node = start().unwrap();
    drop(node.shutdown_async());
    let guard = node.lock("a").unwrap();
    assert!(start().is_err());

    block_on(node.shutdown_async());
    assert!(!guard.is_valid() && matches!(node.lock("a"), Err(Error::ShutDown)));
    start().unwrap();
    block_on(node.shutdown_async());
}

#[test]
fn futures_wait_and_time_out_like_their_blocking_twins() {
    let (cluster, brief) = (steady_cluster(1), Duration::from_millis(10));
    let (owner, election) = (cluster[0].owner(), cluster[0].election("e"));
    let held = block_on(cluster[0].lock_all_async(["b", "a"])).unwrap();
    assert!(matches!(block_on(owner.lock_timeout_async("a", brief)), Err(Error::Timeout { .. })));
    assert!(matches!(block_on(cluster[0].try_lock_async("a")), Err(Error::Busy { .. })));
    assert!(matches!(block_on(owner.try_lock_async("a")), Err(Error::Busy { .. })));
    let _own = owner.try_lock("c").unwrap();
    assert!(matches!(owner.try_lock("c"), Err(Error::AlreadyHeld { .. })));
    let mut both = owner.lock_all_async(["a", "b"]);
    assert!(poll_once(&mut both).is_pending());
    drop(held);
    assert_eq!(block_on(both).unwrap().len(), 2);

    let _term = block_on(election.campaign_timeout_async("", PATIENCE)).unwrap();
    assert!(matches!(block_on(election.campaign_timeout_async("", brief)), Err(Error::Timeout { .. })));
}
