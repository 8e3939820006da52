//! Wiped and diskless nodes, and changes of voters.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;

use entente::replica::internal::ReplicaControl;
use entente::txn::Error;
use entente::{NodeId, Operations};
use entente_sim::{Faults, Machine, sleep};

use crate::script::{SECOND, Script, put, replicated};

fn nodes(ids: impl IntoIterator<Item = u64>) -> BTreeSet<NodeId> {
    ids.into_iter().map(NodeId).collect()
}

/// A commit is on two of three nodes. One of those is wiped, and the other is away.
#[test]
fn a_wiped_node_has_no_vote_until_it_has_caught_up() {
    replicated(3).check(2, async |cluster| {
        let [leader, wiped, behind] = cluster.roles().await;
        cluster.partition([behind]);
        cluster.put(leader, "k", "v").await?;
        cluster.crash(leader);
        cluster.wipe(wiped);
        cluster.start(wiped)?;
        cluster.heal();
        sleep(5 * SECOND).await;
        let read = cluster.get(behind, "k").await;
        assert!(matches!(read, Err(Error::Unavailable(_))) && !cluster.store_status(wiped).votes, "{read:?}");

        cluster.start(leader)?;
        sleep(8 * SECOND).await;
        cluster.crash(leader);
        sleep(3 * SECOND).await;
        assert_eq!(cluster.get(behind, "k").await?.unwrap(), "v");
        Ok(())
    });
}

#[test]
fn a_wiped_founder_and_a_node_that_never_ran_do_not_found_the_store_again() {
    replicated(0).check(1, async |cluster| {
        for id in 1..=3 {
            cluster.add(id, Machine::founder(1..=3).configure(move |node| node.bootstrap(id == 2)));
        }
        cluster.start(1).and(cluster.start(2))?;
        sleep(8 * SECOND).await;
        cluster.put(1, "k", "v").await?;

        cluster.crash(2);
        cluster.wipe(1);
        cluster.start(1).and(cluster.start(3))?;
        sleep(8 * SECOND).await;
        let error = cluster.get(1, "k").await.unwrap_err().to_string();
        assert!(
            error.contains("once all of its voters have started") && error.contains("no word from 2"),
            "{error}"
        );
        Ok(())
    });
}

/// The views would refuse this roster, so it is given to the store directly.
#[test]
fn the_store_makes_no_voter_of_a_diskless_node_even_if_its_roster_names_one() {
    replicated(3).check(1, async |cluster| {
        let [leader, ..] = cluster.roles().await;
        cluster.add(4, Machine::joiner().diskless());
        cluster.start(4)?;
        cluster.ready().await;
        ReplicaControl::of(&cluster.replica(leader)).set_voters(1000, nodes(1..=4));
        sleep(5 * SECOND).await;
        cluster.put(4, "k", "v").await?;
        let status = cluster.store_status(leader);
        assert_eq!((status.voters, status.learners), (nodes(1..=3), nodes([4])));
        Ok(())
    });
}

#[test]
fn a_snapshot_that_is_installed_over_an_uncommitted_change_of_members_brings_its_own() {
    replicated(3).check(2, async |cluster| {
        let [leader, one, _] = cluster.roles().await;
        cluster.join(4).and(cluster.join(5))?;
        cluster.ready().await;
        cluster.crash(4);
        sleep(2 * SECOND).await;
        ReplicaControl::of(&cluster.replica(leader)).set_voters(1000, nodes(1..=4));
        sleep(SECOND).await;

        // Node 4 comes back just as the leader is cut off, so no voter gets the entry that gives it a vote.
        cluster.partition([leader, 4]);
        cluster.start(4)?;
        sleep(3 * SECOND).await;
        assert_eq!(cluster.store_status(leader).voters, nodes(1..=4));
        cluster.crash(4);

        ReplicaControl::of(&cluster.replica(one)).set_voters(1001, nodes([1, 2, 3, 5]));
        sleep(3 * SECOND).await;
        cluster.churn(one).await;
        cluster.heal();
        sleep(3 * SECOND).await;
        assert_eq!(cluster.store_status(leader).voters, nodes([1, 2, 3, 5]));
        cluster.bounce(leader)?;
        assert_eq!(cluster.store_status(leader).voters, nodes([1, 2, 3, 5]));
        Ok(())
    });
}

