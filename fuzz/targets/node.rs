//! Senseless packets to whole nodes: three voters and an operator, which has no copy of the replicated store.
//!
//! Peers that lie can break any promise, so all that is demanded is no panic, no hang and no great allocation.

#![no_main]

use entente::{Node, NodeId};
use entente_core::runtime::simulated;
use entente_fuzz::nodes::{KINDS_OF_WORK, voter, work};
use entente_fuzz::{NODES, Script, World};
use entente_io::MemoryStorage;

const OPERATOR: NodeId = NodeId(100);

fn play(script: &mut Script) {
    let mut world = World::new(true);
    let voters = NODES.map(|id| (id, voter(&world, id, &MemoryStorage::new())));
    let operator = Node::operator(world.system(OPERATOR)).runtime(world.system(OPERATOR));
    let builders = voters.into_iter().chain([(OPERATOR, operator)]);
    let nodes = Vec::from_iter(builders.map(|(machine, builder)| (machine, builder.start().unwrap())));
    if script.below(8) < 7 {
        world.run_for(2000);
        assert!(nodes[..3].iter().all(|(_, node)| node.is_ready()));
    }
    while !script.is_over() {
        if script.below(4) == 0 {
            let (machine, node) = script.pick(&nodes);
            let work = work(node, script.below(KINDS_OF_WORK), script.flag());
            world.spawn(machine, async { _ = work.await });
            world.poll();
        } else {
            world.play(script);
        }
    }
    world.run_for(400);
    nodes.iter().for_each(|(_, node)| drop(node.status().to_string()));
    drop(nodes);
    world.run_for(100);
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| simulated(|| play(&mut Script(input))));
