//! What surrounds the protocol in the simulator: a real store and agent on each node, an outside database
//! and a shared log. Each does its chores after a delay that the seed picks.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use entente_core::{Member, NodeId};
use entente_io::MemoryStorage;
use entente_sim::{Happening, Sim, Violation};
use parking_lot::Mutex;

use super::DATABASE;
use super::clients::Client;
use super::judge::Judge;
use crate::commit::agent::{Agent, Input};
use crate::commit::deadlocks::Transactions;
use crate::commit::message::{Failure, Finding};
use crate::commit::protocol::{Call, Config, Event, Job, Proposal, Request, Returned};
use crate::commit::{Heuristic, Outcome, Site};
use crate::{Store, TransactionId};

pub(super) type Cluster = Sim<Transactions>;

#[derive(Default)]
pub(super) struct Machine {
    storage: MemoryStorage,
    process: Option<Process>,
}

struct Process {
    store: Store,
    agent: Agent,
    inputs: Arc<Mutex<VecDeque<Input>>>,
    /// Whether a chore of each kind is on the agenda.
    serving: bool,
    pumping: bool,
}

pub(super) enum Chore {
    Serve,
    Pump,
    /// These two reach the database or the log even if their node has died meanwhile.
    Call(Call),
    Propose(Proposal),
    Request(Request),
    Client(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Row {
    Open,
    Prepared,
    Committed,
}

pub(super) struct World {
    machines: Rc<RefCell<BTreeMap<NodeId, Machine>>>,
    /// Each chore is for the life of its node that had crashed so many times.
    agenda: BTreeMap<(Duration, usize), (NodeId, u32, Chore)>,
    crashes: BTreeMap<NodeId, u32>,
    chores: usize,
    pub(super) config: Config,
    pub(super) clients: Vec<Client>,
    pub(super) judge: Judge,
    pub(super) database: BTreeMap<TransactionId, Row>,
    /// The longest that a call takes to reach the database, and the chance that it or its answer is lost.
    pub(super) database_delay: Duration,
    pub(super) database_loss: f64,
    /// The nodes that can't reach the shared log.
    pub(super) logless: BTreeSet<NodeId>,
    enrolled: BTreeSet<Member>,
    decisions: BTreeMap<TransactionId, bool>,
    /// The syncs of all stores.
    pub(super) pumps: u64,
}

impl World {
    pub(super) fn new(seed: u64, nodes: u64, config: Config) -> (Self, Cluster) {
        let config = Config { peers: (1..=nodes).map(NodeId).collect(), ..config };
        let machines = Rc::<RefCell<BTreeMap<NodeId, Machine>>>::default();
        let (spawned, settings) = (machines.clone(), config.clone());
        let sim = Sim::new(seed, 1..=nodes, move |id| {
            let mut machines = spawned.borrow_mut();
            let machine = machines.entry(id).or_default();
            let builder = Store::builder().concurrency(settings.concurrency).checkpoint_slack(2048);
            let store = builder.pump_by_hand().open(machine.storage.clone()).expect("the store recovers");
            let inputs = Arc::<Mutex<VecDeque<_>>>::default();
            let bell = inputs.clone();
            let agent = Agent::new(store.clone(), id, Arc::new(move |input| bell.lock().push_back(input)));
            machine.process =
                Some(Process { store: store.clone(), agent, inputs, serving: false, pumping: false });
            let peers = settings.peers.iter().copied().filter(|peer| *peer != id).collect();
            Transactions::new(Config { peers, ..settings.clone() }, store)
        });
        let (agenda, crashes, clients, judge, database, enrolled, decisions) = Default::default();
        let (database_delay, database_loss) = (Duration::from_millis(2), 0.0);
        let world = Self {
            machines,
            agenda,
            crashes,
            chores: 0,
            config,
            clients,
            judge,
            database,
            database_delay,
            database_loss,
            logless: BTreeSet::new(),
            enrolled,
            decisions,
            pumps: 0,
        };
        (world, sim)
    }

    /// The store of a node that is up.
    pub(super) fn store(&self, node: impl Into<NodeId>) -> Option<Store> {
        Some(self.machines.borrow().get(&node.into())?.process.as_ref()?.store.clone())
    }

    pub(super) fn later(&mut self, sim: &mut Cluster, longest: Duration, node: NodeId, chore: Chore) {
        self.chores += 1;
        let (at, life) =
            (sim.now() + sim.rng().span(Duration::ZERO..=longest), *self.crashes.entry(node).or_default());
        self.agenda.insert((at, self.chores), (node, life, chore));
    }

    pub(super) fn on(
        &mut self,
        sim: &mut Cluster,
        node: NodeId,
        happening: Happening<Event>,
    ) -> Result<(), Violation> {
        match happening {
            Happening::Started => {
                self.store(node)
                    .zip(sim.protocol(node))
                    .inspect(|(store, it)| store.observe(it.two_phase.time()));
            }
            Happening::Crashed => {
                *self.crashes.entry(node).or_default() += 1;
                self.machines.borrow_mut().entry(node).and_modify(|machine| {
                    machine.storage.power_cut();
                    machine.process = None;
                });
                self.database.retain(|id, row| *row != Row::Open || id.origin.id != node);
                self.clients.iter_mut().filter(|client| client.node == node).for_each(Client::crash);
            }
            Happening::Wiped => {
                self.machines.borrow_mut().remove(&node);
                self.judge.wiped(node);
            }
            Happening::Event(Event::Store(job)) => {
                if let Job::Commit(id, _) = job {
                    self.judge.said(id, Outcome::Committed)?;
                }
                let machines = self.machines.borrow();
                machines[&node]
                    .process
                    .iter()
                    .for_each(|it| it.inputs.lock().push_back(Input::Job(job.clone())));
            }
            Happening::Event(Event::Outside(_, call)) => {
                self.later(sim, self.database_delay, node, Chore::Call(call))
            }
            Happening::Event(Event::Log(proposal)) => {
                self.later(sim, self.database_delay, node, Chore::Propose(proposal))
            }
            Happening::Event(Event::Told(id, reply, time)) => {
                self.store(node).inspect(|store| store.observe(time));
                self.told(sim, id, reply)?;
            }
            Happening::Event(Event::Found(id, Finding::Is(outcome))) => self.judge.said(id, outcome)?,
            Happening::Event(Event::Found(id, Finding::UpToTheLog)) => {
                let outcome =
                    self.enrolled.contains(&id.origin).then(|| *self.decisions.entry(id).or_insert(false));
                self.judge.said(id, outcome.into())?;
            }
            _ => {}
        }
        self.notice(sim, node);
        Ok(())
    }

    /// Puts on the agenda what a node's agent and store are due to do.
    fn notice(&mut self, sim: &mut Cluster, node: NodeId) {
        let machines = self.machines.clone();
        let mut machines = machines.borrow_mut();
        let Some(process) = machines.get_mut(&node).and_then(|machine| machine.process.as_mut()) else {
            return;
        };
        if !process.inputs.lock().is_empty() && !std::mem::replace(&mut process.serving, true) {
            self.later(sim, Duration::from_micros(200), node, Chore::Serve);
        }
        if process.store.needs_pump() && !std::mem::replace(&mut process.pumping, true) {
            self.later(sim, Duration::from_millis(3), node, Chore::Pump);
        }
    }

    /// Does the next chore, if one is due.
    pub(super) fn do_chore(&mut self, sim: &mut Cluster) -> bool {
        let Some(due) = self.agenda.first_entry().filter(|due| due.key().0 <= sim.now()) else {
            return false;
        };
        let (node, life, chore) = due.remove();
        let alive = self.crashes[&node] == life && sim.protocol(node).is_some();
        match chore {
            Chore::Call(call) => self.call(sim, Some(node).filter(|_| alive), call),
            Chore::Propose(proposal) if alive && self.loses(sim, node, &proposal) => {
                if !self.logless.contains(&node) && sim.rng().chance(0.5) {
                    self.propose(sim, None, &proposal);
                }
                let id = if let Proposal::Commit(id, _) = proposal { Some(id) } else { None };
                sim.request(node, Request::LogFailed(id, "it is silent".into()));
                self.later(sim, self.config.patience / 2, node, Chore::Propose(proposal));
            }
            Chore::Propose(proposal) => self.propose(sim, Some(node).filter(|_| alive), &proposal),
            _ if !alive => {}
            _ if !sim.is_awake(node) => self.later(sim, Duration::from_millis(20), node, chore),
            Chore::Request(request) => sim.request(node, request),
            Chore::Client(client) => self.step_client(sim, client),
            Chore::Serve | Chore::Pump => {
                let (mut machines, mut reports) = (self.machines.borrow_mut(), Vec::new());
                let process =
                    machines.get_mut(&node).and_then(|it| it.process.as_mut()).expect("it is alive");
                if let Chore::Pump = chore {
                    process.store.pump().expect("the disk fails only in a crash");
                    (process.pumping, self.pumps) = (false, self.pumps + 1);
                } else {
                    process.serving = false;
                    let inputs = std::mem::take(&mut *process.inputs.lock());
                    inputs.into_iter().for_each(|input| process.agent.handle(input, &mut reports));
                }
                drop(machines);
                reports.into_iter().for_each(|report| sim.request(node, Request::Store(report)));
                self.notice(sim, node);
            }
        }
        true
    }

    fn call(&mut self, sim: &mut Cluster, caller: Option<NodeId>, call: Call) {
        let (arrives, answers) =
            (!sim.rng().chance(self.database_loss), !sim.rng().chance(self.database_loss));
        let returned = match call {
            Call::Prepare(id) => {
                // The statement was on its way, so it doesn't matter that its sender has gone.
                let prepares = arrives && (caller.is_none() || self.database.get(&id) == Some(&Row::Open));
                self.database.extend(prepares.then_some((id, Row::Prepared)));
                let lost = || Failure::at(Site::Outside(DATABASE.into()), "the connection was lost").into();
                if prepares && answers {
                    Returned::Prepared(id, id.time.to_string())
                } else {
                    Returned::Reply(id, lost())
                }
            }
            Call::Decide(id, commit) => {
                match self.database.get(&id).filter(|_| arrives) {
                    Some(Row::Prepared) if commit => drop(self.database.insert(id, Row::Committed)),
                    Some(Row::Open | Row::Prepared) if !commit => drop(self.database.remove(&id)),
                    _ => {}
                }
                Returned::Decided { id, commit, done: arrives && answers }
            }
            Call::List => {
                let prepared = self.database.iter().filter(|(_, row)| **row == Row::Prepared);
                Returned::Listed((arrives && answers).then(|| prepared.map(|(id, _)| *id).collect()))
            }
            Call::CommitChecked(id, local_id) => {
                assert_eq!(local_id, id.time.to_string());
                let row = self.database.get_mut(&id).filter(|_| arrives).map(|row| *row = Row::Committed);
                match arrives && answers {
                    true if row.is_none() => {
                        Returned::Heuristic { id, commit: true, found: Heuristic::RolledBack }
                    }
                    done => Returned::Decided { id, commit: true, done },
                }
            }
            Call::CommitAlone(_) | Call::Recall(_) => unreachable!("it has no commit in one phase"),
        };
        if let Some(node) = caller {
            self.later(
                sim,
                self.database_delay,
                node,
                Chore::Request(Request::Outside(DATABASE.into(), returned)),
            );
        }
    }

    /// Whether a call to the shared log fails. It may have taken effect all the same.
    fn loses(&self, sim: &mut Cluster, node: NodeId, proposal: &Proposal) -> bool {
        sim.is_awake(node)
            && !matches!(proposal, Proposal::Finish(_))
            && (self.logless.contains(&node) || sim.rng().chance(self.database_loss))
    }

    fn propose(&mut self, sim: &mut Cluster, caller: Option<NodeId>, proposal: &Proposal) {
        let request = match *proposal {
            Proposal::Enrol(life) => {
                self.enrolled.insert(life);
                Request::Enrolled
            }
            Proposal::Commit(id, _) | Proposal::Abort(id) => {
                let commit = matches!(proposal, Proposal::Commit(..));
                let stands =
                    self.enrolled.contains(&id.origin).then(|| *self.decisions.entry(id).or_insert(commit));
                Request::Stands(id, stands.into())
            }
            Proposal::Finish(_) => return,
        };
        if let Some(node) = caller {
            self.later(sim, self.database_delay, node, Chore::Request(request));
        }
    }

    /// Takes one step of a script, by `limit`. Returns whether there was one to take.
    pub(super) fn step(&mut self, sim: &mut Cluster, limit: Duration) -> Result<bool, Violation> {
        self.catch_up(sim)?;
        let chore = self.agenda.first_key_value().map_or(limit, |((at, _), _)| limit.min(*at));
        let stepped = sim.step(chore) || self.do_chore(sim);
        self.catch_up(sim).map(|()| stepped)
    }

    fn catch_up(&mut self, sim: &mut Cluster) -> Result<(), Violation> {
        while let Some((node, happening)) = sim.next_happening() {
            self.on(sim, node, happening)?;
        }
        Ok(())
    }

    pub(super) fn run_for(&mut self, sim: &mut Cluster, span: Duration) -> Result<(), Violation> {
        let limit = sim.now() + span;
        while self.step(sim, limit)? {}
        Ok(())
    }

    pub(super) fn run_until(&mut self, sim: &mut Cluster, done: impl Fn(&Self, &Cluster) -> bool) {
        let limit = sim.now() + 20 * self.config.patience;
        while !done(self, sim) {
            assert!(self.step(sim, limit).unwrap(), "what the script waits for never happened");
        }
    }
}
