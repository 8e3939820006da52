//! One random transaction, which coordinates its own commit.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use entente_sim::history::Record;
use entente_txn::internal::{Branch, Durable, PollOperations, StoreSteps};
use entente_txn::{Attempt, Error, KeyRange, Vote};

use super::{Place, Weakness, World, number};
use crate::support::{Flag, once};

#[derive(Clone, Copy)]
enum Op {
    Get(Place),
    Scan(Place),
    /// It follows a `Get`, and counts one up from what that saw.
    Put(Place),
}

pub(super) enum Part {
    Open(Box<Branch>),
    Prepared,
    Committing(Durable),
    /// Its commit outlasted a power cut. The coordinator doesn't know that, and will send it again.
    Committed,
}

pub(super) struct Client {
    pub(super) flag: Arc<Flag>,
    pub(super) attempt: Attempt,
    pub(super) record: Record<Place>,
    ops: Vec<Op>,
    last_count: u64,
    pub(super) counted: Vec<Place>,
    pub(super) parts: BTreeMap<usize, Part>,
    /// Once it is committing: whether on one store only.
    pub(super) one_phase: Option<bool>,
}

impl World {
    pub(super) fn client(&mut self, last: Option<Attempt>) -> Client {
        let attempt = self.sites[self.rng.usize(..self.sites.len())].store.attempt(last);
        let mut ops = Vec::new();
        for _ in 0..self.rng.usize(1..=4) {
            // The keys in use move along, so that there are always absent ones to insert.
            let place = (self.rng.usize(..self.sites.len()), (self.commits / 3) as u8 + self.rng.u8(..5));
            match self.rng.u8(..5) {
                0 => ops.push(Op::Scan(place)),
                1 | 2 => ops.push(Op::Get(place)),
                _ => ops.extend([Op::Put(place), Op::Get(place)]),
            }
        }
        let (record, counted, parts) = (Record::new(attempt.id), Vec::new(), BTreeMap::new());
        Client { flag: Flag::new(), attempt, record, ops, last_count: 0, counted, parts, one_phase: None }
    }

    fn operate(&mut self, cx: &mut Context<'_>, client: &mut Client, op: Op) -> Poll<Result<(), Error>> {
        let (Op::Get(place) | Op::Scan(place) | Op::Put(place)) = op;
        let (site, key) = place;
        let store = &self.sites[site].store;
        let part =
            client.parts.entry(site).or_insert_with(|| Part::Open(store.branch(client.attempt).into()));
        let Part::Open(branch) = part else { unreachable!() };
        let wrote = client.counted.iter().any(|place| place.0 == site);
        match op {
            Op::Get(_) => {
                let aside = (self.weakness == Weakness::UnguardedReads && !wrote)
                    .then(|| once(|cx| store.begin().poll_get(cx, "t", &[key])));
                let value =
                    ready!(aside.filter(Poll::is_ready).unwrap_or_else(|| branch.poll_get(cx, "t", &[key])))?
                        .map(number);
                client.record.read(place, value);
                client.last_count = value.map_or(0, |value| value & 0xFFFF);
            }
            Op::Scan(_) => {
                let range = KeyRange::from([key]..[key + 4]);
                let aside = (self.weakness == Weakness::UnguardedRanges && !wrote)
                    .then(|| once(|cx| store.begin().poll_scan(cx, "t", &range)));
                let mut rows = ready!(
                    aside.filter(Poll::is_ready).unwrap_or_else(|| branch.poll_scan(cx, "t", &range))
                )?;
                for (key, value) in rows.iter_mut().filter(|_| self.weakness == Weakness::UnguardedRanges) {
                    *value = ready!(branch.poll_get(cx, "t", key))?.unwrap_or(value.clone());
                }
                client.record.scan(
                    place..(site, key + 4),
                    rows.into_iter().map(|(key, value)| ((site, key[0]), number(value))),
                );
            }
            Op::Put(_) => {
                self.values += 1;
                let value = self.values << 16 | (client.last_count + 1);
                ready!(branch.poll_write(cx, "t", &[key], Some(&value.to_le_bytes())))?;
                client.record.write(place, Some(value));
                client.counted.push(place);
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Takes one step. Returns whether the transaction has committed.
    pub(super) fn step(&mut self, cx: &mut Context<'_>, client: &mut Client) -> Poll<Result<bool, Error>> {
        if let Some(&op) = client.ops.last() {
            ready!(self.operate(cx, client, op))?;
            client.ops.pop();
            return Poll::Ready(Ok(false));
        }
        let mut open: Vec<usize> =
            client.parts.iter().filter(|part| matches!(part.1, Part::Open(_))).map(|part| *part.0).collect();
        let writes = |site: usize| client.counted.iter().any(|place| place.0 == site);
        let one_phase = *client.one_phase.get_or_insert(open.len() == 1);
        // Half of the coordinators hear the writers first, and then commit the readers as their votes.
        let writers_first =
            client.attempt.id.time.is_multiple_of(2) && self.weakness != Weakness::EarlyReadOnlyVote;
        if writers_first && open.iter().any(|&site| writes(site)) {
            open.retain(|&site| writes(site));
        }
        self.rng.shuffle(&mut open);
        for &site in &open {
            let Some(Part::Open(branch)) = client.parts.get_mut(&site) else { unreachable!() };
            let commits = !writes(site) && (writers_first || self.weakness == Weakness::EarlyReadOnlyVote);
            let vote = match one_phase || commits {
                true => branch.poll_commit(cx).map_ok(|()| Vote::ReadOnly),
                false => branch.poll_prepare(cx, b"note"),
            };
            match vote? {
                Poll::Ready(Vote::Prepared) => client.parts.insert(site, Part::Prepared),
                Poll::Ready(Vote::ReadOnly) => client.parts.remove(&site),
                Poll::Pending => continue,
            };
            return Poll::Ready(Ok(false));
        }
        if !open.is_empty() {
            return Poll::Pending;
        }
        let Some(mut entry) = client.parts.first_entry() else { return Poll::Ready(Ok(true)) };
        match entry.get_mut() {
            Part::Committing(durable) => {
                drop((ready!(std::pin::Pin::new(durable).poll(cx))?, entry.remove()))
            }
            _ => {
                drop(entry.insert(Part::Committing(
                    self.sites[*entry.key()].store.commit_prepared(client.attempt.id),
                )))
            }
        }
        Poll::Ready(Ok(false))
    }
}
