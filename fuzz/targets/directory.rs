//! A node's logs, spoiled behind the storage's checksums. They are inspected, recovered from, and run on.

#![no_main]

use std::sync::LazyLock;
use std::time::SystemTime;

use entente::{NodeId, Recovery, Storage, StoredNode};
use entente_core::runtime::simulated;
use entente_fuzz::nodes::{KINDS_OF_WORK, voter, work};
use entente_fuzz::{Records, Script, World};
use entente_io::MemoryStorage;

const ID: NodeId = NodeId(1);

/// The logs of a cluster of one voter, after less work and after enough for a snapshot.
static SAMPLES: LazyLock<[Vec<Records>; 2]> = LazyLock::new(|| {
    [1, 4].map(|rounds| {
        let storage = MemoryStorage::new();
        let works = (0..rounds).flat_map(|round| (0..KINDS_OF_WORK).map(move |kind| (kind, round % 2 == 0)));
        assert!(run(&storage, works), "the sample doesn't run");
        storage.list().unwrap().iter().map(|name| Records::read(&storage, name)).collect()
    })
});

/// Says whether the node became ready.
fn run(storage: &MemoryStorage, works: impl Iterator<Item = (usize, bool)>) -> bool {
    let mut world = World::new(true);
    let alone = entente_io::LocalNetwork::new([ID]).transport(ID);
    let Ok(node) = voter(&world, ID, storage).transport(alone).start() else { return false };
    world.run_for(3000);
    let is_ready = node.is_ready();
    for (kind, flag) in works {
        let work = work(node.clone(), kind, flag);
        world.spawn(ID, async { _ = work.await });
        world.run_for(100);
    }
    node.shutdown();
    world.run_for(3000);
    is_ready
}

fn play(script: &mut Script) {
    let (mut logs, recovers) = (script.pick(&*SAMPLES), script.flag());
    while !script.is_over() {
        let at = script.below(logs.len());
        logs[at].spoil(script);
    }
    let storage = MemoryStorage::new();
    logs.iter().for_each(|log| log.write(&storage));
    _ = StoredNode::inspect_storage(&storage);
    if recovers
        && let Ok(recovery) = Recovery::from_surviving_storage(storage.clone(), SystemTime::UNIX_EPOCH)
    {
        _ = (recovery.to_string(), recovery.carry_out());
    }
    run(&storage, [2, 12, 13, 14, 17, 18, 19].into_iter().map(|kind| (kind, true)));
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| simulated(|| play(&mut Script(input))));
