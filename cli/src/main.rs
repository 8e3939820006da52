//! The `entente` command: run, see, mend and change a cluster from a shell. `docs/command.md` is its manual.
//!
//! It uses only the library's public interface.

mod cluster;
mod connection;
mod data;
mod failure;
mod locks;
mod offline;
mod output;
mod run;
mod serve;
mod settings;
mod transactions;

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::Parser;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use self::connection::Connection;
use self::failure::{Done, Exit};
use self::output::Output;

/// Run, see, mend and change an Entente cluster.
#[derive(Parser)]
#[command(name = "entente", version, after_help = failure::EXIT_CODES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print JSON in place of tables
    #[arg(long, global = true, help_heading = "Output")]
    json: bool,
    /// What to log on standard error: off, error, warn, info or debug [default: info for `serve`, and else off]
    #[arg(long, global = true, env = "ENTENTE_LOG", value_name = "LEVEL", help_heading = "Output")]
    log: Option<LevelFilter>,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Run a voter. With no arguments it is a cluster of one on loopback
    Serve(serve::Serve),
    /// Run a program under a lock, and end it if the lock is lost
    Lock(run::Lock),
    /// Show what every member says of itself
    Status,
    /// Show who holds locks, and who waits
    Locks(locks::List),
    /// Take a lock from its holders
    Revoke(locks::Revoke),
    /// Show or change the members
    Members(cluster::Members),
    /// Show or change the settings that all nodes share
    Settings(settings::Settings),
    /// Read a key of the replicated store, or list a table
    Get(data::Get),
    /// Write a key of the replicated store
    Put(data::Put),
    /// Delete a key of the replicated store
    Delete(data::Delete),
    /// Print each change to a table of the replicated store
    Watch(data::Watch),
    /// Show the transactions that are in doubt or half done, or settle one
    Transactions(transactions::Transactions),
    /// Save the replicated store to a file
    Backup(offline::Backup),
    /// Put a backup into an empty data directory, as the only voter of a new cluster
    Restore(offline::Restore),
    /// Found a cluster again on one surviving data directory, after its majority is lost
    Recover(offline::Recover),
    /// Show what a data directory or a backup holds
    Inspect(offline::Inspect),
    #[command(hide = true)]
    Watchdog(run::Watchdog),
    #[command(hide = true)]
    Launcher(run::Launcher),
}

fn start_logging(level: LevelFilter) {
    // openraft tells of every vote and every failed call, which is for debugging.
    let raft = if level >= LevelFilter::DEBUG { LevelFilter::INFO } else { LevelFilter::OFF };
    let stderr = tracing_subscriber::fmt().with_writer(std::io::stderr).with_max_level(level);
    let targets = Targets::new().with_default(level).with_target("openraft", raft);
    stderr.with_ansi(std::io::stderr().is_terminal()).finish().with(targets).init();
}

impl Arguments {
    fn run(self) -> Done {
        let Self { command, json, log, connection } = self;
        let is_server = matches!(command, Command::Serve(_));
        start_logging(log.unwrap_or(if is_server { LevelFilter::INFO } else { LevelFilter::OFF }));
        let (connection, out) = (&connection, Output { json });
        match command {
            Command::Serve(it) => it.run(connection),
            Command::Lock(it) => it.run(connection),
            Command::Status => cluster::status(connection, out),
            Command::Locks(it) => it.run(connection, out),
            Command::Revoke(it) => it.run(connection, out),
            Command::Members(it) => it.run(connection, out),
            Command::Settings(it) => it.run(connection, out),
            Command::Get(it) => it.run(connection, out),
            Command::Put(it) => it.run(connection),
            Command::Delete(it) => it.run(connection),
            Command::Watch(it) => it.run(connection, out),
            Command::Transactions(it) => it.run(connection, out),
            Command::Backup(it) => it.run(connection, out),
            Command::Restore(it) => it.run(&connection.cluster, out),
            Command::Recover(it) => it.run(out),
            Command::Inspect(it) => it.run(out),
            Command::Watchdog(it) => it.run(),
            Command::Launcher(it) => it.run(),
        }
    }
}

fn main() -> ExitCode {
    ExitCode::from(Arguments::parse().run().map_or_else(|failure| failure.report(), |()| Exit::Success as u8))
}
