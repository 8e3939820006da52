//! What a scan keeps out under `Locking`.

use std::task::Poll;

use entente_io::MemoryStorage;
use entente_txn::internal::{PollOperations, StoreSteps};
use entente_txn::{Concurrency, Error, KeyRange, Operations, Store, Transaction};

use crate::support::{Flag, PumpedStore, builder, once, pumped, put, show};

fn store_with(keys: &[&str]) -> Store {
    let store = Store::builder().in_memory();
    keys.iter().for_each(|key| put(&store, key, "v").unwrap());
    store
}

fn write(txn: &mut Transaction, key: &str) -> Poll<Result<(), Error>> {
    once(|cx| txn.poll_write(cx, "t", key.as_bytes(), Some(b"new")))
}

/// Those of the keys from `a` to `h` that a new transaction would have to wait to write.
fn kept_out(store: &Store) -> String {
    ('a'..='h').filter(|key| write(&mut store.begin(), &key.to_string()).is_pending()).collect()
}

#[test]
fn a_scan_keeps_writers_out_of_its_range_and_not_out_of_its_table() {
    let store = store_with(&["a", "d", "h"]);
    let mut scanner = store.begin();
    assert_eq!(show(scanner.scan("t", "c".."f").unwrap()), "d=v");
    assert_eq!(kept_out(&store), "cde");
    scanner.scan("t", "e"..="g").unwrap();
    assert_eq!(kept_out(&store), "cdefg");
    scanner.commit().unwrap();
    assert_eq!(kept_out(&store), "");
}

#[test]
fn a_scan_with_a_limit_protects_as_far_as_its_last_row() {
    let store = store_with(&["b", "d", "f"]);
    for (limit, protected) in [(1, "ab"), (2, "abcd"), (3, "abcdef"), (4, "abcdefgh")] {
        let mut scanner = store.begin();
        scanner.scan("t", KeyRange::from(..).limit(limit)).unwrap();
        assert_eq!(kept_out(&store), protected);
    }
}

#[test]
fn a_scan_waits_for_the_writers_within_its_range_and_then_sees_what_they_wrote() {
    let store = store_with(&["d"]);
    let [mut inside, mut outside, mut scanner] = [(); 3].map(|()| store.begin());
    inside.put("t", "c", "new").and(outside.put("t", "a", "new")).unwrap();
    let (flag, range) = (Flag::new(), KeyRange::from("b"..).limit(1));
    assert!(flag.poll(|cx| scanner.poll_scan(cx, "t", &range)).is_pending());
    inside.commit().unwrap();
    assert!(flag.is_woken());
    assert_eq!(
        flag.poll(|cx| scanner.poll_scan(cx, "t", &range)).map(|it| show(it.unwrap())),
        "c=new".to_owned().into()
    );
}

#[test]
fn of_two_that_each_write_into_the_range_of_the_other_the_younger_gives_way() {
    let store = store_with(&[]);
    let [mut older, mut younger] = [(); 2].map(|()| store.begin());
    older.scan("t", "a".."c").and(younger.scan("t", "c".."e")).unwrap();
    assert!(write(&mut older, "d").is_pending());
    assert!(matches!(write(&mut younger, "b"), Poll::Ready(Err(error)) if error.is_conflict()));
    assert!(matches!(write(&mut older, "d"), Poll::Ready(Ok(()))));
}

#[test]
fn a_prepared_branch_has_the_same_range_after_a_restart() {
    let storage = MemoryStorage::new();
    let open = || PumpedStore::open(builder(Concurrency::Locking), storage.clone()).unwrap();
    let store = open();
    let mut branch = store.branch(store.attempt(None));
    branch.scan("t", "b".."e").and(branch.put("t", "c", "v")).and(branch.put("t", "g", "v")).unwrap();
    pumped(&store, |cx| branch.poll_prepare(cx, b"")).unwrap();
    assert_eq!(kept_out(&store), "bcdg");
    storage.power_cut();
    assert_eq!(kept_out(&open()), "bcdg");
}

#[test]
fn scans_that_keep_overlapping_do_not_starve_a_writer() {
    let store = store_with(&[]);
    let scan = |end: &str| {
        let mut txn = store.begin();
        (once(|cx| txn.poll_scan(cx, "t", &("a"..end).into())).is_ready(), txn)
    };
    let (first, mut writer) = (scan("x"), store.begin());
    assert!(write(&mut writer, "k").is_pending());
    let second = scan("y");
    drop(first);
    assert!(write(&mut writer, "k").is_pending());
    let third = scan("z");
    assert!(second.0 && !third.0);
    drop(second);
    assert!(matches!(write(&mut writer, "k"), Poll::Ready(Ok(()))));
}

#[test]
fn a_scan_that_waits_for_its_second_piece_keeps_its_wait_when_it_is_polled_again() {
    let store = store_with(&["a", "b"]);
    let [mut writer, mut scanner] = [(); 2].map(|()| store.begin());
    writer.put("t", "b", "new").and(scanner.delete("t", "a")).unwrap();
    let (flag, range) = (Flag::new(), KeyRange::from(..).limit(1));
    for _ in 0..3 {
        assert!(flag.poll(|cx| scanner.poll_scan(cx, "t", &range)).is_pending() && !flag.is_woken());
    }
}

/// If each looked at all the earlier ones, it would not end.
#[test]
fn many_narrow_scans_beside_a_wide_one_each_cost_little() {
    let store = Store::builder().escalate_after(usize::MAX).in_memory();
    let [mut wide, mut narrow] = [(); 2].map(|()| store.begin());
    wide.scan("t", ..).unwrap();
    for nth in 0..50_000_u32 {
        assert!(narrow.scan("t", nth.to_be_bytes()..(nth + 1).to_be_bytes()).unwrap().is_empty());
    }
    drop(wide);
    assert!(write(&mut store.begin(), "\0\0\0\x07").is_pending());
    assert_eq!(kept_out(&store), "");
}
