//! What a typed row costs, beside the same value in bare postcard through the byte interface.
//!
//! Each figure is the best of several rounds that take turns. A put or a get runs in an open transaction,
//! and an update is a whole transaction in memory that reads a row and writes it back.

use std::hint::black_box;
use std::time::Instant;

use entente_txn::{Error, Operations, Store, Table, Transaction};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const ROUNDS: usize = 9;
const CALLS: u32 = 100_000;
const KEYS: u32 = 64;

#[derive(Serialize, Deserialize)]
struct Order {
    customer: String,
    cents: i64,
    stage: Stage,
    note: Option<String>,
}

#[derive(Serialize, Deserialize)]
enum Stage {
    Open,
    Paid,
}

trait Encoding {
    fn put<V: Serialize + DeserializeOwned>(txn: &mut Transaction, key: u32, value: &V) -> Result<(), Error>;
    fn get<V: Serialize + DeserializeOwned>(txn: &mut Transaction, key: u32) -> Result<V, Error>;
}

struct Typed;

impl Encoding for Typed {
    fn put<V: Serialize + DeserializeOwned>(txn: &mut Transaction, key: u32, value: &V) -> Result<(), Error> {
        Table::<u32, V>::new("rows").put(txn, &key, value)
    }

    fn get<V: Serialize + DeserializeOwned>(txn: &mut Transaction, key: u32) -> Result<V, Error> {
        Ok(Table::<u32, V>::new("rows").get(txn, &key)?.expect("it was put"))
    }
}

struct Postcard;

impl Encoding for Postcard {
    fn put<V: Serialize + DeserializeOwned>(txn: &mut Transaction, key: u32, value: &V) -> Result<(), Error> {
        txn.put("rows", key.to_be_bytes(), postcard::to_stdvec(value).expect("postcard has its types"))
    }

    fn get<V: Serialize + DeserializeOwned>(txn: &mut Transaction, key: u32) -> Result<V, Error> {
        let bytes = txn.get("rows", key.to_be_bytes())?.expect("it was put");
        Ok(postcard::from_bytes(&bytes).expect("postcard wrote it"))
    }
}

fn nanos_each(mut call: impl FnMut(u32) -> Result<(), Error>) -> Result<f64, Error> {
    let start = Instant::now();
    (0..CALLS).try_for_each(|nth| call(nth % KEYS))?;
    Ok(start.elapsed().as_nanos() as f64 / f64::from(CALLS))
}

/// The bytes of a row, and the nanoseconds of a put, a get and an update.
fn round<E: Encoding, V: Serialize + DeserializeOwned>(value: &V) -> Result<[f64; 4], Error> {
    let store = Store::builder().in_memory();
    let mut txn = store.begin();
    let put = nanos_each(|key| E::put(&mut txn, key, black_box(value)))?;
    let get = nanos_each(|key| E::get::<V>(&mut txn, key).map(|value| drop(black_box(value))))?;
    let bytes = txn.scan("rows", ..)?[0].1.len();
    txn.commit()?;
    let update = nanos_each(|key| {
        store.transact(|txn| {
            let value: V = E::get(txn, key)?;
            E::put(txn, key, &value)
        })
    })?;
    Ok([bytes as f64, put, get, update])
}

fn compare<V: Serialize + DeserializeOwned>(name: &str, value: &V) -> Result<(), Error> {
    let mut best = [[f64::INFINITY; 4]; 2];
    for _ in 0..ROUNDS {
        let figures = [round::<Typed, V>(value)?, round::<Postcard, V>(value)?];
        best.as_flattened_mut()
            .iter_mut()
            .zip(figures.as_flattened())
            .for_each(|(best, it)| *best = best.min(*it));
    }
    let cells = best[0]
        .iter()
        .zip(best[1])
        .map(|(typed, bare)| format!("{typed:.0} / {bare:.0} = {:.1}", typed / bare));
    println!("| {name} | {} |", Vec::from_iter(cells).join(" | "));
    Ok(())
}

fn main() -> Result<(), Error> {
    println!("A table's row / bare postcard = their ratio\n");
    println!("| Value | Bytes | Put, ns | Get, ns | Update, ns |\n|---|---|---|---|---|");
    compare("an `i64`", &1000_i64)?;
    compare(
        "a struct of four fields",
        &Order { customer: "ann".into(), cents: 1999, stage: Stage::Paid, note: None },
    )
}
