//! Typed watches, swaps and rewrites.

use std::collections::HashMap;
use std::thread;

use entente::replica::{MAX_TRANSACTION, WatchError};
use entente::{Operations, Table, block_on};

use super::replicated;

const SETTINGS: Table<String, u32> = Table::new("settings");

#[test]
fn a_typed_watch_and_swap_find_the_key_that_a_table_wrote() {
    let cluster = replicated(3);
    let (writer, reader) = (cluster[0].replica().unwrap(), cluster[1].replica().unwrap());
    let settings = reader.table(SETTINGS);
    let mut watch = settings.watch("db"..="db", 0).unwrap();
    writer.transact(|txn| ["d", "db", "db2"].iter().try_for_each(|key| SETTINGS.put(txn, key, &1))).unwrap();

    assert!(!settings.compare_and_set("db", None, Some(&2)).unwrap(), "the key exists");
    assert!(!settings.compare_and_set("db", Some(&7), Some(&2)).unwrap());
    assert!(settings.compare_and_set("db", Some(&1), Some(&2)).unwrap());
    assert!(settings.compare_and_set("db", Some(&2), None).unwrap());
    for value in [Some(1), Some(2), None] {
        assert_eq!(watch.wait().unwrap().writes, [("db".into(), value)]);
    }
    assert_eq!(
        writer.read(|txn| SETTINGS.scan(txn, .., None)).unwrap(),
        [("d".into(), 1), ("db2".into(), 1)]
    );
}

#[test]
fn a_swap_compares_values_and_not_bytes() {
    let cluster = replicated(1);
    let maps = cluster[0].replica().unwrap().table(Table::<u8, HashMap<u8, u8>>::new("maps"));
    let map = || HashMap::from_iter((0..50).zip(0..));
    assert!(maps.compare_and_set(&1, None, Some(&map())).unwrap());
    assert!(maps.compare_and_set(&1, Some(&map()), None).unwrap());
}

#[test]
fn of_swaps_from_the_same_value_one_succeeds() {
    let cluster = replicated(3);
    let swaps = cluster.iter().zip(1..).map(|(node, id)| {
        let settings = node.replica().unwrap().table(SETTINGS);
        let (mut watch, own) = (settings.watch(.., 0).unwrap(), id);
        // The futures are made here and run there, so they must be `Send`.
        let task = async move {
            let won = settings.compare_and_set_async("owner", None, Some(&own)).await.unwrap();
            assert_eq!(won, watch.wait_async().await.unwrap().writes[0].1 == Some(own));
            won
        };
        thread::spawn(move || block_on(task))
    });
    assert_eq!(
        Vec::from_iter(swaps).into_iter().filter_map(|it| it.join().unwrap().then_some(())).count(),
        1
    );
}

#[test]
fn a_typed_watch_stops_at_a_change_that_it_cannot_read() {
    let cluster = replicated(1);
    let replica = cluster[0].replica().unwrap();
    replica.transact(|txn| Table::<String, i32>::new("settings").put(txn, "db", &-1)).unwrap();
    replica.transact(|txn| SETTINGS.put(txn, "db", &1)).unwrap();

    let mut watch = replica.table(SETTINGS).watch(.., 0).unwrap();
    for _ in 0..2 {
        let error = watch.wait().unwrap_err();
        assert!(matches!(error, WatchError::Unreadable { revision: 1, .. }));
        assert!(error.to_string().contains(r#"table "settings": key "db" can't be read as u32"#), "{error}");
    }
    assert_eq!(replica.table(SETTINGS).watch(.., 1).unwrap().wait().unwrap().revision, 2);
}

/// A string as postcard has it, for lengths of three bytes.
fn old_row(len: usize) -> Vec<u8> {
    [vec![len as u8 | 0x80, (len >> 7) as u8 | 0x80, (len >> 14) as u8], vec![b'x'; len]].concat()
}

#[test]
fn a_table_larger_than_a_transaction_is_rewritten_while_others_write_to_it() {
    const TEXTS: Table<u8, String> = Table::new("texts");
    let cluster = replicated(3);
    let (replica, other) = (cluster[0].replica().unwrap().clone(), cluster[1].replica().unwrap());
    let len = MAX_TRANSACTION / 40;
    (0..50).for_each(|key| replica.transact(|txn| txn.put("texts", [key], old_row(len))).unwrap());

    let rewrite = async move { replica.rewrite_async(TEXTS).await };
    let rewrite = thread::spawn(move || block_on(rewrite));
    (0..50).step_by(10).for_each(|key| other.transact(|txn| TEXTS.put(txn, &key, &"new".into())).unwrap());
    assert!((45..=50).contains(&rewrite.join().unwrap().unwrap()));

    assert_eq!(other.rewrite(TEXTS).unwrap(), 0);
    let lengths = other.read(|txn| TEXTS.scan(txn, .., None)).unwrap().into_iter().map(|row| row.1.len());
    assert!(lengths.eq((0..50).map(|key| if key % 10 == 0 { 3 } else { len })));
}
