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
use crate::host::ReplicaHost;
use crate::limits::Tuning;
use crate::protocol::{Event, Plan, Replication, Request, RequestId, Running};
use crate::state::Roster;

pub(super) type Net = Sim<Replication>;

pub(super) const SECOND: Duration = Duration::from_secs(1);

/// So small that a short run compacts often, and a snapshot has many parts.
pub(super) fn tiny() -> Tuning {
    Tuning { timeout: 2 * SECOND, ..Tuning::default().with_small_limits() }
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

/// A runtime whose sleeps end at once, and which runs no tasks.
struct Idle(std::sync::atomic::AtomicU64);

impl entente_core::Clock for Idle {
    fn now(&self) -> entente_core::Time {
        entente_core::Time::from_nanos(self.0.fetch_add(1 << 30, std::sync::atomic::Ordering::Relaxed))
    }
}

impl entente_core::runtime::Runtime for Idle {
    fn wall_clock(&self) -> std::time::SystemTime {
        std::time::UNIX_EPOCH
    }

    fn random(&self) -> u64 {
        0
    }

    fn set_timer(&self, _: entente_core::runtime::TimerId, _: &Waker) {}

    fn cancel_timer(&self, _: entente_core::runtime::TimerId) {}

    fn spawn(
        &self,
        _: entente_core::runtime::TaskKind,
        _: entente_core::runtime::Task,
    ) -> std::io::Result<()> {
        Ok(())
    }
}

#[derive(Clone)]
struct Counter(Arc<Mutex<(ReplicaHost, Vec<(RequestId, Request)>)>>);

fn process(me: Member) -> Process {
    let runtime = entente_core::runtime::Handle::new(Idle(0.into()));
    let counter = Counter(Arc::new(Mutex::new((ReplicaHost::new(runtime.clone()), Vec::new()))));
    let (storage, transport) =
        (entente_io::MemoryStorage::new(), entente_io::LocalNetwork::new([1]).transport(1));
    let environment = entente_core::Environment::on(runtime.clone(), NodeId(1), transport, &storage);
    let runner =
        entente_core::Runner::start(Replication::Stopped, ReplicaHost::new(runtime.clone()), environment);
    let mut replica = Replica::new(runner.unwrap(), runtime, storage);
    let (instance, shared) = (Arc::get_mut(&mut replica.instance).unwrap(), counter.clone());
    instance.me = me;
    instance.diverted = Some(Box::new(move |request| {
        let (host, requests) = &mut *shared.0.lock();
        let (id, response) = host.register(&request, &mut After::new());
        requests.push((id, request));
        response
    }));
    Process { counter, replica, tasks: Vec::new() }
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

    pub(super) fn progress(&self, id: impl Into<NodeId>) -> crate::internal::Progress {
        self.processes[&id.into()].counter.0.lock().0.progress.get()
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
                self.processes.insert(id, process(Member { id, incarnation: Incarnation(self.lives) }));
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
