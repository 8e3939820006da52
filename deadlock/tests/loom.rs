//! The locks and the banker under every interleaving. A hang shows as loom's own deadlock.

#![cfg(entente_loom)]

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Waker};

use entente_deadlock::banker::Banker;
use entente_deadlock::sync::{Domain, Label, Mutex, Owner, ReadGuard, RwLock, Semaphore};
use entente_deadlock::{Acquire, Error, Policy};

/// Runs `work` on two threads, as owners 0 and 1, then `check` on what they returned.
fn race<S: Send + Sync + 'static, T: Send + 'static>(
    policy: Policy,
    setup: fn(&dyn Fn() -> Label) -> S,
    work: fn(&S, &Owner, usize) -> T,
    check: fn(&S, [T; 2]),
) {
    loom::model(move || {
        let domain = Domain::new(policy);
        let shared = Arc::new(setup(&|| Label::new("lock").domain(&domain)));
        let ([first, second], theirs) = (["first", "second"].map(Owner::new), shared.clone());
        let other = loom::thread::spawn(move || work(&theirs, &second, 1));
        let mine = work(&shared, &first, 0);
        check(&shared, [mine, other.join().unwrap()]);
    });
}

fn pair(label: &dyn Fn() -> Label) -> [Mutex<usize>; 2] {
    [Mutex::new(label(), 0), Mutex::new(label(), 0)]
}

/// Checks that the older owner got through, that both locks are free, and that no update was lost.
fn older_won(locks: &[Mutex<usize>; 2], outcomes: [Result<(), Error>; 2]) {
    assert_eq!(outcomes[0], Ok(()));
    let (x, y) = Owner::new("last").lock((&locks[0], &locks[1])).try_now().unwrap();
    assert_eq!(*x + *y, outcomes.iter().flatten().count());
}

fn poll_then_drop<G>(mut request: Acquire<'_, G>) {
    let _ = Pin::new(&mut request).poll(&mut Context::from_waker(Waker::noop()));
}

#[test]
fn opposite_orders_never_hang() {
    for policy in [Policy::default(), Policy::WoundWait, Policy::WaitDie] {
        let cross = |locks: &[Mutex<usize>; 2], owner: &Owner, me: usize| {
            let _first = owner.lock(&locks[me]).wait()?;
            owner.lock(&locks[1 - me]).wait().map(|mut count| *count += 1)
        };
        race(policy, pair, cross, older_won);
    }
}

#[test]
fn lock_all_in_opposite_orders_has_no_victim() {
    race(
        Policy::default(),
        pair,
        |locks, owner, me| {
            *owner.lock((&locks[me], &locks[1 - me])).wait().unwrap().0 += 1;
            Ok(())
        },
        older_won,
    );
}

#[test]
fn of_two_upgrades_at_most_one_fails() {
    race(
        Policy::default(),
        |label| RwLock::new(label(), 0),
        |lock, owner, _| {
            let read = owner.lock(lock.shared()).wait().unwrap();
            let seen = *read;
            ReadGuard::upgrade(read).wait().map(|mut count| *count = seen + 1)
        },
        |lock, outcomes| {
            assert_eq!(outcomes[0], Ok(()));
            let count = Owner::new("last").lock(lock.exclusive()).try_now().unwrap();
            assert_eq!(*count, outcomes.iter().flatten().count());
        },
    );
}

#[test]
fn a_cancelled_wait_that_races_its_grant_loses_no_permit() {
    race(
        Policy::default(),
        |label| Semaphore::new(label(), 2),
        |slots, owner, me| match me {
            0 => (0..2).for_each(|_| drop(owner.lock(slots.permits(2)).wait().unwrap())),
            _ => poll_then_drop(owner.lock(slots.permits(1))),
        },
        |slots, _| drop(Owner::new("last").lock(slots.permits(2)).try_now().unwrap()),
    );
}

#[test]
fn the_banker_serves_crossing_clients_and_survives_a_cancellation() {
    race(
        Policy::default(),
        |_| Banker::new([(0, 1), (1, 1)]),
        |bank, _, me| {
            let client = bank.client([(0, 1), (1, 1)]).unwrap();
            if me == 1 {
                poll_then_drop(client.request([(0, 1)]));
            }
            drop([me, 1 - me].map(|kind| client.request([(kind, 1)]).wait().unwrap()));
        },
        |bank, _| drop(bank.client([(0, 1), (1, 1)]).unwrap().request([(0, 1), (1, 1)]).try_now().unwrap()),
    );
}
