//! A simulated cluster with a judge, and the words that the stories are told in.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};
use std::rc::Rc;
use std::time::Duration;

use entente_core::{FencingToken, NodeId, View};
use entente_election::AnyElection;
use entente_election::views::{self, Config, Message, Views};
use entente_mutex_algos::algorithms::RicartAgrawala;
use entente_mutex_algos::locks::{self, Acquire, Request, Ticket};
use entente_mutex_algos::{AnyAlgorithm, Locks, Name};
use entente_sim::locks::{Checker, Event, Stack};
use entente_sim::{Happening, Sim, Weather};

pub(super) type Protocol = Stack<AnyElection, AnyAlgorithm>;

pub(super) fn leases(count: f64) -> Duration {
    Config::DEFAULT_LEASE.mul_f64(count)
}

/// The settings of a cluster whose voters are 1 to `count`.
pub(super) fn voters(count: u64) -> Config {
    Config::new((1..=count).map(NodeId))
}

pub(super) fn stack(config: Config, locks: locks::Config) -> Protocol {
    Views::new(config, AnyElection::default(), Locks::new(AnyAlgorithm::default(), locks))
}

/// Like [`stack`], with an algorithm that needs every member's answer, and so stops between views.
pub(super) fn among_peers(config: Config, locks: locks::Config) -> Protocol {
    Views::new(config, AnyElection::default(), Locks::new(RicartAgrawala::new().into(), locks))
}

/// One request for a lock, and the guard that may come of it.
#[derive(Clone, Debug)]
pub(super) struct Claim(NodeId, Ticket, Name);

/// A [`Sim`] whose packets and writes each take a thousandth of a lease, and whose clocks are true.
pub(super) struct Scene {
    sim: Sim<Protocol>,
    checker: Checker,
    tickets: u64,
    events: Vec<(NodeId, Event)>,
    /// Sender, receiver and text of each message but heartbeats, pings and pongs.
    sent: Rc<RefCell<Vec<(u64, u64, String)>>>,
}

impl Scene {
    /// Machines 1 to `nodes`, none of them running.
    pub(super) fn of(nodes: u64, mut spawn: impl FnMut(u64) -> Protocol + 'static) -> Self {
        let spawn = move |id: NodeId| match id.is_client() {
            true => stack(Config::joining([NodeId(1)]), locks::Config::default()),
            false => spawn(id.0),
        };
        let (mut sim, sent) = (Sim::new(0, 1..=nodes, spawn), Rc::new(RefCell::new(vec![])));
        sim.set_weather(Weather::steady(leases(0.001)));
        sim.set_disk_delay(leases(0.001)..=leases(0.001));
        (1..=nodes).for_each(|id| sim.set_drift(id, 0));
        let log = sent.clone();
        sim.tap(move |it| {
            if !it.arrived
                && !matches!(it.message, Message::Heartbeat(_) | Message::Ping(_) | Message::Pong(_))
            {
                log.borrow_mut().push((it.from.0, it.to.0, brief(it.message)));
            }
        });
        Self { sim, checker: Checker::default(), tickets: 0, events: Vec::new(), sent }
    }

    /// Like [`of`](Self::of), with one configuration for all and the default locks.
    pub(super) fn new(nodes: u64, config: Config) -> Self {
        Self::of(nodes, move |_| stack(config.clone(), locks::Config::default()))
    }

    /// `nodes` voters that have been in one view for a while, led by the highest.
    pub(super) fn running(nodes: u64) -> Self {
        Self::new(nodes, voters(nodes)).started()
    }

    /// Starts every machine, and waits until they have been in one view for a while.
    pub(super) fn started(mut self) -> Self {
        self.start_all();
        let everyone: Vec<u64> = self.ids().iter().map(|id| id.0).collect();
        self.await_view(&everyone);
        self.wait(1.05);
        self
    }

    /// Starts a client that knows only of node 1, waits until it has met the voters, and gives its id.
    pub(super) fn client(&mut self) -> u64 {
        self.client_with_drift(0)
    }

    pub(super) fn client_with_drift(&mut self, ppm: i32) -> u64 {
        let id = NodeId::client(self.ids().len() as u64);
        self.add(id);
        self.set_drift(id, ppm);
        self.start(id);
        self.wait(0.03);
        id.0
    }

    /// How many sessions a voter backs.
    pub(super) fn sessions_at(&self, voter: u64) -> usize {
        self.protocol(voter).unwrap().status(NodeId(voter)).sessions
    }

    fn judge(&mut self) {
        while let Some((node, happening)) = self.sim.next_happening() {
            self.sim.trace(format_args!("{node}: {happening:?}"));
            let true_time = |time| self.sim.true_time(node, time);
            self.checker.observe(self.sim.now(), node, &happening, true_time).unwrap();
            if let Happening::Event(event) = happening {
                self.events.push((node, event));
            }
        }
    }

