//! Avoidance: Dijkstra's banker's algorithm, as an allocator.
//!
//! Each client declares its *claim*, the most that it will hold at once. A state is *safe* if the clients
//! could finish one after another, even if each asked for all of its claim. The banker lends only when the
//! state stays safe, so nobody deadlocks and nobody is aborted. Pick it when the claims are known and
//! work can't be undone. A request costs next to nothing while the client's whole claim is available,
//! and otherwise up to (clients that hold something)² × kinds.
//!
//! Serving strictly in order would deadlock, as the first request in the queue may be unsafe until a later
//! client has finished. So a client that holds something overtakes the queue whenever that is safe. One that
//! holds nothing does not overtake a waiter whose claim shares a kind of resource with its own. The first in
//! the queue therefore waits only for clients that already hold something. It never starves, provided that
//! each client sooner or later gives back all that it has.
//!
//! ```
//! use entente_deadlock::Error;
//! use entente_deadlock::banker::Banker;
//!
//! let bank = Banker::new([("connections", 3)]);
//! let (import, export) = (bank.client([("connections", 3)])?, bank.client([("connections", 3)])?);
//! let first = import.request([("connections", 1)]).wait()?;
//! // Two are free, but with one lent to each, neither client could be sure of finishing.
//! assert_eq!(export.request([("connections", 1)]).try_now().err(), Some(Error::Busy));
//! drop(first);
//! let _loan = export.request([("connections", 1)]).wait()?;
//! # Ok::<(), Error>(())
//! ```

mod allocation;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use entente_core::internal::sync::Mutex;
use entente_core::wait::{After, Answer, Reply, oneshot};

use self::allocation::{Allocation, Amounts};
use crate::acquire::Acquisition;
use crate::{Acquire, Error};

/// Lends units of several kinds of resource, and only when no deadlock can follow. A clone is the same
/// banker.
#[derive(Clone, Debug)]
pub struct Banker<R> {
    /// Each kind, in order, with how many units of it there are.
    stock: Arc<[(R, u64)]>,
    bank: Arc<Bank>,
}

impl<R: Clone + Ord + Display> Banker<R> {
    /// A banker with the given number of units of each kind. Here and in claims and requests, the counts
    /// of a kind that is named twice are added.
    pub fn new(stock: impl IntoIterator<Item = (R, u64)>) -> Self {
        let stock: Arc<[(R, u64)]> = tally(stock).into_iter().collect();
        let allocation = Allocation::new(stock.iter().map(|(_, units)| *units).collect());
        let state =
            BankState { allocation, claim_left: BTreeMap::new(), queue: BTreeMap::new(), last_number: 0 };
        Self { stock, bank: Arc::new(Bank(Mutex::new(state))) }
    }

    /// A client that will never hold more than `claim` at once. A claim beyond the stock could never be
    /// met, and is refused with [`Error::TooMany`].
    pub fn client(&self, claim: impl IntoIterator<Item = (R, u64)>) -> Result<Client<R>, Error> {
        let claim = self.amounts(claim)?;
        let mut state = self.bank.0.lock();
        let id = state.number();
        state.claim_left.insert(id, claim.clone());
        Ok(Client { banker: self.clone(), id, claim: Arc::new(claim) })
    }

    /// Turns names into the last_number of their kinds, and checks each count against the stock.
    fn amounts(&self, named: impl IntoIterator<Item = (R, u64)>) -> Result<Amounts, Error> {
        let number = |(resource, asked): (R, u64)| {
            let kind = self.stock.binary_search_by(|(kind, _)| kind.cmp(&resource)).ok();
            let limit = kind.map_or(0, |kind| self.stock[kind].1);
            let too_many = || Error::TooMany { resource: resource.to_string(), asked, limit };
            Ok((kind.filter(|_| asked <= limit).ok_or_else(too_many)?, asked))
        };
        tally(named).into_iter().filter(|(_, units)| *units > 0).map(number).collect()
    }
}

fn tally<R: Ord>(named: impl IntoIterator<Item = (R, u64)>) -> BTreeMap<R, u64> {
    let mut sums = BTreeMap::<R, u64>::new();
    for (resource, units) in named {
        let sum = sums.entry(resource).or_default();
        *sum = sum.saturating_add(units);
    }
    sums
}

/// One job that borrows from a [`Banker`], within the claim that it declared.
#[derive(Debug)]
pub struct Client<R> {
    banker: Banker<R>,
    id: u64,
    claim: Arc<Amounts>,
}

impl<R: Clone + Ord + Display + Send + Sync> Client<R> {
    /// Asks for all of `amounts` at once. If that, with what the client holds and has asked for, would
    /// exceed its claim, it is refused with [`Error::TooMany`].
    pub fn request(&self, amounts: impl IntoIterator<Item = (R, u64)>) -> Acquire<'_, Loan> {
        Acquire::new(LoanRequest { client: self, amounts: Some(self.banker.amounts(amounts)), queued: None })
    }
}

impl<R> Drop for Client<R> {
    fn drop(&mut self) {
        self.banker.bank.change(|state, _| {
            state.claim_left.remove(&self.id);
            state.allocation.retire(self.id);
        });
    }
}

/// Units that a [`Banker`] has lent. They go back when this is dropped.
#[derive(Debug)]
#[must_use = "the units go back when this is dropped"]
pub struct Loan {
    bank: Arc<Bank>,
    client: u64,
    amounts: Amounts,
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.bank.change(|state, _| {
            state.allocation.repay(self.client, &self.amounts);
            state.restore_claim(self.client, &self.amounts);
        });
    }
}

