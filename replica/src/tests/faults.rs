//! The whole fault model, and bugs that it must find.

use std::ops::RangeInclusive;

use entente_core::NodeId;
use entente_sim::{Faults, Violation, demand, seeds, torture};
use entente_txn::Operations;

use super::workload::Load;
use super::world::{Net, SECOND, World, net, tiny};

fn run(
    seed: u64,
    nodes: u64,
    voters: u64,
    rosters: Vec<RangeInclusive<u64>>,
) -> Result<(Net, Load), Violation> {
    let mut faults = Faults::all(SECOND);
    faults.patience *= 1 + rosters.len() as u32;
    let (mut sim, mut load) = (net(seed, nodes, voters, tiny()), Load::new(rosters));
    torture(&mut sim, &mut load, &faults)?;
    load.judge.borrow().verdict()?;
    Ok((sim, load))
}

#[test]
fn histories_under_faults_are_linearizable_and_serializable() {
    seeds(6, |seed| {
        let (nodes, voters) = [(3, 3), (5, 5), (3, 3), (4, 3), (1, 1), (2, 2)][seed as usize % 6];
        run(seed, nodes, voters, Vec::new()).map(drop)
    });
}

#[test]
fn three_voters_become_five_and_then_three_others_under_faults_with_no_lost_commit() {
    seeds(2, |seed| {
        let (mut sim, load) = run(seed, 8, 3, vec![1..=5, 6..=8])?;
        (1..=5).for_each(|id| sim.wipe(id));
        let mut world = World { sim, users: load.users };
        world.pass(3 * SECOND);
        let (revision, rows) = world.run(6, async |replica| {
            let mut txn = replica.begin();
            (txn.revision_async().await.unwrap(), txn.scan_async("t", ..).await.unwrap())
        });
        let revisions = &load.judge.borrow().revisions;
        let writes = revisions.iter().flat_map(|change| change.writes.clone());
        let expected: std::collections::BTreeMap<_, _> =
            writes.map(|(key, value)| (key, value.unwrap())).collect();
        demand!(revision == revisions.len() as u64 && rows == Vec::from_iter(expected), "the rows differ");
        demand!(world.status(6).voters == (6..=8).map(NodeId).collect(), "{}", world.status(6));
        Ok(())
    });
}

#[test]
fn a_seed_replays_exactly() {
    let fingerprint = |seed| run(seed, 3, 3, Vec::new()).unwrap().0.fingerprint();
    assert_eq!(fingerprint(7), fingerprint(7));
    assert_ne!(fingerprint(7), fingerprint(8));
}
