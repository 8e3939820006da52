//! The lock manager, alone.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use entente_txn::lock::Mode::{
    Exclusive as X, IntentionExclusive as IX, IntentionShared as IS, Shared as S,
    SharedIntentionExclusive as SIX,
};
use entente_txn::lock::{LockManager, Locker, Mode, Resource};
use entente_txn::{Error, Policy};

use crate::support::{Flag, POLICIES, once};

fn record(key: &str) -> Resource {
    Resource::record("t", key).unwrap()
}

fn table() -> Resource {
    Resource::table("t").unwrap()
}

fn lockers<const N: usize>(policy: Policy) -> [Locker; N] {
    let manager = LockManager::new(policy);
    [(); N].map(|()| manager.locker())
}

fn is_free(locker: &mut Locker, resource: &Resource, mode: Mode) -> bool {
    once(|cx| pin!(locker.lock_async(resource, mode)).poll(cx)).map(Result::unwrap).is_ready()
}

#[test]
fn modes_are_granted_together_as_grays_table_says() {
    let modes = [IS, IX, S, SIX, X];
    for (held, row) in modes.into_iter().zip(["yyyy-", "yy---", "y-y--", "y----", "-----"]) {
        for (asked, cell) in modes.into_iter().zip(row.chars()) {
            let [mut a, mut b] = lockers(Policy::default());
            a.lock(&table(), held).unwrap();
            assert_eq!(is_free(&mut b, &table(), asked), cell == 'y', "{held:?} then {asked:?}");
        }
    }
}

#[test]
fn intentions_are_taken_on_the_way_down_and_a_lock_covers_what_is_below() {
    let [mut a, mut b] = lockers(Policy::default());
    a.lock(&table(), S).and(a.lock(&record("x"), S)).and(a.lock(&record("y"), X)).unwrap();
    let held = [Resource::database(), table(), record("x"), record("y")].map(|resource| a.mode(&resource));
    assert_eq!(held, [Some(IX), Some(SIX), None, Some(X)]);
    assert!(is_free(&mut b, &record("x"), S) && is_free(&mut b, &Resource::table("u").unwrap(), X));
    assert!(!is_free(&mut b, &record("z"), X) && !is_free(&mut b, &Resource::database(), S));
}

#[test]
fn the_only_reader_upgrades_even_past_a_queued_writer_and_may_ask_again() {
    let [mut reader, mut writer] = lockers(Policy::default());
    let x = record("x");
    reader.lock(&x, S).unwrap();
    let mut queued = pin!(writer.lock_async(&x, X));
    assert!(once(|cx| queued.as_mut().poll(cx)).is_pending());
    assert!(is_free(&mut reader, &x, S) && is_free(&mut reader, &x, X));
    drop(reader);
    assert!(matches!(once(|cx| queued.poll(cx)), Poll::Ready(Ok(()))));
}

#[test]
fn two_readers_that_both_upgrade_make_exactly_one_victim() {
    for (policy, older_first) in POLICIES.into_iter().flat_map(|policy| [(policy, true), (policy, false)]) {
        let (mut both, x) = (lockers::<2>(policy), record("x"));
        both.rotate_left(usize::from(!older_first));
        both.iter_mut().for_each(|locker| locker.lock(&x, S).unwrap());
        let x = &x;
        let mut upgrades =
            both.map(|mut locker| Some(Box::pin(async move { locker.lock_async(x, X).await })));
        let mut results = Vec::new();
        for turn in [0, 1, 0, 1, 0, 1] {
            if let Some(Poll::Ready(result)) =
                upgrades[turn].as_mut().map(|upgrade| once(|cx| upgrade.as_mut().poll(cx)))
            {
                results.push(result.map_err(|error| error.is_conflict()));
                upgrades[turn] = None;
            }
        }
        assert_eq!(results, [Err(true), Ok(())], "{policy:?}");
    }
}

