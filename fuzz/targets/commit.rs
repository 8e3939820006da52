//! Senseless messages to two-phase commit, over real stores under every scheduler.

#![no_main]

use entente_fuzz::store::SCHEDULERS;
use entente_fuzz::{Cluster, NODES, Script};
use entente_io::MemoryStorage;
use entente_txn::commit::fuzzing::site;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let script = &mut Script(input);
    let (concurrency, storages) = (script.pick(&SCHEDULERS), NODES.map(|_| MemoryStorage::new()));
    let mut cluster = Cluster::new(move |id| {
        let storage = &storages[id.0 as usize - 1];
        storage.power_cut();
        site(id, concurrency, storage.clone())
    });
    cluster.play(script, |cluster, id, script| cluster.request(id, [(); 4].map(|()| script.byte())));
});
