//! The mutex, the readers-writer lock and the semaphore.

use std::pin::Pin;
use std::sync::{Arc, Barrier};
use std::task::{Context, Wake, Waker};
use std::thread;

use entente_deadlock::sync::{Domain, Label, Mutex, Owner, Permit, ReadGuard, RwLock, Semaphore};
use entente_deadlock::{Error, Policy, Victim};

use crate::{deadlocked, ended, owners, waiting};

fn trio() -> [Owner; 3] {
    ["ann", "bob", "cat"].map(Owner::new)
}

#[test]
fn two_threads_in_opposite_order_get_one_error_with_their_lines() {
    let (x, y, both_hold) = (Mutex::new("x", 0), Mutex::new("y", 0), Barrier::new(2));
    let first_line = line!() + 2;
    let cross = |first: &Mutex<u32>, second: &Mutex<u32>| {
        let _first = first.lock()?;
        both_hold.wait();
        second.lock().map(|mut count| *count += 1)
    };
    let outcomes = thread::scope(|scope| {
        [scope.spawn(|| cross(&x, &y)), scope.spawn(|| cross(&y, &x))].map(|thread| thread.join().unwrap())
    });
    let ([Ok(()), Err(Error::Deadlock(cycle))] | [Err(Error::Deadlock(cycle)), Ok(())]) = outcomes else {
        panic!("{outcomes:?}")
    };
    assert_eq!((cycle.waits().len(), x.into_inner() + y.into_inner()), (2, 1));
    for wait in cycle.waits() {
        assert!(wait.taken_at.as_ref().unwrap().starts_with(&format!("{}:{first_line}:", file!())));
        assert!(wait.asked_at.as_ref().unwrap().starts_with(&format!("{}:{}:", file!(), first_line + 2)));
    }
}

#[test]
fn the_domains_rule_picks_the_victim_even_if_it_waited_first() {
    let domain = Domain::new(Policy::Detect(Victim::LowestPriority));
    let [x, y] = ["x", "y"].map(|name| Mutex::new(Label::new(name).domain(&domain), ()));
    let [ann, bob, _] = trio();
    bob.set_priority(1);
    let (ann_x, _bob_y) = (ended(ann.lock(&x)), ended(bob.lock(&y)));
    let (ann_y, bob_x) = (waiting(ann.lock(&y)), waiting(bob.lock(&x)));
    assert_eq!(owners(&deadlocked(ann_y)), ["ann", "bob"]);
    drop(ann_x);
    assert!(ended(bob_x).is_ok());
}

#[test]
fn one_who_merely_queues_is_not_the_victim() {
    let (x, y, [ann, bob, cat]) = (Mutex::new("x", ()), Mutex::new("y", ()), trio());
    let _held = (ended(ann.lock(&x)), ended(bob.lock(&y)));
    let (cat_x, _ann_y) = (waiting(cat.lock(&x)), waiting(ann.lock(&y)));
    assert_eq!(owners(&deadlocked(bob.lock(&x))), ["bob", "ann"]);
    drop(waiting(cat_x));
}

#[test]
fn the_only_reader_upgrades_past_a_queued_writer() {
    let (lock, [ann, bob, _]) = (RwLock::new("row", 1), trio());
    let read = ended(ann.lock(lock.shared())).unwrap();
    let writer = waiting(bob.lock(lock.exclusive()));
    *ended(ReadGuard::upgrade(read)).unwrap() += 1;
    assert_eq!(*ended(writer).unwrap(), 2);
}

#[test]
fn two_readers_both_upgrade_and_exactly_one_is_the_victim() {
    let (lock, [ann, bob, _]) = (RwLock::new("row", 1), trio());
    let [first, second] = [&ann, &bob].map(|owner| ended(owner.lock(lock.shared())).unwrap());
    let first = waiting(ReadGuard::upgrade(first));
    assert_eq!(owners(&deadlocked(ReadGuard::upgrade(second))), ["bob", "ann"]);
    *ended(first).unwrap() += 1;
    assert_eq!(lock.into_inner(), 2);
}

