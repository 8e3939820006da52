//! Whole nodes and async user code, on one thread and in simulated time.
//!
//! | File | Holds |
//! |---|---|
//! | `simulation.rs` | The settings of a run, and the run itself |
//! | `world.rs` | The true time, the network, the disks' speeds, and the events that are due |
//! | `executor.rs` | Every task, and the loop that polls them and moves the time on |
//! | `process.rs` | What one node sees of the world: its `Runtime` and its `Transport` |
//! | `machine.rs`, `lifecycle.rs` | Machines, and how the process on one starts and ends |
//! | `faults.rs`, `random_faults.rs` | The other faults, by script and at random |
//! | `tasks.rs`, `time.rs` | Tasks, sleeps and timeouts for user code |

mod executor;
mod faults;
mod lifecycle;
mod machine;
mod process;
mod random_faults;
mod simulation;
mod tasks;
mod time;
mod trace;
mod world;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use entente::{Error, Node};
use entente_core::NodeId;

use self::executor::Executor;
pub use self::machine::Machine;
use self::machine::{Configure, Installed};
pub use self::simulation::{Simulation, cluster};
use self::tasks::Service;
pub use self::tasks::Task;
pub use self::time::{Elapsed, now, rng, sleep, timeout};
pub use self::world::Packets;
use self::world::World;
use crate::Violation;

/// The most clients that [`Cluster::status`] lists.
const MOST_CLIENTS_LISTED: usize = 20;

/// The machines of one simulated run, with the verbs that script it. Clones are the same cluster.
///
/// Each machine runs a real [`Node`], with the real file storage on a simulated disk. Use only the calls of a
/// node that return futures or don't wait: there is one thread, so a call that blocks panics.
///
/// A member has the id of its machine. A client draws a new id at each start, while its machine keeps the one that
/// it was added with. A method that takes an id takes either, and panics if that is of no machine or running client.
#[derive(Clone)]
pub struct Cluster(Rc<Inner>);

struct Inner {
    world: Arc<World>,
    executor: Executor,
    configure: Configure,
    configure_clients: Configure,
    machines: RefCell<BTreeMap<NodeId, Installed>>,
    /// The machines that aren't for clients.
    members: RefCell<BTreeSet<NodeId>>,
    services: RefCell<Vec<Service>>,
    /// How the run has ended, once it has.
    outcome: RefCell<Option<Result<(), Violation>>>,
}

/// Looking at the cluster.
impl Cluster {
    /// The ids of its machines, running or not, in order.
    pub fn ids(&self) -> Vec<NodeId> {
        self.0.machines.borrow().keys().copied().collect()
    }

    /// Those of its [`ids`](Self::ids) that are for founders and joiners.
    pub fn members(&self) -> Vec<NodeId> {
        self.0.members.borrow().iter().copied().collect()
    }

    /// Those of its [`ids`](Self::ids) that are for clients.
    pub fn clients(&self) -> Vec<NodeId> {
        self.ids().into_iter().filter(|id| !self.is_member(*id)).collect()
    }

    /// The id of the machine that a member or a running client is on, if there is one.
    pub fn machine_of(&self, node: impl Into<NodeId>) -> Option<NodeId> {
        let node = node.into();
        self.0.world.lock().machine_of(node).filter(|id| self.has(*id))
    }

    /// How much the nodes have sent so far.
    pub fn packets(&self) -> Packets {
        self.0.world.lock().traffic
    }

    /// The node that runs on a machine. After a restart, ask again: the old handle stays shut down.
    ///
    /// Code that uses the node through this handle doesn't pause or die with it. For code that does, see
    /// [`spawn`](Self::spawn).
    ///
    /// # Panics
    /// If the machine is down.
    pub fn node(&self, id: impl Into<NodeId>) -> Node {
        let id = id.into();
        self.try_node(id).unwrap_or_else(|| panic!("node {id} is down"))
    }

    /// Like [`node`](Self::node), but `None` if the machine is down or the cluster has none with this id.
    pub fn try_node(&self, id: impl Into<NodeId>) -> Option<Node> {
        self.0.machines.borrow().get(&self.machine_of(id)?)?.node.clone()
    }

    /// Why a node failed to start, or stopped by itself, since it was last started.
    pub fn stopped(&self, id: impl Into<NodeId>) -> Option<Error> {
        self.machine(self.known(id), |machine| machine.stopped.clone())
    }

    /// The status of every member and of the first 20 clients, one to a line.
    pub fn status(&self) -> String {
        let line = |id| match (self.try_node(id), self.stopped(id)) {
            (Some(node), _) if self.0.world.lock().is_paused(id) => format!("(paused) {}", node.status()),
            (Some(node), _) => node.status().to_string(),
            (None, Some(error)) => format!("node {id} is down: {error}"),
            (None, None) => format!("node {id} is down"),
        };
        let clients = self.clients();
        let (listed, others) = clients.split_at(clients.len().min(MOST_CLIENTS_LISTED));
        let lines = self.members().into_iter().map(line);
        let lines = lines.chain(listed.iter().map(|id| format!("on machine {id}, {}", line(*id))));
        let rest = (!others.is_empty()).then(|| format!("and {} more clients", others.len()));
        lines.chain(rest).collect::<Vec<_>>().join("\n")
    }

    /// Waits until every machine runs a node that is ready, and all members are in the same view.
    pub async fn ready(&self) {
        loop {
            let view = |id| self.try_node(id).filter(Node::is_ready)?.status().view;
            let views: Vec<_> = self.members().into_iter().map(view).collect();
            let is_ready = |id| self.try_node(id).is_some_and(|node| node.is_ready());
            if views.iter().all(|view| view.is_some() && *view == views[0])
                && self.clients().into_iter().all(is_ready)
            {
                return;
            }
            sleep(Duration::from_millis(20)).await;
        }
    }

    /// Ends the run with this violation, as soon as the present task waits or returns.
    pub fn fail(&self, violation: Violation) {
        self.finish(Err(violation));
    }

    /// Adds a line to the trace, which `ENTENTE_TRACE=1` prints.
    pub fn trace(&self, line: fmt::Arguments<'_>) {
        tracing::info!(target: "entente_sim", "{line}");
    }

    /// Sets how the run has ended, unless that is known already.
    fn finish(&self, outcome: Result<(), Violation>) {
        self.0.outcome.borrow_mut().get_or_insert(outcome);
    }

    fn has(&self, machine: NodeId) -> bool {
        self.0.machines.borrow().contains_key(&machine)
    }

    fn is_member(&self, machine: NodeId) -> bool {
        self.0.members.borrow().contains(&machine)
    }

    /// The machine that a user means by `id`, which must exist.
    fn known(&self, id: impl Into<NodeId>) -> NodeId {
        let id = id.into();
        self.machine_of(id).unwrap_or_else(|| panic!("the cluster has no node {id}"))
    }

    /// Runs `work` on a machine. It must not call a node or drop one, since that may wake a user's code.
    fn machine<R>(&self, id: NodeId, work: impl FnOnce(&mut Installed) -> R) -> R {
        let mut machines = self.0.machines.borrow_mut();
        work(machines.get_mut(&id).unwrap_or_else(|| panic!("the cluster has no node {id}")))
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cluster").field("now", &self.0.world.now()).field("nodes", &self.ids()).finish()
    }
}
