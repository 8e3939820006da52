//! Printing a store's log as text.

use std::io::{self, Write};

use entente_core::{Storage, StorageError};

use super::Entry;
use crate::Error;
use crate::kv::bytes::Bytes;
use crate::store::tables::Change;

/// Writes the log of the store called `name` as text. The store must not be open on `storage`.
///
/// Keys and values are escaped, and cut short after 64 bytes. The text may change between releases.
pub fn print_log(storage: &dyn Storage, name: &str, out: &mut dyn Write) -> Result<(), Error> {
    if !storage.list()?.iter().any(|log| log == name) {
        return Err(Error::Invalid(format!("there is no log called {name:?}")));
    }
    storage.open(name, &mut |index, record| {
        let mut printed = writeln!(out, "record {index}");
        Entry::decode_all(name, index, record, |entry, _| {
            if printed.is_ok() {
                printed = print_entry(&entry, out);
            }
            Ok(())
        })?;
        printed.map_err(|error| StorageError::io("print the log", error))
    })?;
    Ok(())
}

fn print_entry(entry: &Entry<'_>, out: &mut dyn Write) -> io::Result<()> {
    let changes: &[Change] = match entry {
        Entry::Commit(changes) => writeln!(out, "  commit").map(|()| &**changes)?,
        Entry::CommitPrepared(id, changes) => writeln!(out, "  commit {id}").map(|()| &**changes)?,
        Entry::CommitWithReceipt(id, changes) => writeln!(out, "  commit {id} alone").map(|()| &**changes)?,
        Entry::Receipts(receipts) => return writeln!(out, "  receipts before time {}", receipts.end()),
        Entry::Prepare(branch) => {
            writeln!(out, "  prepare {}, note {:?}", branch.attempt.id, branch.note)?;
            for key in &branch.reads.keys {
                writeln!(out, "    read {key}")?;
            }
            for span in &branch.reads.spans {
                writeln!(out, "    read {} up to {}", span.start, span.end)?;
            }
            &branch.changes
        }
        Entry::AbortPrepared(id) => return writeln!(out, "  abort {id}"),
        Entry::Clock(time) => return writeln!(out, "  timestamps go up to {time}"),
        Entry::CheckpointBegin => return writeln!(out, "  checkpoint begins"),
        Entry::CheckpointEnd => return writeln!(out, "  checkpoint ends"),
        Entry::CheckpointRows(rows) => {
            writeln!(out, "  checkpoint rows")?;
            return rows.iter().try_for_each(|(key, value)| writeln!(out, "    {key} = {value:?}"));
        }
    };
    let show = |value: &Option<Bytes>| value.as_ref().map_or("none".to_owned(), |value| format!("{value:?}"));
    changes
        .iter()
        .try_for_each(|Change { key, old, new }| writeln!(out, "    {key}: {} -> {}", show(old), show(new)))
}
