//! The error of a statement.

use std::fmt;
use std::time::Duration;

use tokio_postgres::error::{Severity, SqlState};

/// Why a statement has no result.
#[derive(Debug)]
pub(super) enum QueryError {
    Driver(tokio_postgres::Error),
    /// There was no answer for this long.
    Silence(Duration),
    Other(String),
}

impl QueryError {
    /// The server's code, if it has refused a statement and kept the session.
    pub(super) fn refusal(&self) -> Option<&SqlState> {
        let Self::Driver(error) = self else { return None };
        let error = error.as_db_error().filter(|it| it.parsed_severity() == Some(Severity::Error))?;
        Some(error.code())
    }

    pub(super) fn unreadable() -> Self {
        Self::Other("the server's answer is not of the expected form".into())
    }

    pub(super) fn given_up() -> Self {
        Self::Other("its connection was given up".into())
    }
}

impl fmt::Display for QueryError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Driver(error) => f.write_str(&explain(error)),
            Self::Silence(timeout) => {
                write!(
                    f,
                    "there was no answer in {timeout:?}; check the server and the network, or raise `timeout`"
                )
            }
            Self::Other(why) => f.write_str(why),
        }
    }
}

impl std::error::Error for QueryError {}

/// An error with its causes, and the server's hint.
pub(super) fn explain(error: &(dyn std::error::Error + 'static)) -> String {
    let causes: Vec<_> =
        std::iter::successors(Some(error), |error| error.source()).map(ToString::to_string).collect();
    causes.join(": ").replace('\n', "; ")
}
