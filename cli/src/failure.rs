//! How the command ends when it doesn't succeed.

use std::fmt::Display;
use std::io;

use entente::{Declined, Error, txn};

use crate::output::{line, note};

pub(crate) type Done<T = ()> = Result<T, Failure>;

pub(crate) const EXIT_CODES: &str = "\
Exit codes: 0 done; 1 refused or failed; 2 wrong usage; 3 no working cluster was reached; 4 no such key or hold;
5 the cluster works but needs attention; 6 it may or may not have been done. `entente lock --help` has its own.";

#[derive(Clone, Copy)]
pub(crate) enum Exit {
    Success = 0,
    Failed = 1,
    Usage = 2,
    Unavailable = 3,
    NotFound = 4,
    Degraded = 5,
    Unconfirmed = 6,
    // Those of `lock` are out of the way of most programs' own.
    LockLost = 123,
    NotGranted = 124,
    LockFailed = 125,
    NotExecutable = 126,
    NoProgram = 127,
}

/// An exit code, and the one line that explains it unless the output has done that.
#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) code: u8,
    why: Option<String>,
}

impl Failure {
    pub(crate) fn new(exit: Exit, why: impl Display) -> Self {
        Self { code: exit as u8, why: Some(why.to_string()) }
    }

    pub(crate) fn silent(code: u8) -> Self {
        Self { code, why: None }
    }

    /// Says what was being worked on, such as a path.
    pub(crate) fn about(self, what: impl Display) -> Self {
        Self { why: self.why.map(|why| format!("{what}: {why}")), ..self }
    }

    /// Prints the line, and gives the code.
    pub(crate) fn report(self) -> u8 {
        // The library's advice names its own calls.
        let in_flags = |why: String| {
            why.replace(
                "with Tcp::tls, or call Tcp::allow_plaintext",
                "with --tls-ca, or pass --allow-plaintext",
            )
            .replace(", or give the time with `restore_at`", "")
        };
        self.why.into_iter().for_each(|why| note(format_args!("entente: {}", line(&in_flags(why)))));
        self.code
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let exit = match error {
            Error::NoMajority { .. } | Error::NoLeader | Error::Transaction(txn::Error::Unavailable(_)) => {
                Exit::Unavailable
            }
            Error::Change(Declined::Unconfirmed) | Error::Transaction(txn::Error::Unknown { .. }) => {
                Exit::Unconfirmed
            }
            Error::Name(_) => Exit::Usage,
            _ => Exit::Failed,
        };
        Self::new(exit, error)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            // Whoever reads the output has had enough, as `head` does.
            io::ErrorKind::BrokenPipe => Self::silent(Exit::Success as u8),
            _ => Self::new(Exit::Failed, error),
        }
    }
}

impl From<nix::Error> for Failure {
    fn from(error: nix::Error) -> Self {
        Self::new(Exit::Failed, error.desc())
    }
}

macro_rules! from_library {
    ($($error:ty),*) => {$(
        impl From<$error> for Failure {
            fn from(error: $error) -> Self {
                Error::from(error).into()
            }
        }
    )*};
}

from_library!(
    txn::Error,
    entente::protocol::StorageError,
    entente::protocol::TransportError,
    entente::replica::WatchError
);