#[test]
fn writers_of_records_cannot_keep_a_scan_of_the_table_waiting() {
    let [mut early, mut scanner, mut late] = lockers(Policy::default());
    let table = table();
    early.lock(&record("x"), X).unwrap();
    let mut scan = pin!(scanner.lock_async(&table, S));
    assert!(once(|cx| scan.as_mut().poll(cx)).is_pending());
    assert!(is_free(&mut late, &record("y"), S) && !is_free(&mut late, &record("y"), X));
    drop(early);
    assert!(once(|cx| scan.poll(cx)).is_ready());
}

#[test]
fn many_locks_escalate_when_nobody_is_in_the_way() {
    let manager = LockManager::with_escalation(Policy::NoWait, 20);
    let (mut big, mut small) = (manager.locker(), manager.locker());
    let read = |locker: &mut Locker, keys: std::ops::Range<u32>| {
        keys.for_each(|key| locker.lock(&record(&key.to_string()), S).unwrap())
    };
    small.lock(&record("mine"), X).unwrap();
    read(&mut big, 0..30);
    assert_eq!((big.mode(&table()), big.mode(&record("0"))), (Some(IS), Some(S)));
    drop(small);
    read(&mut big, 30..60);
    assert_eq!((big.mode(&table()), big.mode(&record("0"))), (Some(S), None));
    (0..30).for_each(|name| big.lock(&Resource::record(&name.to_string(), "x").unwrap(), X).unwrap());
    assert_eq!((big.mode(&Resource::database()), big.mode(&table())), (Some(X), None));
}

#[test]
fn no_lock_is_taken_after_a_release() {
    let [mut a, mut b] = lockers(Policy::default());
    a.lock(&record("x"), X).and(a.lock(&record("y"), S)).unwrap();
    a.release(&record("x"));
    assert!(is_free(&mut b, &record("x"), X) && is_free(&mut a, &record("y"), S));
    assert!(matches!(a.lock(&record("z"), S), Err(Error::Invalid(_))) && a.lock(&record("y"), X).is_err());
}

#[test]
fn a_wounded_owner_keeps_its_locks_until_it_restarts_at_the_same_age() {
    let [mut old, mut wounded, mut young] = lockers(Policy::WoundWait);
    wounded.lock(&record("x"), X).and(young.lock(&record("y"), X)).unwrap();
    assert!(!is_free(&mut old, &record("x"), X));
    assert!(wounded.lock(&record("z"), S).unwrap_err().is_conflict());
    wounded.restart();
    assert!(is_free(&mut old, &record("x"), X) && !is_free(&mut wounded, &record("y"), X));
    assert!(young.lock(&record("z"), S).unwrap_err().is_conflict());
}

#[test]
fn a_wait_that_is_dropped_or_times_out_lets_those_behind_it_go() {
    let [mut holder, mut writer, mut reader] = lockers(Policy::default());
    let (x, flag) = (record("x"), Flag::new());
    holder.lock(&x, S).unwrap();
    let (mut first, mut second) = (Box::pin(writer.lock_async(&x, X)), pin!(reader.lock_async(&x, S)));
    assert!(
        once(|cx| first.as_mut().poll(cx)).is_pending()
            && flag.poll(|cx| second.as_mut().poll(cx)).is_pending()
    );
    drop(first);
    assert!(flag.is_woken() && once(|cx| second.poll(cx)).is_ready());
    writer.set_timeout(Some(Duration::from_millis(5)));
    assert!(matches!(writer.lock(&x, X), Err(Error::TimedOut)));
}

#[test]
fn dropping_a_waker_may_drop_a_locker() {
    struct Owns(#[expect(dead_code, reason = "it is there to be dropped")] Locker);
    impl Wake for Owns {
        fn wake(self: Arc<Self>) {}
    }
    let [mut holder, mut waiter] = lockers(Policy::default());
    let x = record("x");
    holder.lock(&x, X).unwrap();
    let mut wait = pin!(waiter.lock_async(&x, X));
    assert!(wait.as_mut().poll(&mut Context::from_waker(&Waker::from(Arc::new(Owns(holder))))).is_pending());
    let flag = Flag::new();
    assert!(flag.poll(|cx| wait.as_mut().poll(cx)).is_ready() || flag.is_woken());
}
