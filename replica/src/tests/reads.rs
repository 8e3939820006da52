//! Reads that must not wait for what they don't need.

use entente_sim::{demand, seeds};
use entente_txn::Operations;

use super::scenes::put;
use super::world::{SECOND, World, net, running};
use crate::limits::Tuning;

#[test]
fn reads_go_on_while_every_disk_is_slow() {
    seeds(3, |seed| {
        let mut world = World::new(net(seed, 3, 3, Tuning::default()));
        let roles @ [leader, ..] = world.roles(1);
        world.put(leader, "k", "old").unwrap();
        roles.into_iter().for_each(|id| world.sim.stall_disk(id, 60 * SECOND));
        let commit = world.start(leader, async |replica| put(&replica, "k", "new").await);
        world.pass(2 * SECOND);

        for id in roles {
            let read = world.get(id, "k");
            demand!(matches!(&read, Ok(Some(value)) if value == "old"), "node {id} read {read:?}");
        }
        demand!(commit.take().is_none(), "the commit didn't wait for the disks");
        Ok(())
    });
}

/// The first failover makes a leader of a node with a long uncommitted tail, and a read waits for the
/// entry behind that tail. The second replaces the tail with one entry, and the store then stays idle.
#[test]
fn a_read_ends_after_two_failovers_though_the_log_has_become_shorter() {
    seeds(3, |seed| {
        let mut world = World::new(net(seed, 3, 3, Tuning { timeout: 30 * SECOND, ..Tuning::default() }));
        let [first, one, two] = world.roles(1);
        let applied = |world: &World| running(&world.sim, first).unwrap().consensus.applied().last.unwrap();
        world.put(first, "k", "v").unwrap();
        world.pass(SECOND);
        let before = applied(&world);

        // A commit that gets no answer is proposed again and again, each time as a new entry.
        [one, two].into_iter().for_each(|id| world.sim.hold_ordered(first, id));
        world.start(first, async |replica| put(&replica, "k", "lost").await);
        world.pass(15 * SECOND);
        [(one, two), (two, one)].into_iter().for_each(|(from, to)| world.sim.cut(from, to));
        world.sim.bounce(first);
        world.pass(5 * SECOND);
        demand!(world.roles(one)[0] == first, "{}", world.status(one));
        let read = world.start(first, async |replica| replica.begin().get_async("t", "k").await);
        world.pass(SECOND);

        world.sim.partition([first]);
        [(one, two), (two, one)].into_iter().for_each(|(from, to)| world.sim.release(from, to));
        world.pass(5 * SECOND);
        world.sim.heal();
        world.pass(40 * SECOND);
        demand!(applied(&world).index == before.index + 1, "the tail was kept: {}", applied(&world));
        let read = read.take();
        demand!(matches!(&read, Some(Ok(Some(value))) if value == b"v"), "it read {read:?}");
        Ok(())
    });
}

/// openraft sends a follower no heartbeat while the last one is unanswered, and heartbeats can be lost.
#[test]
fn reads_go_on_after_heartbeats_were_lost() {
    let mut world = World::new(net(1, 3, 3, Tuning::default()));
    let [leader, one, two] = world.roles(1);
    let term =
        |world: &World| running(&world.sim, leader).unwrap().consensus.applied().last.unwrap().leader_id;
    let before = term(&world);
    [one, two].into_iter().for_each(|id| world.sim.cut(leader, id));
    world.pass(SECOND / 8);
    world.sim.heal();
    assert_eq!(world.get(leader, "k").unwrap(), None);
    world.pass(5 * SECOND);
    assert_eq!(term(&world), before);
}
