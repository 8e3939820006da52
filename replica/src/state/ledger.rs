//! The outcomes of recent transactions. They make a repeated commit apply once, answer those who
//! ask later, and are the decision log of two-phase commit.

use entente_core::Member;
use entente_txn::TransactionId;
use entente_txn::bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Map, Verdict};

/// How long an outcome is kept, in milliseconds of the state's clock.
pub(crate) const MEMORY: u64 = 600_000;

/// The outcomes of 64 consecutive ids of one life, a bit each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Page {
    committed: u64,
    aborted: u64,
    recalled: u64,
    touched: u64,
}

/// All that is kept for good of one life of a node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Life {
    /// The highest time in an id of its whose outcome has been dropped.
    forgotten: Option<u64>,
    enrolled: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Ledger {
    pub(super) pages: Map<(Member, u64), Page>,
    pub(super) lives: Map<Member, Life>,
    /// Commits that some participant may not know of, each with its coordinator's note.
    pub(crate) unfinished: Map<TransactionId, Bytes>,
}

fn place(id: TransactionId) -> ((Member, u64), u64) {
    ((id.origin, id.time / 64), 1 << (id.time % 64))
}

impl Ledger {
    /// How a transaction ended, or `None` if it is sure not to have.
    pub(crate) fn verdict(&self, id: TransactionId) -> Option<Verdict> {
        let (key, bit) = place(id);
        let page = self.pages.get(&key).copied().unwrap_or_default();
        if page.committed & bit != 0 || self.unfinished.contains_key(&id) {
            Some(Verdict::Done)
        } else if page.aborted & bit != 0 {
            Some(Verdict::Aborted(None))
        } else if page.recalled & bit != 0 {
            Some(Verdict::Recalled)
        } else {
            self.life(id.origin).forgotten.filter(|time| *time >= id.time).map(Verdict::Forgotten)
        }
    }

    pub(super) fn record(&mut self, id: TransactionId, verdict: Verdict, now: u64) -> Verdict {
        let (key, bit) = place(id);
        let mut page = Page { touched: now, ..self.pages.get(&key).copied().unwrap_or_default() };
        match verdict {
            Verdict::Done => page.committed |= bit,
            Verdict::Aborted(_) => page.aborted |= bit,
            _ => page.recalled |= bit,
        }
        self.pages.insert_mut(key, page);
        verdict
    }

    fn life(&self, life: Member) -> Life {
        self.lives.get(&life).copied().unwrap_or_default()
    }

    pub(crate) fn is_enrolled(&self, life: Member) -> bool {
        self.life(life).enrolled
    }

    pub(super) fn enrol(&mut self, life: Member) {
        self.lives.insert_mut(life, Life { enrolled: true, ..self.life(life) });
    }

    /// Drops each life's pages, from its first up to one that is recent.
    pub(super) fn sweep(&mut self, now: u64) {
        let mut next = self.pages.first().map(|(key, _)| *key);
        while let Some(from) = next {
            let Some((&(life, number), &page)) = self.pages.range(from..).next() else { return };
            if now - page.touched.min(now) < MEMORY {
                next = Some((life, u64::MAX)).filter(|after| *after > (life, number));
                continue;
            }
            let last = (page.committed | page.aborted | page.recalled).checked_ilog2().unwrap_or(0);
            let last = number.saturating_mul(64) | u64::from(last);
            let was = self.life(life);
            self.lives.insert_mut(life, Life { forgotten: was.forgotten.max(Some(last)), ..was });
            self.pages.remove_mut(&(life, number));
        }
    }
}
