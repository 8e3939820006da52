//! Rows of version 1, which are bare postcard.

use std::sync::{Arc, Mutex};

use entente_txn::limits::MAX_TRANSACTION;
use entente_txn::{Error, Operations, OrderedKey, Store, Table};
use serde::Serialize;

use super::Value;

fn put_old(store: &Store, table: &str, key: impl OrderedKey, value: &impl Serialize) {
    let mut bytes = Vec::new();
    key.encode(&mut bytes);
    store.transact(|txn| txn.put(table, &bytes, postcard::to_stdvec(value).unwrap())).unwrap();
}

fn still_reads<V: Value>(value: V) {
    let (store, table) = (Store::builder().in_memory(), Table::<u8, V>::new("t"));
    put_old(&store, "t", 1_u8, &value);
    for rewritten in [1, 0] {
        assert_eq!(store.read(|txn| table.get(txn, &1)).unwrap().as_ref(), Some(&value));
        assert_eq!(store.rewrite(table).unwrap(), rewritten);
    }
}

#[test]
fn old_rows_read_as_they_did_before_and_after_a_rewrite() {
    still_reads(());
    still_reads((128_u64, -10_i64, Some(None::<u8>), "text".to_owned(), vec![1.5_f32]));
    still_reads("127.0.0.1:80".parse::<std::net::SocketAddr>().unwrap());
    still_reads(uuid::Uuid::from_u128(0x8000 << 112));
    // These come as near to the header of a new row as they can.
    still_reads(f64::from_le_bytes(*b"\x80\0EnRow\x02"));
    still_reads(*b"\x80\0EnRoW\x02\x01");
}

#[test]
fn a_row_of_a_later_format_is_refused_by_name() {
    let error = Table::<u8, u8>::new("t").decode_value(b"\x80\0EnRow\x09\x01").unwrap_err();
    assert!(error.to_string().contains("has format 9"), "{error}");
}

#[test]
fn a_rewritten_table_bears_a_change_of_its_type() {
    let (store, old) = (Store::builder().in_memory(), Table::<u32, u64>::new("t"));
    (0..3000_u32).for_each(|key| put_old(&store, "t", key, &u64::from(key)));
    put_old(&store, "u", 1_u32, &10_u64);
    store.transact(|txn| old.put(txn, &5, &5)).unwrap();
    assert_eq!(store.rewrite(old).unwrap(), 2999);
    let rows = store.read(|txn| Table::<u32, i64>::new("t").scan(txn, .., None)).unwrap();
    assert!(rows.into_iter().eq((0..3000).zip(0..)));
    assert_eq!(store.read(|txn| txn.scan("u", ..)).unwrap()[0].1, [10], "another table was touched");
}

#[test]
fn a_table_too_large_for_one_transaction_is_rewritten() {
    let (store, text) = (Store::builder().in_memory(), "x".repeat(1 << 20));
    let large = (MAX_TRANSACTION >> 20) as u32 / 2 + 1;
    (0..100_u32).for_each(|key| put_old(&store, "t", key, &"small"));
    (100..100 + large).for_each(|key| put_old(&store, "t", key, &text));
    assert_eq!(store.rewrite(Table::<u32, String>::new("t")).unwrap(), u64::from(100 + large));
}

#[test]
fn a_rewrite_keeps_fields_that_only_a_newer_copy_knows() {
    #[derive(Serialize, serde::Deserialize)]
    struct Old {}
    let (store, new) = (Store::builder().in_memory(), Table::<u8, serde_json::Value>::new("t"));
    store.transact(|txn| new.put(txn, &1, &serde_json::json!({"added": 1}))).unwrap();
    assert_eq!(store.rewrite(Table::<u8, Old>::new("t")).unwrap(), 0);
    assert_eq!(store.read(|txn| new.get(txn, &1)).unwrap().unwrap()["added"], 1);
}

#[test]
fn a_rewrite_stops_at_a_row_that_it_cannot_read_and_goes_on_once_that_is_gone() {
    let (store, table) = (Store::builder().in_memory(), Table::<u8, bool>::new("t"));
    (0..9_u8).for_each(|key| put_old(&store, "t", key, &if key == 5 { 2 } else { 1_u8 }));
    assert!(store.rewrite(table).unwrap_err().to_string().starts_with(r#"table "t": key 5 can't be read"#));
    store.transact(|txn| table.delete(txn, &5)).unwrap();
    assert!(store.rewrite(table).unwrap() >= 3);
    assert!(store.read(|txn| txn.scan("t", ..)).unwrap().iter().all(|(_, row)| row.len() == 9));
}

#[test]
fn a_constraint_reads_old_and_new_rows() {
    const STOCK: Table<String, i64> = Table::new("stock");
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    let store = Store::builder().constraint("none is negative", "stock", move |check| {
        assert!(Table::<String, i64>::new("other").written(check).is_err());
        for ((name, count), (_, bytes)) in STOCK.written(check)?.into_iter().zip(check.written()) {
            assert_eq!(bytes.map(|bytes| STOCK.decode_value(&bytes)).transpose()?, count);
            log.lock().unwrap().push((STOCK.before(check, &name)?, count));
            count.is_none_or(|count| count >= 0).then_some(()).ok_or("it is negative")?;
        }
        Ok(())
    });
    let store = store.in_memory();
    put_old(&store, "stock", "nails".to_owned(), &5_i64);
    assert!(matches!(store.transact(|txn| STOCK.put(txn, "nails", &-1)), Err(Error::Violated { .. })));
    store.transact(|txn| STOCK.delete(txn, "nails")).unwrap();
    assert_eq!(*seen.lock().unwrap(), [(None, Some(5)), (Some(5), Some(-1)), (Some(5), None)]);
}
