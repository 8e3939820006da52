//! Names that are each locked once.

use entente_core::NodeId;
use entente_mutex_algos::Algorithm;
use entente_mutex_algos::locks::Config;

use super::bare::Bare;
use super::{all, name};

const NODES: u64 = 3;
const BATCH: u64 = 50;

/// Locks `names` names, in batches, with room for `room` in the cache and as many lingering.
fn memory_stays_flat(names: u64, room: usize) {
    for algorithm in all() {
        let mut cluster = Bare::new(&algorithm, Config::default().cache(room).linger(room), NODES);
        for batch in 0..names / BATCH {
            let names: Vec<_> = (0..BATCH).map(|nth| name(&format!("{batch}/{nth}"))).collect();
            names.iter().for_each(|name| cluster.ask(NodeId(1 + batch % NODES), name));
            for _ in 0..BATCH {
                let grant = cluster.next_grant();
                cluster.release(grant, &names[((grant.1.0 - 1) % BATCH) as usize]);
            }
            cluster.settle();
            for locks in (1..=NODES).map(|id| cluster.sim.protocol(id).unwrap()) {
                let (here, for_all) = (locks.names(), locks.algorithm().names());
                let is_flat = here <= 2 * room && for_all <= 2 * room * NODES as usize;
                assert!(is_flat, "{} keeps {here} and {for_all} names", algorithm.name());
            }
        }
    }
}

#[test]
fn with_no_room_to_keep_them_idle_names_leave_nothing_behind() {
    memory_stays_flat(500, 0);
}

#[test]
fn names_that_are_each_locked_once_fill_only_the_cache() {
    memory_stays_flat(3000, 32);
}

#[test]
#[ignore = "it takes minutes"]
fn a_million_names_each_locked_once_fill_only_the_cache() {
    memory_stays_flat(1_000_000, 1024);
}
