//! One node's whole part in two-phase commit as a single [`Protocol`], for `fuzz/targets/commit.rs`.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use entente_core::{Context, Never, NodeId, PeerEvent, Protocol, Storage};
use parking_lot::Mutex;

use super::Nesting;
use super::agent::{Agent, Input};
use super::deadlocks::{Message, Timer, Transactions};
use super::message::Step;
use super::protocol::{Config, Event, Record, Request, Share};
use crate::key::Key;
use crate::{Attempt, Concurrency, Store, TransactionId};

struct Site {
    protocol: Transactions,
    store: Store,
    agent: Agent,
    inputs: Arc<Mutex<VecDeque<Input>>>,
    /// Each with the nodes that it has used, and whether it wrote there.
    open: Vec<(TransactionId, BTreeMap<NodeId, bool>)>,
}

/// A node among 1, 2 and 3, with no thread. A request's bytes choose what a user does, in which
/// transaction, at which node and to which key.
pub fn site(id: NodeId, concurrency: Concurrency, storage: impl Storage) -> impl Protocol<Request = [u8; 4]> {
    let store = Store::builder().concurrency(concurrency).pump_by_hand().open(storage);
    let store = store.expect("a node can read what it wrote");
    let (patience, retention) = (Duration::from_secs(1), Duration::from_secs(10));
    let config = Config {
        concurrency,
        patience,
        retention,
        shared: false,
        diskless: false,
        peers: Vec::new(),
        outside: BTreeMap::new(),
        #[cfg(test)]
        flaw: None,
    };
    let inputs = Arc::<Mutex<VecDeque<Input>>>::default();
    let bell = inputs.clone();
    let agent = Agent::new(store.clone(), id, Arc::new(move |input| bell.lock().push_back(input)));
    Site { protocol: Transactions::new(config, store.clone()), store, agent, inputs, open: Vec::new() }
}

impl Site {
    fn step(
        &mut self,
        cx: &mut Context<'_, Self>,
        step: impl FnOnce(&mut Transactions, &mut Context<'_, Transactions>),
    ) {
        let to_store = |event| {
            if let Event::Store(job) = event {
                self.inputs.lock().push_back(Input::Job(job));
            }
            None
        };
        cx.nest(|effect| effect.lift(|it| it, to_store, |it| it, |it| it), |cx| step(&mut self.protocol, cx));
    }

    /// Takes a step, and then has the store do all that it can.
    fn run(
        &mut self,
        cx: &mut Context<'_, Self>,
        step: impl FnOnce(&mut Transactions, &mut Context<'_, Transactions>),
    ) {
        self.step(cx, step);
        loop {
            let (input, mut reports) = (self.inputs.lock().pop_front(), Vec::new());
            match input {
                Some(input) => self.agent.handle(input, &mut reports),
                None if self.store.needs_pump() => self.store.pump().expect("memory doesn't fail"),
                None => return,
            }
            for report in reports {
                self.step(cx, |it, cx| it.on_request(Request::Store(report), cx));
            }
        }
    }

    fn choose(&mut self, [action, which, node, key]: [u8; 4], cx: &Context<'_, Self>) -> Option<Request> {
        let (at, node) = (usize::from(which) % 3, NodeId(1 + u64::from(node) % 3));
        let Some((id, used)) = self.open.get_mut(at) else {
            let id = TransactionId { origin: cx.me(), ..self.store.attempt(None).id };
            self.open.push((id, BTreeMap::new()));
            return Some(Request::Begin(Attempt::new(id)));
        };
        let (id, timeout, key) = (*id, Some(Duration::from_secs(5)), Key::new("t", &[key % 2]).ok()?);
        let step = match action % 11 {
            0..=2 => Step::Write(key, Some(b"value"[..].into())),
            3 => Step::Get { key, claim: action > 127 },
            4 => Step::Scan("t".into(), Box::default()),
            5 => Step::Nest([Nesting::Begin, Nesting::Commit, Nesting::Abort][usize::from(action) % 3]),
            6 | 7 => {
                let share =
                    |(node, writes): (NodeId, _)| Share { site: node.into(), writes, steps: Vec::new() };
                let shares = self.open.remove(at).1.into_iter().map(share).collect();
                return Some(Request::Commit { id, shares, timeout });
            }
            8 => return Some(Request::Abort(self.open.remove(at).0)),
            9 => {
                return Some(Request::Ask(TransactionId {
                    time: id.time.saturating_sub(which.into()),
                    ..id
                }));
            }
            _ => {
                let doubt = self.protocol.two_phase.in_doubt(cx.id()).next()?;
                return Some(Request::Force(doubt.id, action > 127));
            }
        };
        *used.entry(node).or_default() |= matches!(step, Step::Write(..));
        Some(Request::Call { id, node, steps: vec![step], timeout })
    }
}

impl Protocol for Site {
    type Message = Message;
    type Request = [u8; 4];
    type Event = Never;
    type Record = Record;
    type Timer = Timer;

    fn recover(&mut self, record: Record) {
        self.protocol.recover(record);
    }

    fn start(&mut self, cx: &mut Context<'_, Self>) {
        self.store.observe(self.protocol.two_phase.time());
        self.run(cx, Protocol::start);
    }

    fn on_request(&mut self, choice: [u8; 4], cx: &mut Context<'_, Self>) {
        if let Some(request) = self.choose(choice, cx) {
            self.run(cx, |it, cx| it.on_request(request, cx));
        }
    }

    fn on_message(&mut self, from: NodeId, message: Message, cx: &mut Context<'_, Self>) {
        self.run(cx, |it, cx| it.on_message(from, message, cx));
    }

    fn on_timer(&mut self, timer: Timer, cx: &mut Context<'_, Self>) {
        self.run(cx, |it, cx| it.on_timer(timer, cx));
    }

    fn on_peer(&mut self, peer: NodeId, event: PeerEvent, cx: &mut Context<'_, Self>) {
        self.run(cx, |it, cx| it.on_peer(peer, event, cx));
    }
}
