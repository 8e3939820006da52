//! Requests that wait for this node's copy to reach some point.

use std::collections::VecDeque;

use entente_core::Time;
use entente_txn::{Error, TransactionId};

use super::cursor::Cursor;
use super::effects::{Effects, Timer};
use super::request::{RequestId, Response};
use crate::limits::SLICE_PAUSE;
use crate::raft::{Applied, LogId};

/// What a request waits for.
pub(super) enum Until {
    /// This entry or a later one has been applied. Whole log ids are compared, term first: the entry may
    /// be uncommitted, and a later leader may replace it with a shorter log that never reaches its index.
    Applied(LogId),
    /// This node has a copy, however old.
    HasCopy,
    /// This transaction is no longer prepared.
    Resolved(TransactionId),
    /// An entry of a term later than this one has been applied, so another node has taken the lead.
    Succeeded(u64),
}

/// Whether the copy has applied `entry`, and its revisions may be given out.
fn has_reached(applied: &Applied, entry: Option<LogId>) -> bool {
    applied.last.is_some() && applied.last >= entry && !applied.needs_origin()
}

impl Until {
    /// The response, if the wait is over.
    fn response(&self, applied: &Applied) -> Option<Response> {
        let (last, data) = (applied.last?, &applied.state.data);
        match self {
            Self::Applied(entry) => has_reached(applied, Some(*entry)).then(|| Response::Data(data.clone())),
            Self::HasCopy => Some(Response::Data(data.clone())),
            Self::Resolved(id) => (!data.prepared.contains_key(id)).then(|| Response::Data(data.clone())),
            Self::Succeeded(term) => (last.leader_id.term > *term).then_some(Response::Done),
        }
    }
}

/// A watch that waits for changes.
pub(super) struct WaitingWatch {
    pub(super) id: RequestId,
    pub(super) cursor: Cursor,
    /// If the cursor was ahead of this copy: the entry that the leader said the copy must apply first.
    pub(super) entry: Option<LogId>,
}

pub(super) struct Waiters {
    /// Each with its deadline.
    requests: Vec<(RequestId, Time, Until)>,
    /// There may be very many, and they wait long, so they take turns: each is checked at the front and then
    /// goes to the back.
    watches: VecDeque<WaitingWatch>,
    /// How many watches at the front have not been checked since the copy last changed.
    unchecked: usize,
    /// The last entry that had been applied at the last check.
    seen: Option<LogId>,
    /// About how many watches and revisions one step looks at.
    slice: usize,
}

impl Waiters {
    pub(super) fn new(slice: usize) -> Self {
        Self { requests: Vec::new(), watches: VecDeque::new(), unchecked: 0, seen: None, slice }
    }

    /// Answers a request now if it can, and otherwise keeps it.
    pub(super) fn add(
        &mut self,
        id: RequestId,
        deadline: Time,
        until: Until,
        applied: &Applied,
        cx: &mut impl Effects,
    ) {
        match until.response(applied) {
            Some(response) => cx.respond(id, Ok(response)),
            None => self.requests.push((id, deadline, until)),
        }
    }

    /// Keeps a watch. It is looked at in the next [`check`](Self::check), before the others.
    pub(super) fn add_watch(&mut self, watch: WaitingWatch) {
        self.watches.push_front(watch);
        self.unchecked += 1;
    }

    /// Answers the requests whose wait is over, and the next slice of the watches.
    pub(super) fn check(&mut self, applied: &Applied, cx: &mut impl Effects) {
        if std::mem::replace(&mut self.seen, applied.last) != applied.last {
            self.unchecked = self.watches.len();
            self.requests.retain(|(id, _, until)| {
                until.response(applied).map(|response| cx.respond(*id, Ok(response))).is_none()
            });
        }
        let mut work = 0;
        while self.unchecked > 0 {
            if work >= self.slice {
                return cx.set_timer(Timer::Watches, SLICE_PAUSE);
            }
            let Some(mut watch) = self.watches.pop_front() else { return };
            (self.unchecked, work) = (self.unchecked - 1, work + 1);
            let advance = has_reached(applied, watch.entry)
                .then(|| watch.cursor.advance(&applied.state, self.slice, &mut work));
            match advance.flatten() {
                Some(advance) => cx.respond(watch.id, Ok(Response::Changes(advance))),
                None if watch.cursor.is_abandoned() => cx.respond(watch.id, Err(Error::Closed)),
                None => self.watches.push_back(watch),
            }
        }
    }

    /// Ends the requests whose time is up. It gives those that failed for want of a majority, which the caller
    /// is to answer.
    pub(super) fn expire(&mut self, cx: &mut impl Effects) -> Vec<RequestId> {
        // Abandoned watches are dropped when they are checked, so one slice is checked even if the store is idle.
        self.unchecked = self.unchecked.max(self.watches.len().min(self.slice));
        let (now, mut unavailable) = (cx.now(), Vec::new());
        for (id, _, until) in self.requests.extract_if(.., |(_, deadline, _)| *deadline <= now) {
            match until {
                Until::Resolved(_) => cx.respond(id, Err(Error::TimedOut)),
                _ => unavailable.push(id),
            }
        }
        unavailable
    }
}

#[cfg(test)]
mod tests {
    use openraft::impls::leader_id_adv::LeaderId;

    use super::*;

    /// A leader with a long uncommitted tail has a read wait for the end of that tail. Its successor replaces the
    /// tail with one entry, and the store then stays idle.
    #[test]
    fn a_read_ends_after_a_failover_though_the_log_has_become_shorter() {
        let entry = |term, index| LogId::new(LeaderId { term, node_id: 1.into() }, index);
        let (read, mut applied) = (Until::Applied(entry(2, 10)), Applied::default());
        for (last, is_over) in
            [(entry(1, 4), false), (entry(2, 9), false), (entry(2, 10), true), (entry(3, 5), true)]
        {
            applied.last = Some(last);
            assert_eq!(read.response(&applied).is_some(), is_over, "at {last}");
        }
    }
}
