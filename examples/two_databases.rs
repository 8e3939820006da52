//! A transfer between two PostgreSQL databases, with one process and one log, and no cluster.
//!
//! ```text
//! cargo run --features postgres --example two_databases -- state "host=a user=me" "host=b user=me" 25
//! ```
//!
//! Both servers need `max_prepared_transactions` above 0. Kill it at any moment: the next run finishes or
//! undoes what it left.

use std::process::ExitCode;

use entente::io::FileStorage;
use entente::txn::Error;
use entente::txn::commit::postgres::Postgres;
use entente::txn::commit::postgres::driver::{Client, NoTls};
use entente::txn::commit::{Coordinator, Fault};

const SET_UP: &str = "CREATE TABLE IF NOT EXISTS entente_example (balance bigint);
                      INSERT INTO entente_example SELECT 100 WHERE NOT EXISTS (SELECT FROM entente_example)";

fn run() -> Result<(), Fault> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [state, from, to, amount] = <[String; 4]>::try_from(arguments)
        .map_err(|_| "give a directory for the log, two connection strings, and an amount")?;
    let amount: i32 = amount.parse().map_err(|_| format!("`{amount}` is not a whole amount"))?;

    let from = Postgres::new("from", move || Client::connect(&from, NoTls))?;
    let to = Postgres::new("to", move || Client::connect(&to, NoTls))?;
    let builder = Coordinator::builder().participant(from.clone()).participant(to.clone());
    let coordinator = builder.open(FileStorage::open(state)?)?;
    // An earlier run may have found that someone had ended one half of a transfer by hand.
    coordinator.heuristic_outcomes().iter().for_each(|outcome| eprintln!("warning: {outcome}"));

    let balances = coordinator.transact(|txn| {
        let mut balances = Vec::new();
        for (database, change) in [(&from, -i64::from(amount)), (&to, amount.into())] {
            let client = database.on(txn)?;
            client.batch_execute(SET_UP)?;
            let row = client.query_one(
                "UPDATE entente_example SET balance = balance + $1 RETURNING balance",
                &[&change],
            )?;
            balances.push(row.get::<_, i64>(0));
        }
        if balances.iter().any(|balance| *balance < 0) {
            return Err(Error::other("that would overdraw an account, so neither database was changed"));
        }
        Ok(balances)
    })?;
    println!("Moved {amount}. The balances are now {} and {}.", balances[0], balances[1]);
    Ok(())
}

fn main() -> ExitCode {
    run().map_or_else(
        |error| {
            eprintln!(
                "error: {error}{}",
                error.source().map(|cause| format!(": {cause}")).unwrap_or_default()
            );
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
