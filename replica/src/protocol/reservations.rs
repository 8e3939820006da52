//! Keeping a transaction's reservation no longer than its attempts need.
//!
//! The length of a reservation doubles with the number of retries in the commit that asks for it. But a transaction
//! that is kept out by another's reservation retries many times a second, and would soon have the longest one
//! itself. If its caller then gave up, it would keep the next ones out in turn, and so on for ever.
//!
//! So the node that sends a commit lowers its number of retries, to what fits the time that an attempt really
//! takes. What a command does when it is applied must not change, since stored logs are replayed.

use std::collections::BTreeMap;
use std::time::Duration;

use entente_core::Time;
use entente_txn::{Attempt, TransactionId};

use crate::state::reservation_length;

/// A reservation stops doubling once it would cover this many attempts.
const MARGIN: u32 = 4;
/// A transaction that has sent no commit for this long is forgotten. No reservation lasts nearly as long.
const FORGET_AFTER: Duration = Duration::from_secs(60);

/// When each transaction that keeps failing last sent a commit, by its age.
#[derive(Default)]
pub(super) struct ReservationLimiter(BTreeMap<TransactionId, Time>);

impl ReservationLimiter {
    /// Takes note of an attempt whose commit is about to be sent, and lowers its retries if need be.
    pub(super) fn limit(&mut self, attempt: &mut Attempt, now: Time) {
        if attempt.retries.saturating_add(1) < Attempt::STARVATION_LIMIT {
            return;
        }
        let taken = self.0.insert(attempt.age, now).map_or(Duration::ZERO, |last| now - last);
        let is_enough =
            |retries: &u32| reservation_length(*retries).is_some_and(|span| span >= MARGIN * taken);
        attempt.retries = (0..attempt.retries.min(32)).find(is_enough).unwrap_or(attempt.retries);
    }

    pub(super) fn forget_old(&mut self, now: Time) {
        self.0.retain(|_, last| now - *last < FORGET_AFTER);
    }
}
