//! Scripted faults.

use std::time::Duration;

use entente_core::NodeId;
use entente_sim::Sim;
use entente_txn::{Error, Operations, TransactionId};

use super::world::{SECOND, World, net, running, tiny};
use crate::limits::Tuning;
use crate::protocol::{Plan, Replication, Request};
use crate::state::Roster;
use crate::{Replica, WatchError};

fn three() -> World {
    World::new(net(1, 3, 3, tiny()))
}

pub(super) async fn put(replica: &Replica, key: &str, value: &str) -> Result<TransactionId, Error> {
    let mut txn = replica.begin();
    txn.put("t", key, value)?;
    let id = txn.id();
    txn.commit_async().await.map(|()| id)
}

impl World {
    pub(super) fn put(
        &mut self,
        id: u64,
        key: &'static str,
        value: &'static str,
    ) -> Result<TransactionId, Error> {
        self.run(id, async move |replica| put(&replica, key, value).await)
    }

    pub(super) fn get(&mut self, id: u64, key: &'static str) -> Result<Option<String>, Error> {
        let value = self.run(id, async move |replica| replica.begin().get_async("t", key).await)?;
        Ok(value.map(|value| String::from_utf8(value).unwrap()))
    }

    /// Writes enough that the log is compacted several times.
    pub(super) fn churn(&mut self, id: u64) {
        for round in 0..200 {
            self.run(id, async move |replica| put(&replica, &format!("k{}", round % 20), "v").await).unwrap();
            self.pass(SECOND / 100);
        }
    }
}

#[test]
fn a_leader_that_has_lost_its_majority_serves_only_stale_reads() {
    let mut world = three();
    let [leader, other, _] = world.roles(1);
    world.put(leader, "k", "old").unwrap();
    world.sim.partition([leader]);
    world.put(other, "k", "new").unwrap_or_else(|_| world.put(other, "k", "new").unwrap());

    let error = world.get(leader, "k").unwrap_err();
    assert!(matches!(error, Error::Unavailable(_)) && error.to_string().contains("no word from"), "{error}");
    assert!(world.put(leader, "k", "lost").is_err());
    let stale = world.run(leader, async |replica| replica.begin_stale().get_async("t", "k").await);
    assert_eq!(stale.unwrap().unwrap(), b"old");
    world.sim.heal();
    world.pass(2 * SECOND);
    assert_eq!(world.get(leader, "k").unwrap().unwrap(), "new");
}

#[test]
fn a_leader_that_can_send_but_not_receive_is_replaced() {
    let mut world = three();
    let [leader, one, two] = world.roles(1);
    [one, two].into_iter().for_each(|id| world.sim.cut(id, leader));
    world.pass(3 * SECOND);
    world.put(one, "k", "v").unwrap();
}

#[test]
fn a_node_that_was_cut_off_comes_back_without_an_election() {
    let mut world = three();
    let [leader, away, _] = world.roles(1);
    let term =
        |world: &World| running(&world.sim, leader).unwrap().consensus.applied().last.unwrap().leader_id;
    let before = term(&world);
    world.sim.partition([away]);
    world.pass(10 * SECOND);
    world.sim.heal();
    world.pass(3 * SECOND);
    world.put(away, "k", "v").unwrap();
    assert_eq!(term(&world), before);
}

/// A commit is on two of three. One of those is wiped and the other is away.
fn read_after_a_wipe_beside_a_node_that_missed_the_commit() -> (World, [u64; 3], Result<Option<String>, Error>)
{
    let mut world = three();
    let roles @ [leader, wiped, behind] = world.roles(1);
    world.sim.partition([behind]);
    world.put(leader, "k", "v").unwrap();
    world.sim.crash(leader);
    world.sim.wipe(wiped);
    world.sim.start(wiped);
    world.sim.heal();
    world.pass(5 * SECOND);
    let read = world.get(behind, "k");
    (world, roles, read)
}

#[test]
fn a_wiped_node_has_no_vote_until_it_has_caught_up() {
    let (mut world, [leader, wiped, behind], read) = read_after_a_wipe_beside_a_node_that_missed_the_commit();
    assert!(matches!(read, Err(Error::Unavailable(_))) && !world.status(wiped).votes, "{read:?}");
    world.sim.start(leader);
    world.pass(5 * SECOND);
    world.sim.crash(leader);
    world.pass(3 * SECOND);
    assert_eq!(world.get(behind, "k").unwrap().unwrap(), "v");
}

#[test]
fn a_wiped_founder_and_a_node_that_never_ran_do_not_found_the_store_again() {
    let roster = Roster { version: 0, voters: (1..=3).map(NodeId).collect() };
    let mut sim = Sim::new(3, 1..=3, move |id: NodeId| {
        Replication::new(Plan { roster: roster.clone(), bootstrap: id.0 == 2, ..Plan::default() }, tiny())
    });
    [1, 2].into_iter().for_each(|id| sim.start(id));
    let mut world = World { sim, users: Default::default() };
    world.pass(3 * SECOND);
    world.put(1, "k", "v").unwrap();

    world.sim.crash(2);
    world.sim.wipe(1);
    [1, 3].into_iter().for_each(|id| world.sim.start(id));
    world.pass(5 * SECOND);
    let error = world.get(1, "k").unwrap_err().to_string();
    assert!(
        error.contains("once all of its voters have started") && error.contains("no word from 2"),
        "{error}"
    );
}

