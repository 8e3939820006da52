//! Futures that are dropped at awkward moments, and wakers that do awkward things.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};

use entente::{Guard, Progress, block_on};

use crate::support::{PATIENCE, poll_once, steady_cluster, until};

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