#[test]
fn a_reader_that_asks_again_behind_a_queued_writer_never_hangs() {
    let (lock, [ann, bob, cat]) = (RwLock::new("row", ()), trio());
    let _read = ended(bob.lock(lock.shared()));
    let younger_writer = waiting(cat.lock(lock.exclusive()));
    assert!(ended(bob.lock(lock.shared())).is_ok());
    assert_eq!(owners(&deadlocked(younger_writer)), ["cat", "bob"]);
    let _older_writer = waiting(ann.lock(lock.exclusive()));
    assert_eq!(owners(&deadlocked(bob.lock(lock.shared()))), ["bob", "ann"]);
}

#[test]
fn a_cycle_through_a_semaphore_is_a_deadlock_only_when_no_other_holder_can_help() {
    let (slots, x, [ann, bob, cat]) = (Semaphore::new("slots", 2), Mutex::new("x", ()), trio());
    let _held = (ended(ann.lock(&x)), ended(bob.lock(slots.permits(1))));
    let cat_slot = ended(cat.lock(slots.permits(1)));
    let (_bob_x, ann_slot) = (waiting(bob.lock(&x)), waiting(ann.lock(slots.permits(1))));
    assert_eq!(owners(&deadlocked(cat.lock(&x))), ["cat", "ann"]);
    drop(cat_slot);
    assert!(ended(ann_slot).is_ok());
}

#[test]
fn passing_a_permit_on_can_close_a_cycle() {
    let (slots, x, [ann, bob, cat]) = (Semaphore::new("slots", 1), Mutex::new("x", ()), trio());
    let (_ann_x, mut slot) = (ended(ann.lock(&x)), ended(cat.lock(slots.permits(1))).unwrap());
    let (_ann_slot, bob_x) = (waiting(ann.lock(slots.permits(1))), waiting(bob.lock(&x)));
    slot.pass_to(&bob);
    assert_eq!(owners(&deadlocked(bob_x)), ["bob", "ann"]);
}

#[test]
fn impossible_counts_are_refused_and_none_is_granted_at_once() {
    let slots = Semaphore::new("slots", 2);
    let _all = slots.acquire(2).unwrap();
    assert_eq!(
        slots.acquire(3).unwrap_err().to_string(),
        r#"3 units of "slots" can never be granted: the limit is 2"#
    );
    assert!(slots.acquire(0).is_ok());
}

#[test]
fn a_future_that_is_dropped_after_being_woken_passes_the_lock_on() {
    let (x, [ann, bob, cat]) = (Mutex::new("x", ()), trio());
    let _never_polled = cat.lock(&x);
    let held = ended(ann.lock(&x));
    let (woken, next) = (waiting(bob.lock(&x)), waiting(cat.lock(&x)));
    drop(held);
    drop(woken);
    assert!(ended(next).is_ok());
}

#[test]
fn dropping_a_waker_may_drop_a_guard_of_the_same_lock() {
    struct Task(#[expect(dead_code, reason = "it is only dropped")] Permit);
    impl Wake for Task {
        fn wake(self: Arc<Self>) {}
    }
    let (slots, [ann, bob, cat]) = (Semaphore::new("slots", 2), trio());
    for cancel in [false, true] {
        let [kept, in_waker] = [(); 2].map(|()| ended(ann.lock(slots.permits(1))).unwrap());
        let (mut request, waker) = (bob.lock(slots.permits(1)), Waker::from(Arc::new(Task(in_waker))));
        assert!(Pin::new(&mut request).poll(&mut Context::from_waker(&waker)).is_pending());
        drop(waker);
        if cancel {
            drop((request, kept))
        } else {
            drop((kept, request))
        }
        assert!(ended(cat.lock(slots.permits(2))).is_ok());
    }
}

#[test]
fn guards_and_futures_can_cross_threads() {
    fn sendable<T: Send>(_: T) {}
    let (x, lock, owner) =
        (Mutex::new("x", std::cell::Cell::new(0)), RwLock::new("lock", 0), Owner::new("task"));
    sendable(async {
        let held = owner.lock((&x, lock.shared())).await;
        let again = owner.lock(lock.exclusive()).await;
        drop((held, again));
    });
}