struct Bank(Mutex<BankState>);

struct BankState {
    allocation: Allocation,
    /// For each client, the part of its claim that it neither holds nor has asked for.
    claim_left: BTreeMap<u64, Amounts>,
    queue: BTreeMap<u64, QueuedRequest>,
    /// The last number that was given to a client or to a place in the queue.
    last_number: u64,
}

struct QueuedRequest {
    client: u64,
    claim: Arc<Amounts>,
    amounts: Amounts,
    reply: Reply<Loan>,
}

impl Bank {
    /// Changes the state, then grants every queued request that can be granted.
    fn change(self: &Arc<Self>, change: impl FnOnce(&mut BankState, &mut After)) {
        let mut after = After::new();
        let mut state = self.0.lock();
        change(&mut state, &mut after);
        self.serve(&mut state, &mut after);
    }

    fn serve(self: &Arc<Self>, BankState { allocation, queue, .. }: &mut BankState, after: &mut After) {
        let mut again = !queue.is_empty();
        while std::mem::take(&mut again) {
            // The kinds in the claims of the waiters so far. A client that holds nothing may not take these.
            let mut reserved = BTreeSet::new();
            let served = queue.extract_if(.., |_, QueuedRequest { client, claim, amounts, .. }| {
                let is_holder = allocation.holds_anything(*client);
                let in_turn = is_holder || !claim.keys().any(|kind| reserved.contains(kind));
                let lent = in_turn && allocation.lend(*client, claim, amounts);
                if !lent {
                    reserved.extend(claim.keys().copied());
                }
                lent
            });
            for (_, QueuedRequest { client, amounts, reply, .. }) in served {
                // This client now holds something, so an earlier request of its own may now overtake.
                again = true;
                if let Err(unwanted) = reply.send(Loan { bank: self.clone(), client, amounts }, after) {
                    after.discard(unwanted);
                }
            }
        }
    }
}

impl fmt::Debug for Bank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bank").finish_non_exhaustive()
    }
}

impl BankState {
    fn number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    /// Counts `amounts` against the client's claim. The error is a kind of which too little is left, and how
    /// much that is.
    fn use_claim(&mut self, client: u64, amounts: &Amounts) -> Result<(), (usize, u64)> {
        let claim_left = self.claim_left.entry(client).or_default();
        let left = |kind| claim_left.get(kind).copied().unwrap_or(0);
        if let Some((kind, _)) = amounts.iter().find(|(kind, units)| **units > left(*kind)) {
            return Err((*kind, left(kind)));
        }
        for (&kind, units) in amounts {
            claim_left.entry(kind).and_modify(|left| *left -= units);
        }
        Ok(())
    }

    fn restore_claim(&mut self, client: u64, amounts: &Amounts) {
        let Some(claim_left) = self.claim_left.get_mut(&client) else { return };
        for (&kind, units) in amounts {
            *claim_left.entry(kind).or_default() += units;
        }
    }

    /// Removes a request from the queue. Returns false if it has already been granted.
    fn leave(&mut self, place: u64, after: &mut After) -> bool {
        let Some(waiter) = self.queue.remove(&place) else { return false };
        self.restore_claim(waiter.client, &waiter.amounts);
        after.discard(waiter.reply);
        true
    }
}

/// One call of [`Client::request`], until it has its loan or its error.
struct LoanRequest<'a, R> {
    client: &'a Client<R>,
    amounts: Option<Result<Amounts, Error>>,
    queued: Option<(u64, Answer<Loan>)>,
}

impl<R: Display> Acquisition for LoanRequest<'_, R> {
    type Guard = Loan;

    fn poll(&mut self, cx: &mut Context<'_>, may_wait: bool) -> Poll<Result<Loan, Error>> {
        let &Client { banker: Banker { ref stock, ref bank }, id: client, ref claim } = self.client;
        if let Some(amounts) = self.amounts.take().transpose()? {
            let mut after = After::new();
            let mut state = bank.0.lock();
            if let Err((kind, limit)) = state.use_claim(client, &amounts) {
                drop(state);
                let resource = stock[kind].0.to_string();
                return Poll::Ready(Err(Error::TooMany { resource, asked: amounts[&kind], limit }));
            }
            if amounts.is_empty()
                || (state.queue.is_empty() && state.allocation.lend(client, claim, &amounts))
            {
                return Poll::Ready(Ok(Loan { bank: bank.clone(), client, amounts }));
            }
            let (place, (reply, answer)) = (state.number(), oneshot());
            state.queue.insert(place, QueuedRequest { client, claim: claim.clone(), amounts, reply });
            self.queued = Some((place, answer));
            bank.serve(&mut state, &mut after);
            if !may_wait && state.leave(place, &mut after) {
                return Poll::Ready(Err(Error::Busy));
            }
        }
        let (_, answer) = self.queued.as_mut().expect("a request finishes once");
        let loan = ready!(Pin::new(answer).poll(cx)).expect("a queued request is answered");
        self.queued = None;
        Poll::Ready(Ok(loan))
    }
}

impl<R> Drop for LoanRequest<'_, R> {
    fn drop(&mut self) {
        if let Some((place, _)) = self.queued {
            self.client.banker.bank.change(|state, after| _ = state.leave(place, after));
        }
    }
}
