//! The types of keys, and their borrowed forms.

use std::fmt::Debug;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use entente_txn::{Error, KeyRange, Operations, OrderedKey, Store, Table, Transaction};

fn sorts<K: OrderedKey + Debug + PartialEq>(ascending: &[K]) {
    let (table, mut txn) = (Table::<K, ()>::new("t"), Store::builder().in_memory().begin());
    ascending.iter().rev().for_each(|key| table.put(&mut txn, key, &()).unwrap());
    assert_eq!(keys(table, &mut txn, ..), ascending);
}

fn keys<K: OrderedKey>(table: Table<K, ()>, txn: &mut Transaction, range: impl RangeBounds<K>) -> Vec<K> {
    table.scan(txn, range, None).unwrap().into_iter().map(|row| row.0).collect()
}

#[test]
fn keys_sort_as_their_types_do() {
    sorts(&[i64::MIN, -256, -1, 0, 1, 255, 256, i64::MAX]);
    sorts(
        &[("", 9_u8), ("\0", 1), ("\0\0", 0), ("\u{1}", 0), ("a", 255), ("a\0", 0), ("ab", 0)]
            .map(|(a, b)| (a.to_owned(), b)),
    );
    sorts(&[(false, vec![255]), (true, vec![]), (true, vec![0])]);
    assert_eq!(KeyRange::prefix([1, 255]), KeyRange::from(&[1, 255][..]..&[2][..]));
}

#[test]
fn times_are_keys() {
    let spans = [
        Duration::ZERO,
        Duration::from_nanos(999_999_900),
        Duration::from_secs(1),
        Duration::from_secs(1 << 33),
    ];
    sorts(&[&spans[..], &[Duration::MAX]].concat());
    let before = spans[1..].iter().rev().map(|span| UNIX_EPOCH - *span);
    sorts(&Vec::from_iter(before.chain(spans.map(|span| UNIX_EPOCH + span))));
    assert!(Table::<std::time::SystemTime, ()>::new("t").decode_key(&[0; 16]).is_err());
    assert!(Table::<Duration, ()>::new("t").decode_key(&[255; 12]).is_err());
}

#[cfg(feature = "uuid")]
#[test]
fn uuids_are_keys() {
    sorts(&[0, 1, 256, 1 << 64, u128::MAX].map(|number| (uuid::Uuid::from_u128(number), 1_u8)));
}

#[test]
fn a_borrowed_key_is_the_same_key() -> Result<(), Error> {
    let mut txn = Store::builder().in_memory().begin();
    let (names, ann) = (Table::<String, u8>::new("names"), "a\0nn".to_owned());
    names.put(&mut txn, "a\0nn", &1)?;
    names.put(&mut txn, "bob", &2)?;
    let found = [
        names.get(&mut txn, &ann)?,
        names.get(&mut txn, &&ann)?,
        names.get(&mut txn, &Arc::new(ann.clone()))?,
    ];
    assert_eq!(found, [Some(1); 3]);
    assert_eq!(names.scan(&mut txn, "a".."b", None)?, [(ann.clone(), 1)]);
    assert_eq!(names.scan(&mut txn, ..=&ann, None)?, [(ann, 1)]);
    assert_eq!(names.scan(&mut txn, (Bound::Excluded("bob"), Bound::Unbounded), None)?, []);

    let bytes = Table::<Vec<u8>, u8>::new("bytes");
    bytes.put(&mut txn, b"a\0", &1)?;
    assert_eq!([bytes.get(&mut txn, &vec![97, 0])?, bytes.get(&mut txn, "a\0".as_bytes())?], [Some(1); 2]);

    let mixed = Table::<(String, u32, String), u8>::new("mixed");
    mixed.put(&mut txn, &("a", 7, "b"), &1)?;
    assert_eq!(mixed.get(&mut txn, &("a".to_owned(), 7, "b"))?, Some(1));
    assert_eq!(mixed.scan(&mut txn, ("a", 7, "")..("a", 8, ""), None)?, [(("a".into(), 7, "b".into()), 1)]);
    Ok(())
}

#[test]
fn other_bytes_are_an_error_that_names_the_key() {
    let mut txn = Store::builder().in_memory().begin();
    txn.put("t", b"a\n\0\0\x07", "too long").unwrap();
    let error = Table::<(String, u8), u8>::new("t").get(&mut txn, &("a\n", 7)).unwrap_err();
    assert_eq!(error.to_string(), r#"table "t": key ("a\n", 7) can't be read as u8: bytes are left over"#);
    let error = Table::<u16, ()>::new("t").scan(&mut txn, .., None).unwrap_err();
    assert!(matches!(error, Error::Encoding { .. }));
    assert_eq!(error.to_string(), r#"table "t": key "a\n\x00\x00\x07" is not a u16"#);
}