#[test]
fn a_snapshot_installed_across_a_membership_change_brings_its_own_membership() {
    let mut world = World::new(net(1, 5, 3, tiny()));
    let [leader, one, two] = world.roles(1);
    // The leader appends a change that nobody else gets.
    world.sim.partition([leader]);
    let consensus = &running(&world.sim, leader).unwrap().consensus;
    let members = consensus.metrics(|metrics| metrics.membership_config.clone());
    let two_voters: Vec<_> =
        members.nodes().map(|(it, ())| *it).filter(|it| [leader, 4].contains(&it.node.0)).collect();
    consensus.spawn(async move |raft| drop(raft.change_membership(two_voters, true).await));
    world.pass(3 * SECOND);
    assert!(world.status(leader).voters.contains(&NodeId(4)));

    let voters = [leader, one, two, 5].map(NodeId);
    let request = Request::SetVoters(Roster { version: 1, voters: voters.into() });
    world.run(one, async move |replica| drop(replica.instance.request(request).await));
    world.pass(3 * SECOND);
    world.churn(one);
    let snapshots = std::rc::Rc::new(std::cell::Cell::new(0));
    let count = snapshots.clone();
    world
        .sim
        .tap(move |it| count.set(count.get() + u32::from(format!("{:?}", it.message).contains("Install"))));
    world.sim.heal();
    world.pass(3 * SECOND);
    assert!(snapshots.get() > 0);
    assert_eq!(world.status(leader).voters, voters.into());
    world.sim.bounce(leader);
    assert_eq!(world.status(leader).voters, voters.into());
}

#[test]
fn a_commit_whose_answer_is_lost_applies_once() {
    let mut world = three();
    let [leader, client, _] = world.roles(1);
    world.sim.cut(leader, client);
    let commit = world.start(client, async |replica| put(&replica, "k", "v").await);
    world.pass(SECOND / 20);
    assert_eq!(world.status(leader).revision, 1);
    world.sim.crash(leader);
    world.pass(4 * SECOND);
    assert!(matches!(commit.take(), Some(Ok(_))));
    assert_eq!(world.status(client).revision, 1);
}

#[test]
fn an_outcome_is_kept_for_ten_minutes_and_is_then_unknown() {
    let mut world =
        World::new(net(1, 1, 1, Tuning { failover: 60 * SECOND, timeout: 60 * SECOND, ..tiny() }));
    world.pass(60 * SECOND);
    let id = world.put(1, "k", "v").unwrap();
    let future = TransactionId { time: 1 << 20, ..id };
    assert!(!world.run(1, async move |replica| replica.has_committed_async(future).await).unwrap());
    world.pass(Duration::from_millis(600_000) - 20 * SECOND);
    assert!(world.run(1, async move |replica| replica.has_committed_async(id).await).unwrap());
    world.pass(40 * SECOND);
    let late = world.run(1, async move |replica| replica.has_committed_async(id).await);
    assert!(matches!(late, Err(Error::Unknown { .. })), "{late:?}");
    // The id that was asked about before its time doesn't hold this node up.
    world.run(1, async |replica| replica.transact_async(async |txn| txn.put("t", "k", "w")).await).unwrap();
}

#[test]
fn a_long_transaction_finishes_among_short_ones() {
    let mut world = three();
    world.start(1, async |replica| {
        loop {
            drop(put(&replica, "hot", "v").await);
        }
    });
    let tries = world.run(2, async |replica| {
        let tries = std::cell::Cell::new(0);
        let long = replica.transact_async(async |txn| {
            tries.set(tries.get() + 1);
            txn.get_async("t", "hot").await?;
            for _ in 0..30 {
                replica.instance.fresh().await?;
            }
            txn.put("t", "result", "v")
        });
        long.await.map(|()| tries.get())
    });
    assert!((5..=10).contains(&tries.unwrap()));
    world.put(3, "hot", "free").unwrap();
}

#[test]
fn a_watch_that_falls_behind_the_history_says_so() {
    let mut world = World::new(net(1, 3, 3, Tuning { history: 5000, ..tiny() }));
    world.churn(1);
    let error =
        world.run(2, async |replica| replica.watch("t", .., 0).unwrap().wait_async().await).unwrap_err();
    let WatchError::Compacted { after: 0, oldest } = error else { panic!("{error}") };
    world.sim.wipe(2);
    world.sim.start(2);
    world.pass(3 * SECOND);
    let next =
        world.run(2, async move |replica| replica.watch("t", .., oldest + 1).unwrap().wait_async().await);
    assert_eq!(next.unwrap().revision, oldest + 2);
}

#[test]
fn many_commits_share_an_entry() {
    let mut world = World::new(net(1, 3, 3, Tuning::default()));
    let index = |world: &World| running(&world.sim, 1).unwrap().consensus.applied().last.unwrap().index;
    let before = index(&world);
    let commits: Vec<_> =
        (0..64).map(|_| world.start(2, async |replica| put(&replica, "k", "v").await)).collect();
    world.pass(SECOND);
    assert!(commits.iter().all(|commit| matches!(commit.take(), Some(Ok(_)))));
    assert_eq!(index(&world) - before, 2);
}

#[test]
fn a_leader_whose_disk_hangs_is_replaced() {
    let mut world = three();
    let [leader, one, _] = world.roles(1);
    assert!(
        (1..=3)
            .map(|id| world.users.progress(id))
            .all(|it| it.available && it.caught_up && it.follows == Some(0))
    );
    world.sim.stall_disk(leader, 60 * SECOND);
    world.put(one, "k", "v").unwrap();
    world.pass(3 * SECOND);
    assert_ne!(world.roles(one)[0], leader);
    world.churn(one);
    world.pass(15 * SECOND);
    world.churn(one);
    assert!(!world.users.progress(leader).available && world.users.progress(one).available);
    world.pass(60 * SECOND);
    assert_eq!(world.status(leader).revision, 401);
    assert!(world.users.progress(leader).caught_up);
}
