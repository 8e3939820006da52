//! A tokio service of three copies runs a job on one of them, and fences its writes to PostgreSQL.
//!
//! `service.rs` is the service, and the file to copy. `director.rs` stands in for whatever deploys it: it
//! starts this program three more times as the copies, restarts them under load, and checks the result.

#[cfg(unix)]
mod director;
#[cfg(unix)]
mod service;

use std::process::ExitCode;

type Fallible<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn main() -> ExitCode {
    let outcome: Fallible = match std::env::args().nth(1).as_deref() {
        #[cfg(unix)]
        None => director::main(),
        #[cfg(unix)]
        Some("copy") => service::main(),
        _ => Err("this example takes no arguments, and needs Unix signals".into()),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    eprintln!("{error}{}", error.source().map(|cause| format!(": {cause}")).unwrap_or_default());
    ExitCode::FAILURE
}
