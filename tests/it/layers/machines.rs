//! Machines with addresses and directories, on which tests start nodes. Nodes 1 to 3 are the founders.

use std::time::Duration;

use entente::{Builder, Node, Storage, Table, Tcp};
use tempfile::TempDir;

use super::disk::Disk;
use crate::support::{eventually, free_address, together, until};

pub(super) const BALANCES: Table<String, i64> = Table::new("balances");

pub(super) struct Machines {
    addresses: Vec<String>,
    directories: TempDir,
    disks: Vec<Disk>,
}

impl Machines {
    pub(super) fn new() -> Self {
        let (addresses, disks) = (0..6).map(|_| (free_address(), Disk::default())).unzip();
        Self { addresses, directories: tempfile::tempdir().unwrap(), disks }
    }

    pub(super) fn disk(&self, id: u64) -> &Disk {
        &self.disks[id as usize - 1]
    }

    /// The directory of machine `id` that is called `name`.
    pub(super) fn storage(&self, id: u64, name: &str) -> impl Storage + use<> {
        self.disk(id).mount(&self.directories.path().join(format!("{name}-{id}")))
    }

    /// Node `id` with no storage and no copy of the replicated store.
    pub(super) fn diskless(&self, id: u64) -> Builder {
        let address = |id: u64| &self.addresses[id as usize - 1];
        let peers = (1..=3).filter(|peer| *peer != id);
        let builder =
            Node::builder(id).tcp(peers.fold(Tcp::listen(address(id)), |it, id| it.peer(id, address(id))));
        if id > 3 { builder.join() } else { builder }
    }

    /// Node `id` on its directory called `name`, with no copy of the replicated store.
    pub(super) fn plain(&self, id: u64, name: &str) -> Builder {
        self.diskless(id).storage(self.storage(id, name))
    }

    /// Node `id` on its directory called `name`, with everything on.
    pub(super) fn node(&self, id: u64, name: &str) -> Builder {
        impatient(self.plain(id, name))
    }

    /// Starts nodes 1 to `count` on their directories called `name`, and waits until all are ready.
    pub(super) fn cluster(&self, count: u64, name: &str) -> Vec<Node> {
        ready((1..=count).map(|id| self.node(id, name)))
    }
}

/// Turns on the replicated store, with calls that soon give up. Those that must succeed are repeated.
pub(super) fn impatient(builder: Builder) -> Builder {
    builder.replica(|replica| replica.timeout(Duration::from_secs(2)))
}

pub(super) fn ready(builders: impl IntoIterator<Item = Builder>) -> Vec<Node> {
    let nodes: Vec<_> = builders.into_iter().map(|it| it.start().unwrap()).collect();
    together(&nodes);
    until("every node is ready", || nodes.iter().all(Node::is_ready));
    nodes
}

pub(super) fn set_balance(node: &Node, to: i64) {
    eventually("it commits", || node.replica().unwrap().transact(|txn| BALANCES.put(txn, "ann", &to)).ok());
}

pub(super) fn balance(node: &Node) -> Option<i64> {
    eventually("it reads", || node.replica().unwrap().read(|txn| BALANCES.get(txn, "ann")).ok())
}

/// Tries once to add 1 to the balance.
pub(super) fn deposit(node: &Node) -> Result<(), entente::txn::Error> {
    node.replica()?.transact(|txn| {
        let balance = BALANCES.get(txn, "ann")?.unwrap_or(0);
        BALANCES.put(txn, "ann", &(balance + 1))
    })
}

/// Tries once to write to the store of node `site`.
pub(super) fn write_at(node: &Node, site: u64) -> Result<(), entente::txn::Error> {
    node.transact(|txn| BALANCES.put(&mut txn.on(site), "intruder", &1))
}

pub(super) fn was_written(node: &Node) -> bool {
    node.store().read(|txn| BALANCES.get(txn, "intruder")).unwrap().is_some()
}

#[track_caller]
pub(super) fn until_it_says(node: &Node, words: &str) {
    until(words, || node.status().summary.contains(words));
}