#[test]
fn three_voters_become_five_and_then_three_others_under_faults_with_no_lost_commit() {
    replicated(3).check(2, async |cluster| {
        cluster.ready().await;
        (4..=8).try_for_each(|id| cluster.join(id).map(drop))?;
        let (next, committed) = (Rc::new(Cell::new(0)), Rc::new(RefCell::new(Vec::new())));
        let noted = committed.clone();
        cluster.serve(async move |node| {
            while let Ok(replica) = node.replica() {
                let key = next.replace(next.get() + 1).to_string();
                if put(replica, &key, "v").await.is_ok() {
                    noted.borrow_mut().push(key);
                }
                sleep(SECOND).await;
            }
        });
        let target = cluster.clone();
        let faults = cluster.spawn_outside(async move { target.inject(&Faults::all(SECOND)).await });

        let changes = [(0, 4), (0, 5), (1, 6), (2, 7), (3, 8), (4, 0), (5, 0)];
        for (old, new) in changes {
            loop {
                let change = cluster.spawn(8, async move |node| match (old, new) {
                    (0, _) => node.add_voter_async(new).await,
                    (_, 0) => node.remove_node_async(old).await,
                    _ => node.replace_voter_async(old, new).await,
                });
                if let Some(Ok(())) = change.await {
                    break;
                }
                sleep(SECOND / 2).await;
            }
        }
        faults.await;
        (1..=5).for_each(|id| drop(cluster.remove(id)));
        cluster.ready().await;

        let keys = committed.take();
        let rows = cluster.replica(6).begin().scan_async("t", ..).await?;
        let lost: Vec<_> = keys.iter().filter(|key| rows.iter().all(|row| row.0 != key.as_bytes())).collect();
        assert!(lost.is_empty() && keys.len() > 10, "of {} commits, {lost:?} are lost", keys.len());
        assert_eq!(cluster.store_status(6).voters, nodes(6..=8));
        Ok(())
    });
}

/// The wiped node's vote still belongs to its old disk, so it and one other are no majority of two.
#[test]
fn a_voter_is_not_removed_from_beside_a_wiped_one_that_is_yet_to_catch_up() {
    replicated(3).check(1, async |cluster| {
        let [leader, wiped, leaving] = cluster.roles().await;
        cluster.put(leader, "k", "v").await?;
        cluster.wipe(wiped);
        // The views would wait for it, so the roster is given to the store directly.
        sleep(2 * SECOND).await;
        ReplicaControl::of(cluster.node(leader).replica()?).set_voters(9, nodes([leader, wiped]));
        sleep(2 * SECOND).await;
        cluster.put(leader, "k", "w").await?;

        cluster.start(wiped)?;
        sleep(8 * SECOND).await;
        assert!(!cluster.store_status(leader).voters.contains(&NodeId(leaving)));
        assert_eq!(cluster.get(wiped, "k").await?.unwrap(), "w");
        Ok(())
    });
}

#[test]
fn a_call_on_the_copy_of_a_node_that_has_crashed_fails() {
    replicated(3).check(1, async |cluster| {
        cluster.ready().await;
        let copy = cluster.node(1).replica()?.clone();
        cluster.crash(1);
        assert!(copy.read_async(async |txn| txn.get_async("t", "k").await).await.is_err());
        Ok(())
    });
}

#[test]
fn stray_directories_that_are_started_in_turn_stop_no_diskless_worker() {
    replicated(3).check(1, async |cluster| {
        cluster.ready().await;
        let strays = [1, 2, 3].map(|id| (id, cluster.remove(id)));
        for id in 1..=3 {
            cluster.add(id, Machine::founder(1..=3));
            cluster.start(id)?;
        }
        cluster.add(4, Machine::joiner().diskless());
        cluster.start(4)?;
        cluster.ready().await;

        for (id, stray) in strays.into_iter().take(2) {
            drop(cluster.remove(id));
            cluster.add(id, stray);
            cluster.start(id)?;
            sleep(SECOND / 4).await;
            cluster.crash(id);
        }
        assert!(cluster.stopped(4).is_none(), "{}", cluster.status());
        Ok(())
    });
}

#[test]
fn a_second_voter_can_be_wiped_as_soon_as_the_first_says_that_it_votes() {
    replicated(3).check(2, async |cluster| {
        let [leader, first, second] = cluster.roles().await;
        cluster.put(leader, "k", "v").await?;
        cluster.slow_disk(second, SECOND / 10..=SECOND / 5);
        for wiped in [first, second] {
            cluster.wipe(wiped);
            cluster.start(wiped)?;
            while !cluster.store_status(wiped).votes {
                sleep(SECOND / 1000).await;
            }
        }
        assert_eq!(cluster.get(second, "k").await?.unwrap(), "v");
        Ok(())
    });
}
