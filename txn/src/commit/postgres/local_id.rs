//! Finding out what became of a transaction that is no longer prepared.
//!
//! `txid_status` answers that for the server's own number of a transaction. But a standby that is promoted
//! without having heard of a transaction gives its number to another, which may well commit. So the number is
//! kept together with where the server's write-ahead log stood, and "committed" is believed only of a server
//! whose log is known to hold the `PREPARE`.

use std::fmt;
use std::str::FromStr;

use super::error::QueryError;
use crate::commit::Heuristic;

/// An expression for a [`WalPosition`]. Some hosted services lack these functions.
pub(super) const POSITION: &str = "concat_ws(' ', (pg_control_system()).system_identifier, \
    ('x' || left(pg_walfile_name(pg_current_wal_insert_lsn()), 8))::bit(32)::bigint, \
    pg_current_wal_insert_lsn() - '0/0', coalesce(pg_last_wal_replay_lsn() - '0/0', 0), \
    extract(epoch FROM pg_postmaster_start_time())::bigint, extract(epoch FROM clock_timestamp())::bigint)";
/// An expression for the end of the write-ahead log.
pub(super) const LOG_END: &str = "pg_current_wal_insert_lsn() - '0/0'";

/// Which server is answering, and how far its write-ahead log has come.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct WalPosition {
    /// The same for a primary and its physical standbys.
    system: i64,
    /// It rises with each promotion.
    timeline: i64,
    log_end: i64,
    /// Where its latest recovery ended, as a standby or after a crash, or 0 if it has had none since it started.
    recovered_to: i64,
    /// When it started, and its time now, in seconds since 1970.
    started: i64,
    time: i64,
}

/// The server's name for a prepared transaction. Its text, numbers with spaces between, is a stored format.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct LocalId {
    pub(super) number: i64,
    /// The position just before the `PREPARE`, and the end of the log just after it.
    pub(super) place: Option<(WalPosition, i64)>,
}

fn numbers(text: &str) -> Result<Vec<i64>, QueryError> {
    text.split(' ').map(|number| number.parse().map_err(|_| QueryError::unreadable())).collect()
}

impl WalPosition {
    fn of(numbers: &[i64]) -> Result<Self, QueryError> {
        let &[system, timeline, log_end, recovered_to, started, time] = numbers else {
            return Err(QueryError::unreadable());
        };
        Ok(Self { system, timeline, log_end, recovered_to, started, time })
    }
}

impl FromStr for WalPosition {
    type Err = QueryError;

    fn from_str(text: &str) -> Result<Self, QueryError> {
        Self::of(&numbers(text)?)
    }
}

impl FromStr for LocalId {
    type Err = QueryError;

    fn from_str(text: &str) -> Result<Self, QueryError> {
        match numbers(text)?[..] {
            [number] => Ok(Self { number, place: None }),
            [number, after, ref before @ ..] => {
                Ok(Self { number, place: Some((WalPosition::of(before)?, after)) })
            }
            [] => Err(QueryError::unreadable()),
        }
    }
}

impl fmt::Display for LocalId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.number)?;
        let Some((WalPosition { system, timeline, log_end, recovered_to, started, time }, after)) =
            self.place
        else {
            return Ok(());
        };
        write!(f, " {after} {system} {timeline} {log_end} {recovered_to} {started} {time}")
    }
}

impl LocalId {
    /// How the transaction ended, given what `txid_status` says of its number on a server at `now`. `None` says
    /// that it hasn't ended.
    pub(super) fn fate(&self, status: Option<&str>, now: Option<WalPosition>) -> Option<Heuristic> {
        if let Some(((before, after), now)) = self.place.zip(now) {
            let has_recovered = ![0, before.recovered_to].contains(&now.recovered_to);
            if now.system != before.system {
                return Some(Heuristic::Unknown);
            } else if has_recovered && now.recovered_to <= before.log_end {
                return Some(Heuristic::RolledBack);
            } else if now.timeline != before.timeline {
                // Only a standby that has run ever since, and was the next to be promoted, still shows where
                // it left the old primary's log.
                let is_heir = now.timeline - 1 == before.timeline && now.started <= before.time;
                match status {
                    Some("committed") if !is_heir || now.recovered_to < after => {
                        return Some(Heuristic::Unknown);
                    }
                    Some("in progress") => return Some(Heuristic::RolledBack),
                    _ => {}
                }
            }
        }
        match status {
            Some("committed") => Some(Heuristic::Committed),
            Some("aborted") => Some(Heuristic::RolledBack),
            Some("in progress") => None,
            _ => Some(Heuristic::Unknown),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// It was prepared between 500 and 600 in the log of system 7, on timeline 1, at the time 1000.
    const STORED: &str = "731 600 7 1 500 40 900 1000";

    #[test]
    fn a_stored_id_reads_back() {
        for text in [STORED, "731"] {
            assert_eq!(text.parse::<LocalId>().unwrap().to_string(), text);
        }
        assert!(["", "731 600", "731; DROP TABLE t"].iter().all(|text| text.parse::<LocalId>().is_err()));
    }

    #[test]
    fn a_number_is_believed_only_on_a_server_whose_log_holds_the_prepare() {
        use Heuristic::{Committed, RolledBack, Unknown};
        for (server, now, status, fate) in [
            ("the same", "7 1 900 40 900 1100", Some("committed"), Some(Committed)),
            ("the same", "7 1 900 40 900 1100", Some("aborted"), Some(RolledBack)),
            ("the same", "7 1 900 40 900 1100", Some("in progress"), None),
            ("the same, much later", "7 1 900 40 900 1100", None, Some(Unknown)),
            ("restarted", "7 1 900 0 1050 1100", Some("committed"), Some(Committed)),
            ("crashed", "7 1 900 700 1050 1100", Some("committed"), Some(Committed)),
            ("an old copy of its disk", "7 1 900 300 1050 1100", Some("committed"), Some(RolledBack)),
            ("a standby that was behind", "7 2 900 500 950 1100", Some("committed"), Some(RolledBack)),
            ("a standby that had it", "7 2 900 600 950 1100", Some("committed"), Some(Committed)),
            ("a standby that may have had it", "7 2 900 550 950 1100", Some("committed"), Some(Unknown)),
            ("a standby that may have had it", "7 2 900 550 950 1100", Some("in progress"), Some(RolledBack)),
            ("a standby that has crashed since", "7 2 900 800 1050 1100", Some("committed"), Some(Unknown)),
            ("a standby's standby", "7 3 900 800 950 1100", Some("committed"), Some(Unknown)),
            ("one loaded from a dump", "8 1 900 0 950 1100", Some("committed"), Some(Unknown)),
        ] {
            assert_eq!(STORED.parse::<LocalId>().unwrap().fate(status, now.parse().ok()), fate, "{server}");
        }
    }
}
