//! Typed tables.

mod changes;
mod generated;
mod keys;
mod shapes;
mod values;
mod version_1;

use std::fmt::Debug;

use entente_txn::{Error, Store, Table};
use serde::Serialize;
use serde::de::DeserializeOwned;

trait Value: Serialize + DeserializeOwned + Debug + PartialEq {}

impl<V: Serialize + DeserializeOwned + Debug + PartialEq> Value for V {}

/// Commits `value`, and reads it as a `New`. An error must name the table and the key.
#[track_caller]
fn read_as<New: Value>(value: &impl Value) -> Result<New, String> {
    let store = Store::builder().in_memory();
    let stored = store.transact(|txn| Table::new("orders").put(txn, &7_u32, value));
    stored.unwrap_or_else(|error| panic!("{value:?}: {error}"));
    let table = Table::<u32, New>::new("orders");
    let got = store.read(|txn| table.get(txn, &7)).map(Option::unwrap).map_err(named);
    let scanned = store.read(|txn| table.scan(txn, .., None)).map_err(named);
    assert_eq!(got.as_ref().err(), scanned.as_ref().err());
    got
}

#[track_caller]
fn comes_back<V: Value>(value: V) {
    assert_eq!(read_as(&value), Ok(value));
}

/// Why `put` refuses `value`. The transaction must go on, with nothing written.
#[track_caller]
fn refusal<V: Value>(value: &V) -> String {
    let (table, mut txn) = (Table::<u32, V>::new("orders"), Store::builder().in_memory().begin());
    let error = table.put(&mut txn, &7, value).expect_err("it was accepted");
    assert_eq!(table.get(&mut txn, &7).unwrap(), None);
    txn.commit().unwrap();
    named(error)
}

fn named(error: Error) -> String {
    let text = error.to_string();
    assert!(
        matches!(error, Error::Encoding { .. }) && text.starts_with(r#"table "orders": key 7 "#),
        "{text}"
    );
    text
}