    /// Runs until `done`, and says whether that came within `span` leases.
    pub(super) fn within(&mut self, span: f64, done: impl Fn(&Self) -> bool) -> bool {
        let limit = self.now() + leases(span);
        loop {
            self.judge();
            if done(self) {
                return true;
            }
            if !self.sim.step(limit) {
                return done(self);
            }
        }
    }

    pub(super) fn wait(&mut self, span: f64) {
        self.within(span, |_| false);
    }

    /// Waits until all of `members` run in the view of just them.
    #[track_caller]
    pub(super) fn await_view(&mut self, members: &[u64]) -> View {
        let is_it = |view: &View| view.ids().map(|id| id.0).eq(members.iter().copied());
        let formed = self.within(5.0, |scene| {
            let first = scene.view(members[0]).filter(|view| is_it(view));
            first.is_some() && members.iter().all(|id| scene.view(*id) == first)
        });
        assert!(formed, "no view of {members:?}");
        self.view(members[0]).unwrap().clone()
    }

    /// Waits for the moment at which `from` next sends `to` a message with `word` in it.
    #[track_caller]
    pub(super) fn await_message(&mut self, from: u64, to: u64, word: &str) {
        self.forget();
        assert!(self.within(5.0, |scene| scene.has_sent(from, to, word)), "{from} sent {to} no {word}");
    }

    /// Forgets the messages and events so far.
    pub(super) fn forget(&mut self) {
        self.judge();
        self.events.clear();
        self.sent.borrow_mut().clear();
    }

    /// Like [`forget`](Self::forget), and judges what follows as a new cluster, whose tokens start again.
    pub(super) fn forget_tokens(&mut self) {
        self.forget();
        self.checker = Checker::default();
    }

    pub(super) fn has_sent(&self, from: u64, to: u64, word: &str) -> bool {
        self.sent.borrow().iter().any(|sent| (sent.0, sent.1) == (from, to) && sent.2.contains(word))
    }

    pub(super) fn has_told(&self, node: u64, test: impl Fn(&Event) -> bool) -> bool {
        self.events.iter().any(|(at, event)| at.0 == node && test(event))
    }

    pub(super) fn was_leased(&self, node: u64) -> bool {
        self.has_told(node, |event| matches!(event, Event::Leased(_)))
    }

    pub(super) fn view(&self, node: u64) -> Option<&View> {
        self.protocol(node)?.view()
    }

    /// The node whose leader's guard is valid.
    pub(super) fn leader(&self) -> Option<u64> {
        self.checker.leader(self.now()).map(|(id, _)| id.0)
    }

    /// Cuts the link between two nodes in both directions.
    pub(super) fn sever(&mut self, a: u64, b: u64) {
        self.cut(a, b);
        self.cut(b, a);
    }

    fn submit(&mut self, node: NodeId, request: Request) {
        self.judge();
        self.checker.request(node, &request);
        self.sim.request(node, views::Request::Service(request));
        self.judge();
    }

    pub(super) fn ask(&mut self, node: u64, name: &str) -> Claim {
        self.ask_within(node, name, None)
    }

    pub(super) fn ask_within(&mut self, node: u64, name: &str, timeout: Option<f64>) -> Claim {
        self.tickets += 1;
        let claim = Claim(NodeId(node), Ticket(self.tickets), Name::new(name).unwrap());
        let mut acquire = Acquire::new(claim.2.clone(), claim.1);
        acquire.timeout = timeout.map(leases);
        self.submit(claim.0, Request::Acquire(acquire));
        claim
    }

    /// Asks, and waits for the guard.
    #[track_caller]
    pub(super) fn lock(&mut self, node: u64, name: &str) -> (Claim, FencingToken) {
        let claim = self.ask(node, name);
        let token = self.await_grant(&claim, 5.0);
        (claim, token)
    }

    #[track_caller]
    pub(super) fn await_grant(&mut self, claim: &Claim, span: f64) -> FencingToken {
        assert!(self.within(span, |scene| scene.holds(claim)), "{claim:?} still waits after {span} leases");
        self.checker.token(claim.0, claim.1, self.now()).unwrap()
    }

    /// Ends a wait or a hold.
    pub(super) fn unlock(&mut self, claim: &Claim) {
        self.submit(claim.0, Request::Release(claim.2.clone(), claim.1));
    }

    /// Whether the claim has a guard that is valid now.
    pub(super) fn holds(&self, claim: &Claim) -> bool {
        self.checker.token(claim.0, claim.1, self.now()).is_some()
    }
}

/// A message as text, unless it is one of the locks' reports, which can be huge.
fn brief(message: &<Protocol as entente_core::Protocol>::Message) -> String {
    match message {
        Message::Service(_, locks::Message::Report(..)) => "Report".into(),
        other => format!("{other:?}"),
    }
}

impl Deref for Scene {
    type Target = Sim<Protocol>;

    fn deref(&self) -> &Self::Target {
        &self.sim
    }
}

impl DerefMut for Scene {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.sim
    }
}
