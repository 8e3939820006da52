//! Beginning a store from a backup.
//!
//! Two restores of one backup know nothing of each other, so only the wall clock can put them in order. It is
//! read once, when a replica starts, and handed to the protocol. A clock that is plainly wrong is refused:
//! one that is behind would repeat tokens and revisions, and one that is ahead would use them up.

use std::time::{Duration, SystemTime};

use entente_core::FencingToken;

use crate::backup::Backup;
use crate::state::{Origin, State, minute_of};

/// How many views a cluster may go through after a backup, and a restored one still outrank it.
pub const EPOCH_MARGIN: u64 = 1 << 20;
/// How far the wall clocks of the voters may be from each other's.
pub(crate) const MAX_SKEW: Duration = Duration::from_secs(120);

/// The start of 2026, since the Unix epoch. The minutes in revisions count from here, so it can never change.
const START: Duration = Duration::from_secs(1_767_225_600);
/// The start of 2050, since the Unix epoch. A later release may move it on.
const END: Duration = Duration::from_secs(2_524_608_000);

/// A backup, and what the wall clock read when the replica started.
#[derive(Clone, Debug)]
pub(crate) struct Restore {
    pub(crate) backup: Backup,
    /// The time since the Unix epoch.
    time: Duration,
}

fn minute_at(time: Duration) -> u64 {
    time.saturating_sub(START).as_secs() / 60
}

impl Restore {
    pub(crate) fn new(backup: Backup, time: SystemTime) -> Self {
        Self { backup, time: time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default() }
    }

    /// The time since the Unix epoch, once the replica has run for `elapsed`.
    pub(crate) fn time(&self, elapsed: Duration) -> Duration {
        self.time.saturating_add(elapsed)
    }

    /// Says what is wrong with the clock, if it can't be right.
    pub(crate) fn check(&self) -> Result<(), String> {
        let fault = match minute_of(self.backup.revision()).saturating_sub(minute_at(self.time)) {
            _ if self.time < START => "a time before 2026".into(),
            _ if self.time >= END => "a time after 2049".into(),
            // One minute is allowed for, since two clocks can be on either side of a minute's end.
            behind @ 2.. => format!("{behind} minutes before the backup's own store was restored"),
            _ => return Ok(()),
        };
        Err(format!(
            "new tokens and revisions are taken from the wall clock, and it reads {fault} \
             (Unix time {}); set the clock, or give the time with `restore_at`",
            self.time.as_secs()
        ))
    }

    /// Where the store's revisions begin, if it is founded when the replica has run for `elapsed`.
    pub(crate) fn origin(&self, elapsed: Duration, random: u64) -> Origin {
        let last = self.backup.revision();
        // A store that was restored in format 1 used the same revisions as its original. Its backups are
        // known by a token floor that holds the margin twice.
        let is_ambiguous =
            minute_of(last) == 0 && FencingToken::epoch_above(self.backup.token_floor()) > 2 * EPOCH_MARGIN;
        let origin = Origin::draw(last, minute_at(self.time(elapsed)), random);
        Origin { backup: (!is_ambiguous).then_some(last), ..origin }
    }

    /// The state that the store then begins with.
    pub(crate) fn state(&self, elapsed: Duration, random: u64) -> State {
        let mut state = State::default();
        state.data.restore_rows(self.backup.rows.clone());
        state.begin_at(self.origin(elapsed, random));
        state
    }
}
