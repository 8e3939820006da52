//! Two-phase commit together with edge chasing, which breaks the deadlocks that span stores.
//!
//! A transaction's home is its coordinator, which knows where it waits. Most waits are over within one
//! commit, so the store is looked at only when one has lasted a little, and others cost no probe.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::time::Duration;

use entente_core::measure::Share;
use entente_core::{Context, NodeId, PeerEvent, Protocol};
use entente_deadlock::chase::{self, Blocker, EdgeChasing, Probes, Waiter};
use serde::{Deserialize, Serialize};

use super::protocol::{self, Event, Job, Record, Report, Request, TwoPhase};
use super::{Doubt, HeuristicOutcome, message};
use crate::{Attempt, Reason, Store, TransactionId, Victim, Wait};

/// The pause between looks at the store's waits doubles from the one to the other, while nothing new blocks.
const FIRST_LOOK: Duration = Duration::from_millis(1);
const LAST_LOOK: Duration = Duration::from_millis(64);

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Message {
    Commit(message::Message),
    Chase(chase::Message<Attempt, String>),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    Commit(protocol::Timer),
    Chase(chase::Tick),
    Look,
}

/// All that a node runs for transactions.
pub(super) struct Transactions {
    pub(super) two_phase: TwoPhase,
    probes: Probes<Attempt, String>,
    store: Store,
    /// The waits that have been probed, with their blockers at the time.
    probed: BTreeMap<u64, Vec<Attempt>>,
    /// The pause before the next look, if one is due.
    pause: Option<Duration>,
    in_doubt: Share,
    /// The heuristic outcomes that have been traced in this life, and their gauge.
    heuristics: (Vec<HeuristicOutcome>, Share),
}

/// What edge chasing sees during one step.
struct Sight<'a> {
    two_phase: &'a TwoPhase,
    store: &'a Store,
    waits: OnceCell<BTreeMap<Attempt, Wait>>,
}

impl Sight<'_> {
    fn all(&self) -> &BTreeMap<Attempt, Wait> {
        self.waits.get_or_init(|| self.store.waits().into_iter().map(|wait| (wait.waiter, wait)).collect())
    }
}

impl chase::Host for Sight<'_> {
    type Owner = Attempt;
    type Resource = String;

    fn waits(&self, owner: &Attempt) -> Vec<Waiter<Attempt, String>> {
        let waiter = |wait: &Wait| Waiter::new(wait.number, *owner, wait.resource.clone(), owner.standing());
        self.all().get(owner).map(waiter).into_iter().collect()
    }

    /// A transaction lets go of nothing before it ends, so its name is enough to tell its hold by.
    fn blockers(&self, waiter: &Waiter<Attempt, String>, _: NodeId) -> Vec<Blocker<Attempt>> {
        let wait = self.all().get(&waiter.owner).filter(|wait| wait.number == waiter.id);
        wait.into_iter().flat_map(|wait| &wait.blockers).map(|owner| Blocker::new(*owner, 0)).collect()
    }

    fn home(&self, owner: &Attempt) -> Option<NodeId> {
        Some(owner.id.origin.id)
    }

    fn whereabouts(&self, owner: &Attempt) -> Vec<NodeId> {
        self.two_phase.whereabouts(owner.id)
    }
}

type Chase<'a> = EdgeChasing<&'a Sight<'a>, &'a mut Probes<Attempt, String>>;

impl Transactions {
    pub(super) fn new(
        config: protocol::Config,
        prepared: Vec<(TransactionId, Vec<NodeId>)>,
        store: Store,
    ) -> Self {
        let probes = Probes::new(Victim::default()).period(config.timeout / 4).open();
        let two_phase = TwoPhase::new(config, prepared);
        let in_doubt = Share::of("entente_transactions_in_doubt");
        let heuristics = (Vec::new(), Share::of("entente_heuristic_outcomes"));
        Self { two_phase, probes, store, probed: BTreeMap::new(), pause: None, in_doubt, heuristics }
    }

