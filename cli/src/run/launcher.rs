//! A process that becomes the program, after unblocking the signals that the watchdog has blocked.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::signal::SigSet;

use crate::failure::{Done, Exit, Failure};

/// What it is called in a list of processes.
pub(super) const NAME: &str = "lock-launcher";

#[derive(clap::Args)]
pub(crate) struct Launcher {
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

impl Launcher {
    /// The program gets no blocked signal, and SIGPIPE as it is by default. Other signals that are ignored stay so.
    pub(crate) fn run(self) -> Done {
        if std::env::args_os().next().is_none_or(|name| name != NAME) {
            return Err(Failure::new(Exit::Usage, "only `entente lock` starts a launcher"));
        }
        SigSet::empty().thread_set_mask()?;
        let error = Command::new(&self.command[0]).args(&self.command[1..]).exec();
        let exit = if error.kind() == ErrorKind::NotFound { Exit::NoProgram } else { Exit::NotExecutable };
        Err(Failure::new(exit, format!("could not run {}: {error}", self.command[0].display())))
    }
}
