//! A typed row. Whatever it is read as, a table takes that value and gives it back.

#![no_main]

use std::collections::BTreeMap;

use entente_txn::{Store, Table};
use serde::{Deserialize, Serialize};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Tree {
    #[serde(rename = "l")]
    Leaf,
    #[serde(rename = "n")]
    Node { a: Option<Option<i128>>, b: Option<Vec<u8>>, c: Option<BTreeMap<(u8, char), Tree>> },
    #[serde(rename = "t")]
    Tagged(Box<Tagged>),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "k")]
enum Tagged {
    #[serde(rename = "a")]
    Any { a: Option<Tree>, b: Option<u64> },
}

fn check<V: Serialize + serde::de::DeserializeOwned + PartialEq + std::fmt::Debug>(row: &[u8]) {
    let table = Table::<u8, V>::new("t");
    let Ok(value) = table.decode_value(row) else { return };
    let mut txn = Store::builder().in_memory().begin();
    if table.put(&mut txn, &1, &value).is_ok() {
        assert_eq!(table.get(&mut txn, &1).unwrap(), Some(value));
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((format, body)) = input.split_first() else { return };
    let row = [b"\x80\0EnRow", &[2 + format % 3][..], body].concat();
    check::<Tree>(&row);
    check::<serde_json::Value>(&row);
});
