//! The outcomes of recent transactions.
//!
//! They make a commit that is sent twice apply once, answer those who ask about a transaction later, and are
//! the decision log of two-phase commit.
//!
//! A transaction's id is a time and the incarnation that began it. The times of one incarnation are close
//! together, so the outcomes are kept as bits, in pages of 64 consecutive ids.

use entente_core::Member;
use entente_txn::TransactionId;
use entente_txn::internal::Bytes;
use rpds::RedBlackTreeMapSync;
use serde::{Deserialize, Serialize};

use super::clients::Clients;
use super::command::Verdict;

/// How long an outcome is kept, in milliseconds of the state's clock.
pub(super) const RETENTION: u64 = 600_000;
/// The sum of an add is kept for no more than this many later ids of its incarnation, whatever that asks for.
const MAX_SUMS: u64 = 1 << 16;

/// The outcomes of 64 consecutive ids of one incarnation, a bit for each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Page {
    committed: u64,
    aborted: u64,
    recalled: u64,
    /// When it last changed, on the state's clock.
    changed: u64,
}

/// What is kept of an incarnation that has begun transactions: for ever, unless it is a [client](Clients).
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Originator {
    /// The highest time among its ids whose outcomes have been dropped.
    forgotten: Option<u64>,
    /// Whether it keeps the decisions of its two-phase commits here.
    enrolled: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Outcomes {
    /// By the incarnation and the page's number.
    pub(super) pages: RedBlackTreeMapSync<(Member, u64), Page>,
    pub(super) originators: RedBlackTreeMapSync<Member, Originator>,
    pub(super) clients: Clients,
    /// The results of the adds that may be sent again, by the incarnation and the time in their ids.
    pub(super) sums: RedBlackTreeMapSync<(Member, u64), i128>,
    /// Commits that some participant may not know of, each with its coordinator's note. They aren't forgotten.
    pub(crate) unfinished: RedBlackTreeMapSync<TransactionId, Bytes>,
}

/// The key of an id's page, and its bit there.
fn locate(id: TransactionId) -> ((Member, u64), u64) {
    ((id.origin, id.time / 64), 1 << (id.time % 64))
}

impl Outcomes {
    /// How a transaction ended, or `None` if it certainly hasn't.
    pub(super) fn verdict(&self, id: TransactionId) -> Option<Verdict> {
        let (key, bit) = locate(id);
        let page = self.pages.get(&key).copied().unwrap_or_default();
        if page.committed & bit != 0 || self.unfinished.contains_key(&id) {
            Some(Verdict::Done)
        } else if page.aborted & bit != 0 {
            Some(Verdict::Aborted(None))
        } else if page.recalled & bit != 0 {
            Some(Verdict::Recalled)
        } else {
            self.originator(id.origin).forgotten.filter(|time| *time >= id.time).map(Verdict::Forgotten)
        }
    }

    /// Records how a transaction ended, and gives the verdict back.
    pub(super) fn record(&mut self, id: TransactionId, verdict: Verdict, now: u64) -> Verdict {
        let (key, bit) = locate(id);
        let mut page = Page { changed: now, ..self.pages.get(&key).copied().unwrap_or_default() };
        match verdict {
            Verdict::Done => page.committed |= bit,
            Verdict::Aborted(_) => page.aborted |= bit,
            _ => page.recalled |= bit,
        }
        self.pages.insert_mut(key, page);
        verdict
    }

    pub(crate) fn sum_of(&self, id: TransactionId) -> Option<i128> {
        self.sums.get(&(id.origin, id.time)).copied()
    }

    /// Keeps the result of an add, and drops those of its incarnation from before the time `oldest_needed`.
    pub(super) fn keep_sum(&mut self, id: TransactionId, sum: i128, oldest_needed: u64) {
        self.sums.insert_mut((id.origin, id.time), sum);
        self.drop_sums(id.origin, oldest_needed.max(id.time.saturating_sub(MAX_SUMS)));
    }

    fn drop_sums(&mut self, member: Member, before: u64) {
        while let Some(key) = self.sums.range((member, 0)..(member, before)).next().map(|(key, _)| *key) {
            self.sums.remove_mut(&key);
        }
    }

    /// About how many bytes of memory they take.
    pub(super) fn memory(&self) -> usize {
        160 * (self.pages.size() + self.sums.size() + 3 * self.originators.size())
    }

    fn originator(&self, member: Member) -> Originator {
        let forgotten = self.clients.floor.filter(|_| member.id.is_client());
        self.originators.get(&member).copied().unwrap_or(Originator { forgotten, enrolled: false })
    }

    /// Whether this incarnation of a coordinator keeps its decisions here.
    pub(crate) fn is_enrolled(&self, coordinator: Member) -> bool {
        self.originator(coordinator).enrolled
    }

    pub(super) fn enrol(&mut self, coordinator: Member) {
        let enrolled = Originator { enrolled: true, ..self.originator(coordinator) };
        self.originators.insert_mut(coordinator, enrolled);
        self.take_turn(coordinator);
    }

    /// The turn that a client names when it registers.
    pub(crate) fn turn(&self) -> u64 {
        self.clients.turn()
    }

    pub(super) fn register(&mut self, client: Member, turn: u64) {
        if self.clients.is_recent(turn) && !self.originators.contains_key(&client) {
            self.originators.insert_mut(client, Originator::default());
        }
        self.enrol(client);
    }

    fn has_pages(&self, member: Member) -> bool {
        self.pages.range((member, 0)..=(member, u64::MAX)).next().is_some()
    }

    /// Makes a client the last to be retired, and retires any that is due. One that has outcomes stays, and takes
    /// another turn once those have been dropped.
    fn take_turn(&mut self, member: Member) {
        if !member.id.is_client() {
            return;
        }
        self.clients.insert(self.clients.turn(), member);
        while let Some(client) = self.clients.pop_oldest() {
            if !self.has_pages(client) {
                self.clients.floor = self.clients.floor.max(self.originator(client).forgotten);
                self.originators.remove_mut(&client);
            }
        }
    }

    /// How many incarnations it remembers.
    #[cfg(test)]
    pub(crate) fn originator_count(&self) -> usize {
        self.originators.size()
    }

    /// Drops each incarnation's pages, from its first up to one that is recent. It stops after `limit` pages,
    /// and says whether it has finished.
    pub(super) fn forget_old(&mut self, now: u64, mut limit: usize) -> bool {
        let mut next = self.pages.first().map(|(key, _)| *key);
        while let Some(from) = next {
            let Some((&(member, number), &page)) = self.pages.range(from..).next() else { break };
            if now - page.changed.min(now) < RETENTION {
                next = Some((member, u64::MAX)).filter(|after| *after > (member, number));
                continue;
            }
            if limit == 0 {
                return false;
            }
            limit -= 1;
            let last = (page.committed | page.aborted | page.recalled).checked_ilog2().unwrap_or(0);
            let last = number.saturating_mul(64) | u64::from(last);
            let was = self.originator(member);
            self.originators
                .insert_mut(member, Originator { forgotten: was.forgotten.max(Some(last)), ..was });
            self.pages.remove_mut(&(member, number));
            self.drop_sums(member, last.saturating_add(1));
            if !self.has_pages(member) {
                self.take_turn(member);
            }
        }
        true
    }
}
