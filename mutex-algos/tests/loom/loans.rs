//! Callers that take a lent lock, while others recall it and go through the lock table.

use std::sync::Arc;

use entente_core::internal::sync::Mutex;
use entente_core::{Context, Effect, FencingToken, Incarnation, Member, NodeId, Protocol, Time, View};
use entente_mutex_algos::algorithms::Lamport;
use entente_mutex_algos::internal::{Lender, Loans};
use entente_mutex_algos::locks::{Acquire, Config, Event, Request, Ticket};
use entente_mutex_algos::{Locks, Name};

use crate::{Counter, model, spawn};

const ME: Member = Member { id: NodeId(1), incarnation: Incarnation(0) };

/// A cluster of one node, with one name.
struct Node {
    name: Name,
    table: Mutex<(Locks<Lamport>, Lender<()>)>,
    loans: Arc<Loans<()>>,
    /// What the lock guards.
    entries: Counter,
    /// The token of each entry. It is hidden from loom, so that it orders nothing.
    tokens: std::sync::Mutex<Vec<FencingToken>>,
}

impl Node {
    /// The name is lent and free.
    fn new() -> Arc<Self> {
        let locks = Locks::bare(Lamport::new(), Config::default(), View::new(1, ME.id, [ME]));
        let (name, lender, (entries, tokens)) =
            (Name::new("x").unwrap(), Lender::default(), Default::default());
        let node = Self { name, loans: lender.loans(), table: Mutex::new((locks, lender)), entries, tokens };
        node.step(|locks, _, cx| locks.start(cx));
        assert!(node.enter_by_table(Ticket(1)));
        Arc::new(node)
    }

    /// Runs a step of the table, and gives the token of its grant.
    fn step(
        &self,
        work: impl FnOnce(&mut Locks<Lamport>, &mut Lender<()>, &mut Context<'_, Locks<Lamport>>),
    ) -> Option<FencingToken> {
        let ((locks, lender), mut granted) = (&mut *self.table.lock(), None);
        let mut sink = |effect| {
            if let Effect::Emit(Event::Granted(_, token)) = effect {
                granted = Some(token);
            }
        };
        let cx = &mut Context::new(ME, Time::ZERO, &mut sink);
        lender.recall(lender.slots_for(Some(&self.name)), locks, cx);
        work(locks, lender, cx);
        granted
    }

    fn enter_and_leave(&self, ticket: Ticket, token: FencingToken) {
        self.entries.bump();
        self.tokens.lock().unwrap().push(token);
        if !self.loans.put_back(&self.name, ticket) {
            self.step(|locks, lender, cx| lender.lend((self.name.clone(), ticket), (), locks, cx));
        }
    }

    fn enter_by_loan(&self) -> bool {
        let taken = self.loans.take(&self.name, |()| Some(Time::ZERO));
        taken.map(|(ticket, token, ())| self.enter_and_leave(ticket, token)).is_some()
    }

    fn enter_by_table(&self, ticket: Ticket) -> bool {
        let mut acquire = Acquire::new(self.name.clone(), ticket);
        acquire.unless_busy = true;
        let granted = self.step(|locks, _, cx| locks.on_request(Request::Acquire(acquire), cx));
        granted.map(|token| self.enter_and_leave(ticket, token)).is_some()
    }

    /// The lock must be free and lent again, and each entry must have had a higher token than the last.
    fn check(&self, entries: &[bool]) {
        assert!(entries.contains(&true) && self.enter_by_loan() && self.enter_by_table(Ticket(9)));
        let tokens = self.tokens.lock().unwrap();
        assert_eq!(tokens.len(), 3 + entries.iter().filter(|has_entered| **has_entered).count());
        assert!(tokens.is_sorted_by(|earlier, later| earlier < later), "{tokens:?}");
    }
}

#[test]
fn a_loan_has_one_holder_at_a_time() {
    model(|| {
        let node = Node::new();
        let other = spawn(&node, Node::enter_by_loan);
        node.check(&[node.enter_by_loan(), node.enter_by_loan(), other.join().unwrap()]);
    });
}

#[test]
fn a_recall_at_any_moment_keeps_holders_apart_and_leaves_the_lock_free() {
    model(|| {
        let node = Node::new();
        let others = [spawn(&node, Node::enter_by_loan), spawn(&node, |node| node.enter_by_table(Ticket(2)))];
        let own = [node.enter_by_loan(), node.enter_by_loan()];
        node.check(&[own, others.map(|other| other.join().unwrap())].concat());
    });
}
