//! The stored format. `tests/samples/v1` was written by `write_sample`, and must open for ever.

use std::fs;
use std::path::{Path, PathBuf};

use entente_core::Storage;
use entente_io::{FileStorage, MemoryStorage, SimulatedDisk};
use entente_txn::internal::StoreSteps;
use entente_txn::{Attempt, Concurrency, Error, Operations, Store, TransactionId, print_log};

use crate::support::{PumpedStore, builder, contents, member, pumped, put};

fn sample() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples/v1")
}

/// Makes every kind of entry.
fn write_sample(storage: impl Storage + Clone) {
    let store = PumpedStore::open(builder(Concurrency::Timestamp), storage.clone()).unwrap();
    put(&store, "x", "1").and(put(&store, "y", "2")).and(store.close()).unwrap();
    let store = PumpedStore::open(builder(Concurrency::Optimistic), storage).unwrap();
    store.checkpoint().and(store.transact(|txn| txn.delete("t", "y"))).unwrap();
    for (time, key) in [(1, "committed"), (2, "aborted"), (3, "x")] {
        let id = TransactionId { time, origin: member(2, 0xAB) };
        let mut branch = store.branch(Attempt::new(id));
        branch.get("t", "r").and(branch.scan("u", "a".."b")).and(branch.put("t", key, "3")).unwrap();
        pumped(&store, |cx| branch.poll_prepare(cx, b"note")).unwrap();
        match key {
            "committed" => drop(store.commit_prepared(id)),
            "aborted" => drop(store.abort_prepared(id)),
            _ => store.close().unwrap(),
        }
    }
}

fn records(storage: &dyn Storage) -> Vec<Vec<u8>> {
    let mut records = Vec::new();
    let mut keep = |_, record: &[u8]| {
        records.push(record.to_vec());
        Ok(())
    };
    storage.open("store", &mut keep).unwrap();
    records
}

fn open_records(records: &[impl AsRef<[u8]>], trim: Option<u64>) -> Result<Store, Error> {
    let storage = MemoryStorage::new();
    let mut log = storage.open("store", &mut |_, _| Ok(()))?;
    records.iter().try_for_each(|record| log.append(record.as_ref()).map(drop)).and(log.sync())?;
    trim.map(|index| log.trim(index)).transpose()?;
    drop(log);
    builder(Concurrency::Optimistic).open(storage)
}

#[test]
fn the_stored_sample_opens_and_is_what_would_be_written_today() {
    let today = SimulatedDisk::new(1).segment_size(8 << 10);
    write_sample(today.mount().unwrap());
    if !sample().exists() && std::env::var_os("ENTENTE_BLESS").is_some() {
        fs::create_dir_all(sample()).unwrap();
        today.files().iter().for_each(|(name, bytes)| fs::write(sample().join(name), bytes).unwrap());
    }
    let copy = tempfile::tempdir().unwrap();
    for file in fs::read_dir(sample()).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
    }
    let storage = FileStorage::open(copy.path()).unwrap();
    assert_eq!(records(&storage), records(&today.mount().unwrap()));

    let mut text = Vec::new();
    print_log(&storage, "store", &mut text).unwrap();
    for line in [
        "    t[\"y\"]: \"2\" -> none\n",
        "  prepare 3.2.ab, note \"note\"\n",
        "  abort 2.2.ab\n",
        "  checkpoint ends\n",
    ] {
        assert!(String::from_utf8_lossy(&text).contains(line), "{}", String::from_utf8_lossy(&text));
    }
    let store = builder(Concurrency::Optimistic).open(storage).unwrap();
    assert_eq!(
        store.prepared().iter().map(|prepared| prepared.attempt.id.to_string()).collect::<Vec<_>>(),
        ["3.2.ab"]
    );
    store.abort_prepared(store.prepared()[0].attempt.id);
    assert_eq!(contents(&store), "committed=3 x=1");
}

/// The example in `docs/formats.md`, and then x going from 1 to 2.
const SET: &[u8] = b"\x01\x00\x01\x03t\x00x\x00\x01\x011";
const RAISE: &[u8] = b"\x01\x00\x01\x03t\x00x\x01\x011\x01\x012";

#[test]
fn records_that_make_no_sense_are_refused_with_the_reason() {
    assert_eq!(contents(&open_records(&[SET, RAISE], None).unwrap()), "x=2");
    for (records, trim, why) in [
        (&[SET, b"\x02"][..], None, "has format version 2, and this release reads up to 1"),
        (&[SET, b"\x00"], None, "record 1: it has no format version"),
        (&[SET, b"\x01\x63"], None, "record 1: byte 1 doesn't start an entry"),
        (&[SET, RAISE, RAISE], None, r#"record 2: the old value of t["x"] is not"#),
        (&[SET, RAISE], Some(1), "record 1: the records before it are missing"),
    ] {
        let error = open_records(records, trim).unwrap_err().to_string();
        assert!(error.contains(why), "{error}");
    }
}

/// Behind a clock that started any earlier, readers would miss the commit of such a branch.
#[test]
fn a_time_that_no_clock_can_reach_is_refused() {
    let last = b"\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01".as_slice();
    let entries = |time: &[u8]| {
        let id = [time, &[0; 9]].concat();
        [
            [b"\x01\x01", &*id, &id, b"\x00\x01\x00\x00\x00\x00"].concat(),
            [b"\x01\x04", time].concat(),
            [b"\x01\x08", &*id, b"\x00"].concat(),
            [b"\x01\x09", time, b"\x00\x00"].concat(),
        ]
    };
    for (sound, spoiled) in entries(b"\x07").iter().zip(entries(last)) {
        assert_eq!(contents(&open_records(&[SET, sound], None).unwrap()), "x=1");
        let error = open_records(&[SET, &spoiled], None).unwrap_err().to_string();
        assert!(error.contains("record 1: no clock can have reached the time"), "{error}");
    }
}

#[test]
fn no_mangled_record_causes_a_panic() {
    let storage = MemoryStorage::new();
    write_sample(storage.clone());
    let (sound, mut refused) = (records(&storage), 0);
    for (record, at) in
        (0..sound.len()).flat_map(|record| (0..sound[record].len()).map(move |at| (record, at)))
    {
        for byte in [0, 1, 0x7F, 0xFF] {
            let mut mangled = sound.clone();
            mangled[record][at] = byte;
            refused += usize::from(open_records(&mangled, None).is_err());
        }
    }
    assert!(refused > 100);
}
