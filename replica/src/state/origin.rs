//! Where the revisions of a restored store begin.
//!
//! A restore forks the history: the original store, and every other restore of the same backup, go on
//! differently from the same rows. A watch is resumed from a bare revision, so no two histories may use the
//! same one. Each restored store therefore counts on from a revision of its own:
//!
//! | Bits | Hold | So that |
//! |---|---|---|
//! | 26 high | The minute of the restore | A later restore has higher revisions |
//! | 37 low | A random number in the lower half | Two restores in one minute are far apart |
//!
//! A store that began empty counts from 0, as if it had been restored in minute 0.

use serde::{Deserialize, Serialize};

/// How many revisions belong to each minute. No store commits a thousandth as many in a minute.
const MINUTE: u64 = 1 << 37;
/// The least that a restore skips, even if the backup is from the same minute. The store that the
/// backup came from would have to commit this many within that minute to catch up.
const GAP: u64 = 1 << 29;

/// The minute that a revision belongs to.
pub(crate) fn minute_of(revision: u64) -> u64 {
    revision / MINUTE
}

/// How a restored store began.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Origin {
    /// The revision that the store had before its first write.
    pub(crate) revision: u64,
    /// The backup's revision, unless another store may have had other rows at that revision. A watch can
    /// resume from it as from `revision`.
    pub(crate) backup: Option<u64>,
    /// The minutes from the backup's revision to this one, by which fencing tokens are raised.
    pub(crate) minutes: u64,
}

impl Origin {
    /// Picks a revision in `minute`, or a little above `last` if that is higher.
    pub(crate) fn draw(last: u64, minute: u64, random: u64) -> Self {
        let least = last.saturating_add(GAP + random % GAP);
        let revision = minute.saturating_mul(MINUTE).saturating_add(random % (MINUTE / 2)).max(least);
        Self { revision, backup: None, minutes: minute_of(revision) - minute_of(last) }
    }
}
