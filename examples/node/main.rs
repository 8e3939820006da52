//! One member or client of a cluster, with a prompt. Try it from three terminals:
//!
//! ```text
//! cargo run --example node -- --id 1 --listen 127.0.0.1:7001 --data state1 \
//!     --peer 2=127.0.0.1:7002 --peer 3=127.0.0.1:7003
//! ```
//!
//! Then add any number of clients:
//!
//! ```text
//! cargo run --example node -- --client --peer 1=127.0.0.1:7001
//! ```
//!
//! It reads one command a line and answers each with one line; `help` lists them. A line that starts
//! with `@CALLER` belongs to that caller, whose commands run in order beside those of other callers.

mod caller;
mod flags;
mod input;
mod operating;
mod recipes;
mod transactions;

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::Parser;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

fn main() -> ExitCode {
    let flags = flags::Flags::parse();
    let stderr = tracing_subscriber::fmt().with_writer(std::io::stderr).with_max_level(flags.log);
    // openraft tells of every vote and every failed call, which is for debugging.
    let raft = if flags.log >= LevelFilter::DEBUG { LevelFilter::INFO } else { LevelFilter::OFF };
    let targets = Targets::new().with_default(flags.log).with_target("openraft", raft);
    stderr.with_ansi(std::io::stderr().is_terminal()).finish().with(targets).init();
    match flags.start() {
        Ok(node) => {
            input::say("ready");
            input::serve(&node, std::io::stdin().lock());
            node.shutdown();
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
