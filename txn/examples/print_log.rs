//! Prints a store's log for people to read. It changes nothing in the directory.
//!
//! ```text
//! cargo run -p entente-txn --example print_log -- txn/tests/samples/v1
//! ```

use std::io::{BufWriter, Write, stdout};
use std::process::ExitCode;

use entente_io::FileStorage;

fn print(directory: &str, name: &str) -> Result<(), Box<dyn std::error::Error>> {
    let mut out = BufWriter::new(stdout().lock());
    entente_txn::print_log(&FileStorage::open_read_only(directory)?, name, &mut out)?;
    Ok(out.flush()?)
}

fn main() -> ExitCode {
    let result = match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [directory] if !directory.starts_with('-') => print(directory, "store"),
        [directory, name] => print(directory, name),
        _ => Err("usage: print_log DIRECTORY [LOG]    (LOG is `store` if left out)".into()),
    };
    result.inspect_err(|error| eprintln!("{error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
