//! The tools against hold and wait, no pre-emption and circular wait.

use std::thread;
use std::time::Duration;

use entente_deadlock::sync::{Domain, Label, Mutex, Owner, lock_all};
use entente_deadlock::{Error, Policy, Reason, Victim, Violation};

use crate::{deadlocked, ended, waiting};

fn mutexes<const N: usize>(policy: Policy) -> [Mutex<u64>; N] {
    let domain = Domain::new(policy);
    std::array::from_fn(|n| Mutex::new(Label::new(format!("m{n}")).domain(&domain), 0))
}

#[test]
fn the_wrong_order_is_refused_with_nobody_else_there() {
    let [low, high, twin] =
        [("low", 1), ("high", 2), ("twin", 2)].map(|(n, rank)| Mutex::new(Label::new(n).rank(rank), ()));
    drop((low.lock().unwrap(), high.lock().unwrap()));
    let held = high.lock().unwrap();
    assert_eq!(
        low.lock().unwrap_err().to_string(),
        r#""low" (rank 1) was asked for while "high" (rank 2) is held: take them in rising order"#
    );
    assert!(matches!(twin.lock(), Err(Error::Violation(_))));
    drop(held);
    assert!(lock_all((&high, &twin, &low)).is_ok());
}

#[test]
fn one_at_a_time_refuses_a_second_lock_and_forgets_failed_requests() {
    let ([x, y], owner) = (mutexes(Policy::default()), Owner::one_at_a_time("careful"));
    let held = ended(owner.lock(&x));
    assert!(matches!(ended(owner.lock(&y)), Err(Error::Violation(Violation::HoldAndWait { .. }))));
    drop(held);
    let taken = y.lock();
    drop(waiting(owner.lock((&x, &y))));
    assert_eq!(owner.lock(&y).try_now().err(), Some(Error::Busy));
    drop(taken);
    assert!(ended(owner.lock((&x, &y))).is_ok());
}

#[test]
fn lock_all_is_all_or_nothing() {
    let ([x, y], owner) = (mutexes(Policy::default()), Owner::new("both"));
    let _taken = y.lock();
    assert_eq!(owner.lock((&x, &y)).wait_timeout(Duration::from_millis(1)).err(), Some(Error::TimedOut));
    assert_eq!(owner.lock((&x, &y)).try_now().err(), Some(Error::Busy));
    assert_eq!(deadlocked(owner.lock((&x, &x))).waits().len(), 1);
    assert_eq!(ended(owner.lock((&x, &Mutex::new("stranger", ())))).err(), Some(Error::MixedDomains));
    assert!(Owner::new("next").lock(&x).try_now().is_ok());
    assert!(lock_all(Vec::<&Mutex<()>>::new()).unwrap().is_empty());
}

#[test]
fn under_wait_die_only_the_old_wait() {
    let ([x, y], [old, young]) = (mutexes(Policy::WaitDie), ["old", "young"].map(Owner::new));
    let _held = (ended(old.lock(&x)), ended(young.lock(&y)));
    assert!(matches!(ended(young.lock(&x)), Err(Error::Prevented(Reason::Died { .. }))));
    drop(waiting(old.lock(&y)));
}

#[test]
fn a_wound_takes_effect_at_the_next_wait_or_ends_the_present_one() {
    let ([x, y], [old, young]) = (mutexes(Policy::WoundWait), ["old", "young"].map(Owner::new));
    let _held = (ended(old.lock(&x)), ended(young.lock(&y)));
    let (young_x, _old_y) = (waiting(young.lock(&x)), waiting(old.lock(&y)));
    for request in [young_x, young.lock(&x)] {
        assert!(matches!(ended(request), Err(Error::Prevented(Reason::Wounded { .. }))));
    }
}

#[test]
fn threads_that_cross_locks_all_finish_under_every_policy() {
    const ROUNDS: usize = 200;
    let detect = [Victim::Youngest, Victim::LeastWork].map(Policy::Detect);
    for policy in detect.into_iter().chain([Policy::WoundWait, Policy::WaitDie, Policy::NoWait]) {
        let locks = mutexes::<3>(policy);
        let work = |seat: usize, round: usize| {
            let (first, second) = (&locks[(seat + round) % 3], &locks[(seat + round + 1 + seat % 2) % 3]);
            let (mut first, mut second) = if round.is_multiple_of(3) {
                lock_all((first, second))?
            } else {
                (first.lock()?, second.lock()?)
            };
            (*first, *second) = (*first + 1, *second + 1);
            Ok::<(), Error>(())
        };
        thread::scope(|scope| {
            for seat in 0..4 {
                scope.spawn(move || {
                    for round in 0..ROUNDS {
                        while let Err(error) = work(seat, round) {
                            assert!(error.is_abort(), "{error}");
                            thread::yield_now();
                        }
                    }
                });
            }
        });
        assert_eq!(locks.map(Mutex::into_inner).iter().sum::<u64>(), 8 * ROUNDS as u64);
    }
}
