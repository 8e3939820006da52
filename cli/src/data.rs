//! `get`, `put`, `delete` and `watch`, on the replicated store.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Read, Write};
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use entente::Operations;
use entente::replica::MAX_TRANSACTION;
use entente::txn::{self, KeyRange};
use serde_json::{Value, json};

use crate::connection::{Connection, parse_time};
use crate::failure::{Done, Exit, Failure};
use crate::output::{Output, note, print, table, text};

#[derive(clap::Args, Clone, Copy)]
struct Encoding {
    /// Take and show keys and values in hexadecimal, as those of typed tables need
    #[arg(long)]
    hex: bool,
}

impl Encoding {
    fn read(self, argument: OsString) -> Done<Vec<u8>> {
        self.decode(argument.into_vec())
    }

    fn decode(self, bytes: Vec<u8>) -> Done<Vec<u8>> {
        let unreadable = |error| Failure::new(Exit::Usage, format!("that is not hexadecimal: {error}"));
        if self.hex { hex::decode(bytes.trim_ascii()).map_err(unreadable) } else { Ok(bytes) }
    }

    fn show(self, bytes: &[u8]) -> String {
        if self.hex { hex::encode(bytes) } else { text(bytes) }
    }

    fn row_json(self, key: &[u8], value: Option<&[u8]>) -> Value {
        json!({ "key": self.json(key), "value": value.map(|it| self.json(it)) })
    }

    /// A text, or an object with the bytes in hexadecimal if they are no text.
    fn json(self, bytes: &[u8]) -> Value {
        str::from_utf8(bytes)
            .ok()
            .filter(|_| !self.hex)
            .map_or_else(|| json!({ "hex": hex::encode(bytes) }), Value::from)
    }
}

#[derive(clap::Args)]
pub(crate) struct Get {
    /// The table
    table: String,
    /// The key. Without one, the table's rows are listed
    key: Option<OsString>,
    /// List only the keys that begin with this
    #[arg(long, conflicts_with = "key")]
    prefix: Option<OsString>,
    /// List at most so many rows
    #[arg(long, value_name = "ROWS", conflicts_with = "key")]
    limit: Option<usize>,
    #[command(flatten)]
    encoding: Encoding,
}

impl Get {
    pub(crate) fn run(self, connection: &Connection, out: Output) -> Done {
        let Self { table: name, key, prefix, limit, encoding } = self;
        let (key, prefix) =
            (key.map(|key| encoding.read(key)).transpose()?, encoding.read(prefix.unwrap_or_default())?);
        let (node, range) =
            (connection.connect()?, KeyRange::prefix(prefix).limit(limit.unwrap_or(usize::MAX)));
        let (rows, revision) = node.replica()?.read(|txn| {
            let rows = match &key {
                Some(key) => Vec::from_iter(txn.get(&name, key)?.map(|value| (key.clone(), value))),
                None => txn.scan(&name, range.clone())?,
            };
            Ok::<_, txn::Error>((rows, txn.revision()?.to_string()))
        })?;
        let row = |(key, value): &(Vec<u8>, Vec<u8>)| encoding.row_json(key, Some(value));
        match (key, &rows[..]) {
            (None, _) => out.either(
                || json!({ "revision": revision, "rows": Vec::from_iter(rows.iter().map(row)) }),
                || {
                    table(
                        Some(["KEY", "VALUE"]),
                        rows.iter().map(|(key, value)| [key, value].map(|it| encoding.show(it))),
                    )
                },
            ),
            (Some(key), []) => {
                Err(Failure::new(Exit::NotFound, format!("`{name}` has no key `{}`", encoding.show(&key))))
            }
            (Some(key), [(_, value), ..]) => out.either(
                || json!({ "revision": revision, "key": encoding.json(&key), "value": encoding.json(value) }),
                || match encoding.hex || io::stdout().is_terminal() {
                    true => print(encoding.show(value)),
                    // A file or a program gets the very bytes.
                    false => Ok(io::stdout().write_all(value).and_then(|()| io::stdout().flush())?),
                },
            ),
        }
    }
}

#[derive(clap::Args)]
pub(crate) struct Put {
    /// The table
    table: String,
    /// The key
    key: OsString,
    /// The value. Without one, it is all of standard input
    #[arg(allow_negative_numbers = true)]
    value: Option<OsString>,
    /// Have the key expire after this long
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    ttl: Option<Duration>,
    #[command(flatten)]
    encoding: Encoding,
}

/// Reads to the end, unless that is far past what one transaction can write.
fn read_input() -> Done<Vec<u8>> {
    let (mut bytes, limit) = (Vec::new(), 2 * MAX_TRANSACTION + 2);
    if io::stdin().take(limit as u64 + 1).read_to_end(&mut bytes)? > limit {
        return Err(Failure::new(
            Exit::Failed,
            format!("the value is too large: a commit has {MAX_TRANSACTION} bytes at most"),
        ));
    }
    Ok(bytes)
}

impl Put {
    pub(crate) fn run(self, connection: &Connection) -> Done {
        let Self { table, key, value, ttl, encoding } = self;
        let (key, value) =
            (encoding.read(key)?, encoding.decode(value.map_or_else(read_input, |it| Ok(it.into_vec()))?)?);
        Ok(connection.connect()?.replica()?.transact(|txn| {
            txn.put(&table, &key, &value)?;
            ttl.into_iter().try_for_each(|ttl| txn.expire(&table, &key, ttl).map(drop))
        })?)
    }
}

#[derive(clap::Args)]
pub(crate) struct Delete {
    /// The table
    table: String,
    /// The key. It is no error if it is absent
    key: OsString,
    #[command(flatten)]
    encoding: Encoding,
}

impl Delete {
    pub(crate) fn run(self, connection: &Connection) -> Done {
        let key = self.encoding.read(self.key)?;
        Ok(connection.connect()?.replica()?.transact(|txn| txn.delete(&self.table, &key))?)
    }
}

#[derive(clap::Args)]
pub(crate) struct Watch {
    /// The table
    table: String,
    /// Watch only the keys that begin with this
    #[arg(long)]
    prefix: Option<OsString>,
    /// Begin after this revision, in place of the present one
    #[arg(long, value_name = "REVISION")]
    after: Option<u64>,
    /// End after so many revisions have changed the keys
    #[arg(long)]
    count: Option<usize>,
    #[command(flatten)]
    encoding: Encoding,
}

impl Watch {
    pub(crate) fn run(self, connection: &Connection, out: Output) -> Done {
        let Self { table, prefix, after, count, encoding } = self;
        let (range, node) =
            (KeyRange::prefix(encoding.read(prefix.unwrap_or_default())?), connection.connect()?);
        let replica = node.replica()?;
        let after = after.map_or_else(|| replica.read(|txn| txn.revision()), Ok)?;
        let mut watch = replica.watch(&table, range, after)?;
        note(format_args!("watching after revision {after}"));
        for _ in 0..count.unwrap_or(usize::MAX) {
            let change = watch.wait()?;
            let (revision, writes) = (change.revision, &change.writes);
            let rows =
                || Vec::from_iter(writes.iter().map(|(key, value)| encoding.row_json(key, value.as_deref())));
            let line = |(key, value): &(Vec<u8>, Option<Vec<u8>>)| match value {
                Some(value) => format!("{revision}\tput\t{}\t{}", encoding.show(key), encoding.show(value)),
                None => format!("{revision}\tdelete\t{}", encoding.show(key)),
            };
            out.either(
                || json!({ "revision": revision.to_string(), "writes": rows() }),
                || writes.iter().map(line).try_for_each(print),
            )?;
        }
        Ok(())
    }
}
