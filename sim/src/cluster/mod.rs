//! Whole nodes and async user code, on one thread and in simulated time.
//!
//! | File | Holds |
//! |---|---|
//! | `simulation.rs` | The settings of a run, and the run itself |
//! | `world.rs` | The true time, the network, the disks' speeds, and the events that are due |
//! | `executor.rs` | Every task, and the loop that polls them and moves the time on |
//! | `process.rs` | What one node sees of the world: its `Runtime` and its `Transport` |
//! | `machine.rs`, `lifecycle.rs` | Machines, and how the process on one starts and ends |
//! | `faults.rs` | The other faults, by script and at random |
//! | `tasks.rs`, `time.rs` | Tasks, sleeps and timeouts for user code |

mod executor;
mod faults;
mod lifecycle;
mod machine;
mod process;
mod simulation;
mod tasks;
mod time;
mod trace;
mod world;

use std::cell::RefCell;
use std::collections::BTreeMap;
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
use self::world::World;
use crate::Violation;

/// The machines of one simulated run, with the verbs that script it. Clones are the same cluster.
///
/// Each machine runs a real [`Node`], with the real file storage on a simulated disk. Use only the calls of a
/// node that return futures or don't wait: there is one thread, so a call that blocks panics.
///
/// A method that takes an id panics if the cluster has no machine with that id.
#[derive(Clone)]
pub struct Cluster(Rc<Inner>);

struct Inner {
    world: Arc<World>,
    executor: Executor,
    configure: Configure,
    machines: RefCell<BTreeMap<NodeId, Installed>>,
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
        self.0.machines.borrow().get(&id.into())?.node.clone()
    }

    /// Why a node failed to start, or stopped by itself, since it was last started.
    pub fn stopped(&self, id: impl Into<NodeId>) -> Option<Error> {
        self.machine(id.into(), |machine| machine.stopped.clone())
    }

    /// The status of every node, one to a line.
    pub fn status(&self) -> String {
        let line = |id| match (self.try_node(id), self.stopped(id)) {
            (Some(node), _) if self.0.world.lock().is_paused(id) => format!("(paused) {}", node.status()),
            (Some(node), _) => node.status().to_string(),
            (None, Some(error)) => format!("node {id} is down: {error}"),
            (None, None) => format!("node {id} is down"),
        };
        self.ids().into_iter().map(line).collect::<Vec<_>>().join("\n")
    }

    /// Waits until every machine runs a node that is ready, and all are in the same view.
    pub async fn ready(&self) {
        loop {
            let view = |id| self.try_node(id).filter(Node::is_ready)?.status().view;
            let views: Vec<_> = self.ids().into_iter().map(view).collect();
            if views.iter().all(|view| view.is_some() && *view == views[0]) {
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