    fn commit(
        &mut self,
        cx: &mut Context<'_, Self>,
        step: impl FnOnce(&mut TwoPhase, &mut Context<'_, TwoPhase>),
    ) {
        cx.nest(
            |effect| effect.lift(Message::Commit, Some, |record| record, Timer::Commit),
            |cx| {
                step(&mut self.two_phase, cx);
            },
        );
        self.report_heuristics(cx.id());
    }

    fn chase(
        &mut self,
        cx: &mut Context<'_, Self>,
        step: impl for<'a> FnOnce(&mut Chase<'a>, &Sight<'_>, &mut Context<'_, Chase<'a>>),
    ) {
        let sight = Sight { two_phase: &self.two_phase, store: &self.store, waits: OnceCell::new() };
        let condemn = |verdict: chase::Verdict<Attempt, String>| {
            let cycle = verdict.deadlock.map(|owner| owner.to_string(), |resource| resource);
            Some(Event::Store(Job::Victim(verdict.wait, Reason::Deadlock(cycle))))
        };
        cx.nest(
            |effect| effect.lift(Message::Chase, condemn, |never| match never {}, Timer::Chase),
            |cx| {
                step(&mut EdgeChasing::new(&mut self.probes, &sight), &sight, cx);
            },
        );
    }

    fn look(&mut self, cx: &mut Context<'_, Self>) {
        let (before, mut probed) = (std::mem::take(&mut self.probed), BTreeMap::new());
        self.chase(cx, |chase, sight, cx| {
            for wait in sight.all().values() {
                let known = before.get(&wait.number);
                if known.is_none_or(|known| wait.blockers.iter().any(|blocker| !known.contains(blocker))) {
                    chase.on_request(chase::Request::Blocked(wait.waiter), cx);
                }
                probed.insert(wait.number, wait.blockers.clone());
            }
        });
        self.pause = self.pause.filter(|_| !probed.is_empty()).map(|pause| LAST_LOOK.min(2 * pause));
        self.probed = probed;
        if let Some(pause) = self.pause {
            cx.set_timer(Timer::Look, pause);
        }
    }

    /// Tells the operator of each heuristic outcome when it is found, and again at every start.
    fn report_heuristics(&mut self, node: NodeId) {
        let (all, (traced, gauge)) = (self.two_phase.heuristic_outcomes(), &mut self.heuristics);
        if all.len() != traced.len() {
            for HeuristicOutcome { id, decision, site, found } in all.iter().filter(|it| !traced.contains(it))
            {
                tracing::error!(%node, %id, ?decision, ?site, ?found, "a transaction is half done, and needs repair");
            }
            gauge.set(all.len() as i32);
            *traced = all.to_vec();
        }
    }

    /// Tells the operator of what is in doubt, but for what a running coordinator will decide.
    fn report_doubts(&mut self, node: NodeId) {
        let stuck = || self.two_phase.in_doubt(node).filter(|it| it.why != Doubt::Undecided);
        let count = stuck().count() as i32;
        match (self.in_doubt.set(count), stuck().last()) {
            (before, Some(it)) if before < count => {
                tracing::warn!(%node, count, id = %it.id, site = ?it.site, why = ?it.why, "transactions are in doubt");
            }
            (1.., None) => tracing::info!(%node, "no transaction is in doubt any more"),
            _ => {}
        }
    }
}

impl Protocol for Transactions {
    type Message = Message;
    type Request = Request;
    type Event = Event;
    type Record = Record;
    type Timer = Timer;

    fn recover(&mut self, record: Record) {
        self.two_phase.recover(record);
    }

    fn start(&mut self, cx: &mut Context<'_, Self>) {
        self.commit(cx, Protocol::start);
    }

    fn on_request(&mut self, request: Request, cx: &mut Context<'_, Self>) {
        if !matches!(request, Request::Store(Report::Blocked)) {
            self.commit(cx, |commit, cx| commit.on_request(request, cx));
        } else if self.pause.replace(FIRST_LOOK) != Some(FIRST_LOOK) {
            cx.set_timer(Timer::Look, FIRST_LOOK);
        }
    }

    fn on_message(&mut self, from: NodeId, message: Message, cx: &mut Context<'_, Self>) {
        match message {
            Message::Commit(message) => self.commit(cx, |commit, cx| commit.on_message(from, message, cx)),
            Message::Chase(message) => self.chase(cx, |chase, _, cx| chase.on_message(from, message, cx)),
        }
    }

    fn on_timer(&mut self, timer: Timer, cx: &mut Context<'_, Self>) {
        match timer {
            Timer::Commit(timer) => {
                let periodic = matches!(timer, protocol::Timer::Tick | protocol::Timer::RecoveryScan);
                self.commit(cx, |commit, cx| commit.on_timer(timer, cx));
                if periodic {
                    self.report_doubts(cx.id());
                }
            }
            Timer::Chase(tick) => self.chase(cx, |chase, _, cx| chase.on_timer(tick, cx)),
            Timer::Look => self.look(cx),
        }
    }

    fn on_peer(&mut self, peer: NodeId, event: PeerEvent, cx: &mut Context<'_, Self>) {
        self.commit(cx, |commit, cx| commit.on_peer(peer, event, cx));
    }
}
