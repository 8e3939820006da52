//! Shards.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use entente::{Error, NodeId};
use entente_sim::{Cluster, cluster, now, sleep, timeout};
use futures_util::future::select_all;

use super::roles;
use crate::plan::LEASE;

/// Who was last given each shard, and how many have been given in all.
#[derive(Default)]
struct Grants(RefCell<(BTreeMap<u32, u64>, usize)>);

impl Grants {
    /// Has a machine take part in 60 shards, and hand each over as soon as it is asked.
    fn take_part(self: &Rc<Self>, cluster: &Cluster, id: u64) {
        let (grants, on) = (self.clone(), cluster.clone());
        cluster.spawn(id, async move |node| {
            let mut shards = node.shards("jobs", 60).unwrap();
            while let Ok(shard) = shards.wait_async().await {
                let (holders, count) = &mut *grants.0.borrow_mut();
                *count += 1;
                holders.insert(shard.index(), id);
                on.spawn(id, async move |_| shard.wait_for_hand_over_async().await);
            }
        });
    }

    /// How many shards each of `ids` has, and how many have moved since the last call.
    fn take<const N: usize>(&self, ids: [u64; N]) -> ([usize; N], usize) {
        let (holders, count) = &mut *self.0.borrow_mut();
        (ids.map(|id| holders.values().filter(|it| **it == id).count()), std::mem::take(count))
    }
}

#[test]
fn only_the_shards_that_must_move_do_and_a_dead_holders_pass_on_after_a_lease() {
    cluster(3).clients(5).check(10, async |cluster| {
        let ([leader, second, _], grants) = (roles(&cluster).await, Rc::<Grants>::default());
        [second.0, 101, 102].into_iter().for_each(|id| grants.take_part(&cluster, id));
        sleep(3 * LEASE).await;
        assert_eq!(grants.take([second.0, 101, 102]).0, [20; 3]);

        grants.take_part(&cluster, 103);
        sleep(3 * LEASE).await;
        assert_eq!(grants.take([second.0, 101, 102, 103]), ([15; 4], 15));

        cluster.crash(leader);
        sleep(4 * LEASE).await;
        assert_eq!(grants.take([second.0, 101, 102, 103]), ([15; 4], 0));

        cluster.crash(101);
        sleep(LEASE.mul_f32(1.25)).await;
        assert_eq!(grants.take([second.0, 102, 103]), ([20; 3], 15));

        // One that keeps crashing takes nothing from the others.
        for _ in 0..5 {
            grants.take_part(&cluster, 104);
            sleep(LEASE).await;
            cluster.bounce(104)?;
        }
        assert_eq!(grants.take([second.0, 102, 103]), ([20; 3], 0));

        cluster.shutdown(102).await;
        sleep(LEASE / 10).await;
        assert_eq!(grants.take([second.0, 103]), ([30; 2], 20));
        Ok(())
    });
}

#[test]
fn a_holder_finishes_its_work_first_and_one_that_takes_too_long_loses_the_shard() {
    cluster(3).clients(2).check(5, async |cluster| {
        let mut old = cluster.node(101).shards("jobs", 4)?.hand_over_within(5 * LEASE);
        let mut held = Vec::new();
        for _ in 0..4 {
            held.push(old.wait_async().await?);
        }
        held.sort_by_key(|shard| shard.index());
        let mut new = cluster.node(102).shards("jobs", 4)?;
        held[3].wait_for_hand_over_async().await;
        let asked = now();
        assert!(timeout(4 * LEASE, new.wait_async()).await.is_err());
        assert_eq!(Vec::from_iter(held.iter().map(|it| it.should_hand_over())), [false, false, true, true]);
        assert!(held.iter().all(|shard| shard.is_valid()));

        let finished = held.pop().unwrap().token();
        let next = timeout(LEASE / 10, new.wait_async()).await??;
        assert!(next.index() == 3 && next.token() > finished);
        let taken = new.wait_async().await?;
        assert!(taken.index() == 2 && taken.token() > held[2].token() && !held[2].is_valid());
        assert!((now() - asked).abs_diff(5 * LEASE) < LEASE / 10);

        sleep(LEASE / 10).await;
        let id = |machine: u64| cluster.node(machine).id();
        assert_eq!(
            old.holders(),
            BTreeMap::<NodeId, _>::from([(id(101), vec![0, 1]), (id(102), vec![2, 3])])
        );

        // A shard that is dropped unasked comes back, and leaving asks for the rest.
        let dropped = held.remove(0).token();
        assert!(old.wait_async().await?.token() > dropped);
        let leaving = cluster.spawn_outside(old.leave_async());
        held[0].wait_for_hand_over_async().await;
        drop(held);
        leaving.await;
        assert_eq!(
            BTreeSet::from([new.wait_async().await?, new.wait_async().await?].map(|it| it.index())),
            [0, 1].into()
        );
        Ok(())
    });
}

#[test]
fn of_two_who_disagree_about_the_count_one_is_told_and_holds_nothing() {
    cluster(3).clients(2).check(20, async |cluster| {
        if entente_sim::rng().chance(0.8) {
            cluster.ready().await;
        }
        let mut sets = [cluster.node(101).shards("jobs", 64)?, cluster.node(102).shards("jobs", 128)?];
        match [sets[0].wait_async().await, sets[1].wait_async().await] {
            [Ok(_), Err(error @ Error::ShardCount { ours: 128, theirs: 64, .. })]
            | [Err(error @ Error::ShardCount { ours: 64, theirs: 128, .. }), Ok(_)] => {
                assert!(error.to_string().contains("to change the count"));
            }
            other => panic!("{other:?}"),
        }
        Ok(())
    });
}

#[test]
fn one_with_a_wrong_count_stops_no_other_and_nor_do_the_dead() {
    cluster(3).clients(4).check(5, async |cluster| {
        cluster.ready().await;
        let mut sets = Vec::new();
        for (id, count) in [(101, 64), (102, 128), (103, 64)] {
            sets.push(cluster.node(id).shards("jobs", count)?);
            sleep(entente_sim::rng().span(LEASE / 1000..=LEASE / 200)).await;
        }
        // The losers don't stay in the way while they wait to see whether the winner is alive.
        let first = select_all(sets.iter_mut().map(|set| Box::pin(set.wait_async())));
        drop(timeout(LEASE / 2, first).await?.0?);
        let mut outcomes = Vec::new();
        for set in &mut sets {
            outcomes.push(set.wait_async().await.is_ok());
        }
        assert!(outcomes == [true, false, true] || outcomes == [false, true, false], "{outcomes:?}");

        (101..=103).for_each(|id| cluster.crash(id));
        drop(cluster.node(104).shards("jobs", 256)?.wait_async().await?);
        Ok(())
    });
}
