//! Replicas in the simulator, with their users' code running on them as it does under threads.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::Duration;

use entente_core::wait::After;
use entente_core::{Host, Incarnation, Member, NodeId};
use entente_sim::{Happening, Sim, Violation};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use parking_lot::Mutex;

use crate::Replica;
use crate::desk::{Desk, Pending, Port};
use crate::limits::Tuning;
use crate::protocol::{Ask, Event, Plan, Replication, Running, Ticket};
use crate::state::Roster;

pub(super) type Net = Sim<Replication>;

pub(super) const SECOND: Duration = Duration::from_secs(1);

/// So small that a short run compacts often, and a snapshot has many parts.
pub(super) fn tiny() -> Tuning {
    Tuning { chunk: 300, compact_at: 1500, spare_entries: 2, timeout: 2 * SECOND, ..Tuning::default() }
}

/// Of the nodes from 1 to `nodes`, the first `voters` found the store.
pub(super) fn net(seed: u64, nodes: u64, voters: u64, tuning: Tuning) -> Net {
    let roster = Roster { version: 0, voters: (1..=voters).map(NodeId).collect() };
    let plan = Plan { roster, peers: (1..=nodes).map(NodeId).collect(), ..Plan::default() };
    Sim::new(seed, 1..=nodes, move |_| Replication::new(plan.clone(), tuning))
}

pub(super) fn running(sim: &Net, id: impl Into<NodeId>) -> Option<&Running> {
    if let Replication::Running(running) = sim.protocol(id)? { Some(running) } else { None }
}

type Requests = Vec<(Ticket, Ask)>;

#[derive(Clone, Default)]
struct Counter(Arc<Mutex<(Desk, Requests)>>);

impl Port for Counter {
    fn ask(&self, ask: Ask) -> Pending {
        let (desk, requests) = &mut *self.0.lock();
        let (request, pending) = desk.admit(ask, &mut After::new());
        requests.extend(request);
        pending
    }

    fn stop(&self) {}
}

struct Process {
    counter: Counter,
    replica: Replica,
    tasks: Vec<LocalBoxFuture<'static, ()>>,
}

/// The users on each node. A crash takes them with it.
#[derive(Default)]
pub(super) struct Users {
    processes: BTreeMap<NodeId, Process>,
    lives: u64,
}

impl Users {
    pub(super) fn replica(&self, id: impl Into<NodeId>) -> Replica {
        self.processes[&id.into()].replica.clone()
    }

    pub(super) fn tasks(&self, id: NodeId) -> usize {
        self.processes.get(&id).map_or(0, |process| process.tasks.len())
    }

    pub(super) fn spawn(&mut self, sim: &mut Net, id: NodeId, task: impl Future<Output = ()> + 'static) {
        self.processes.get_mut(&id).expect("the node is up").tasks.push(task.boxed_local());
        self.poll(sim, id);
    }

    pub(super) fn poll(&mut self, sim: &mut Net, id: NodeId) {
        let Some(process) = self.processes.get_mut(&id).filter(|_| sim.is_awake(id)) else { return };
        process
            .tasks
            .retain_mut(|task| task.poll_unpin(&mut Context::from_waker(Waker::noop())).is_pending());
        let requests = std::mem::take(&mut process.counter.0.lock().1);
        requests.into_iter().for_each(|request| sim.request(id, request));
    }

    pub(super) fn observe(
        &mut self,
        sim: &mut Net,
        id: NodeId,
        happening: Happening<Event>,
    ) -> Result<(), Violation> {
        match happening {
            Happening::Started => {
                self.lives += 1;
                let (me, counter) = (Member { id, incarnation: Incarnation(self.lives) }, Counter::default());
                let replica = Replica::new(me, Box::new(counter.clone()), None);
                self.processes.insert(id, Process { counter, replica, tasks: Vec::new() });
            }
            Happening::Event(Event::Failed(why)) => {
                return Err(Violation::new(format!("{id:?} stopped: {why}")));
            }
            Happening::Event(event) => {
                self.processes[&id].counter.0.lock().0.on_event(event, &mut After::new());
                self.poll(sim, id);
            }
            _ => drop(self.processes.remove(&id)),
        }
        Ok(())
    }
}

/// A cluster that a test scripts.
pub(super) struct World {
    pub(super) sim: Net,
    pub(super) users: Users,
}

impl World {
    /// Running, and founded.
    pub(super) fn new(mut sim: Net) -> Self {
        sim.start_all();
        let mut world = Self { sim, users: Users::default() };
        world.pass(2 * SECOND);
        world
    }

    fn step(&mut self, limit: Duration) -> bool {
        while let Some((id, happening)) = self.sim.next_happening() {
            self.users.observe(&mut self.sim, id, happening).unwrap();
        }
        self.sim.step(limit)
    }

    pub(super) fn pass(&mut self, span: Duration) {
        let limit = self.sim.now() + span;
        while self.step(limit) {}
    }

    /// Starts `work` on a node, and gives the place where its result will be.
    pub(super) fn start<T: 'static>(
        &mut self,
        id: u64,
        work: impl AsyncFnOnce(Replica) -> T + 'static,
    ) -> Rc<RefCell<Option<T>>> {
        self.pass(Duration::ZERO);
        let (result, replica) = (Rc::new(RefCell::new(None)), self.users.replica(id));
        let slot = result.clone();
        self.users.spawn(
            &mut self.sim,
            NodeId(id),
            async move { drop(slot.replace(Some(work(replica).await))) },
        );
        result
    }

    pub(super) fn run<T: 'static>(&mut self, id: u64, work: impl AsyncFnOnce(Replica) -> T + 'static) -> T {
        let (result, limit) = (self.start(id, work), self.sim.now() + 60 * SECOND);
        while result.borrow().is_none() {
            assert!(self.step(limit), "node {id} is stuck: {}", self.status(id));
        }
        result.take().unwrap()
    }

    pub(super) fn status(&self, id: u64) -> crate::Status {
        running(&self.sim, id).unwrap().status()
    }

    /// The leader as `id` knows it, and the other two of three.
    pub(super) fn roles(&self, id: u64) -> [u64; 3] {
        let leader = self.status(id).leader.expect("there is a leader").0;
        [leader, leader % 3 + 1, (leader + 1) % 3 + 1]
    }
}
