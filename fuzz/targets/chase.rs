//! Senseless messages to edge chasing, among owners that stay deadlocked.

#![no_main]

use entente_core::NodeId;
use entente_deadlock::chase::{Blocker, EdgeChasing, Host, Probes, Request, Waiter};
use entente_deadlock::{Standing, Victim};
use entente_fuzz::{Cluster, NODES, Script};

const OWNERS: u64 = 6;

/// Owner N holds resource N at its own node, and waits there for the two of `wants[N]`.
#[derive(Clone)]
struct Table {
    node: NodeId,
    wants: [[u64; 2]; OWNERS as usize],
    /// Whether a wait needs just one of its two.
    either: bool,
}

fn node_of(owner: u64) -> NodeId {
    NODES[(owner % 3) as usize]
}

impl Host for Table {
    type Owner = u64;
    type Resource = [u64; 2];

    fn waits(&self, &owner: &u64) -> Vec<Waiter<u64, [u64; 2]>> {
        let wants = self.wants.get(owner as usize).filter(|_| node_of(owner) == self.node);
        let wait = |wants| Waiter::new(owner, owner, wants, Standing::new(owner)).anywhere();
        wants.map(|wants| wait(*wants).units(1, 1 + u64::from(self.either))).into_iter().collect()
    }

    fn blockers(&self, waiter: &Waiter<u64, [u64; 2]>, _: NodeId) -> Vec<Blocker<u64>> {
        let here = waiter.resource.into_iter().filter(|&holder| node_of(holder) == self.node);
        here.map(|holder| Blocker::new(holder, holder)).collect()
    }

    fn home(&self, &owner: &u64) -> Option<NodeId> {
        (owner >= 3).then(|| node_of(owner))
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let script = &mut Script(input);
    let wants = [(); _].map(|()| [(); 2].map(|()| script.below(OWNERS as usize + 2) as u64));
    let either = script.flag();
    let mut cluster = Cluster::new(move |node| {
        EdgeChasing::new(Probes::new(Victim::Youngest), Table { node, wants, either })
    });
    NODES.into_iter().for_each(|id| cluster.request(id, Request::Members(NODES.into())));
    cluster.play(script, |cluster, id, script| match script.below(OWNERS as usize + 2) as u64 {
        owner @ ..OWNERS => cluster.request(node_of(owner), Request::Blocked(owner)),
        OWNERS => cluster.request(id, Request::Members(NODES.into())),
        _ => cluster.request(id, Request::Members(NODES[1..].into())),
    });
});
