//! A simulated machine: how its node is set up, and its disk.

use std::fmt;
use std::rc::Rc;

use entente::{Builder, Error, Node};
use entente_core::NodeId;
use entente_io::SimulatedDisk;

use super::world::ProcessId;

pub(super) type Configure = Rc<dyn Fn(Builder) -> Builder>;

/// A machine to [add](crate::Cluster::add) to a cluster. It has an empty disk unless it is given another.
///
/// ```
/// use entente_sim::Machine;
///
/// entente_sim::cluster(3).check(1, async |cluster| {
///     cluster.add(4, Machine::joiner().diskless().configure(|builder| builder.pass_over(2)));
///     cluster.start(4)?.lock_async("a worker takes locks too").await?.release();
///     Ok(())
/// });
/// ```
#[derive(Clone)]
#[must_use = "a machine does nothing until it is added to a cluster"]
pub struct Machine {
    pub(super) kind: Kind,
    /// The members that it is set up to reach. With `None` they are chosen at each start.
    pub(super) peers: Option<Vec<NodeId>>,
    pub(super) diskless: bool,
    /// It is `None` until the machine is added, if it is to get an empty disk then.
    pub(super) disk: Option<SimulatedDisk>,
    pub(super) configure: Vec<Configure>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Founder,
    Joiner,
    Client,
    Operator,
}

impl Machine {
    /// One whose node founds a cluster together with these voters.
    pub fn founder(voters: impl IntoIterator<Item = impl Into<NodeId>>) -> Self {
        Self { kind: Kind::Founder, ..Self::joiner().through(voters) }
    }

    /// One whose node [joins](Builder::join), through whichever other members there are when it starts.
    pub fn joiner() -> Self {
        Self { kind: Kind::Joiner, peers: None, diskless: false, disk: None, configure: Vec::new() }
    }

    /// One that runs a [client](Node::client), and has no disk. At each start the client draws a new id, and is
    /// given the address of one voter, picked at random from those that are running.
    pub fn client() -> Self {
        Self { kind: Kind::Client, ..Self::joiner().diskless() }
    }

    /// Like [`client`](Self::client), for an [operator](Node::operator).
    pub fn operator() -> Self {
        Self { kind: Kind::Operator, ..Self::client() }
    }

    /// Gives a joiner or a client the addresses of just these members, at every start.
    pub fn through(self, members: impl IntoIterator<Item = impl Into<NodeId>>) -> Self {
        Self { peers: Some(members.into_iter().map(Into::into).collect()), ..self }
    }

    /// Gives it no disk, which a founder needs.
    pub fn diskless(self) -> Self {
        Self { diskless: true, disk: None, ..self }
    }

    /// Gives it this disk, such as that of a machine that was [removed](crate::Cluster::remove).
    pub fn with_disk(self, disk: SimulatedDisk) -> Self {
        Self { diskless: false, disk: Some(disk), ..self }
    }

    /// Has its node's builder go through `configure` at every start, after the
    /// [cluster's](crate::Simulation::configure) and after those of earlier calls.
    pub fn configure(mut self, configure: impl Fn(Builder) -> Builder + 'static) -> Self {
        self.configure.push(Rc::new(configure));
        self
    }

    /// Its disk, if it has been given one or has been in a cluster.
    pub fn disk(&self) -> Option<SimulatedDisk> {
        self.disk.clone()
    }
}

impl fmt::Debug for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Machine");
        fields.field("kind", &self.kind).field("peers", &self.peers);
        fields.field("diskless", &self.diskless).finish_non_exhaustive()
    }
}

/// A machine in a cluster, with what runs on it.
pub(super) struct Installed {
    pub(super) machine: Machine,
    pub(super) process: Option<ProcessId>,
    /// The process's node. It is `None` while the process shuts down.
    pub(super) node: Option<Node>,
    /// Stops the node's stores and its coordinator at once, which ends the calls that wait for them.
    pub(super) halt: Option<Box<dyn FnOnce()>>,
    /// Why the node failed to start, or stopped by itself.
    pub(super) stopped: Option<Error>,
}
