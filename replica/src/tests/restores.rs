//! Restores, and watches whose revision is from another history.

use std::time::{Duration, SystemTime};

use entente_core::{FencingToken, NodeId};
use entente_sim::Sim;

use super::world::{SECOND, World, net, running, tiny};
use crate::limits::Tuning;
use crate::protocol::{Plan, Replication};
use crate::restore::Restore;
use crate::state::Roster;
use crate::{Backup, Change, EPOCH_MARGIN, WatchError};

/// So many seconds into the year 2030.
pub(super) fn at(seconds: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_893_456_000 + seconds)
}

/// Three voters that are given `backup`, each with the wall clock that `clock` gives for its id.
fn restore_with(seed: u64, backup: &Backup, clock: impl Fn(u64) -> SystemTime + 'static) -> World {
    let (roster, backup) = (Roster { version: 0, voters: (1..=3).map(NodeId).collect() }, backup.clone());
    World::new(Sim::new(seed, 1..=3, move |id: NodeId| {
        let restore = Some(Restore::new(backup.clone(), clock(id.0)));
        Replication::new(Plan { roster: roster.clone(), restore, ..Plan::default() }, tiny())
    }))
}

fn restore(seed: u64, backup: &Backup, time: SystemTime) -> World {
    restore_with(seed, backup, move |_| time)
}

impl World {
    /// Commits so many writes, and gives the revision that the last one made.
    fn write(&mut self, count: usize) -> u64 {
        (0..count).for_each(|_| _ = self.put(1, "k", "v").unwrap());
        self.run(1, async |replica| replica.begin().revision_async().await).unwrap()
    }

    fn backup(&mut self) -> Backup {
        self.run(1, async |replica| replica.backup_async().await).unwrap()
    }

    /// The first thing that a watch from `after` gives, unless it is still waiting after a while.
    fn resume(&mut self, id: u64, after: u64) -> Option<Result<Change, WatchError>> {
        let first = self.start(id, async move |replica| replica.watch("t", .., after)?.wait_async().await);
        self.pass(SECOND);
        first.take()
    }

    #[track_caller]
    fn assert_refuses(&mut self, after: u64) {
        for id in 1..=3 {
            match self.resume(id, after) {
                Some(Err(error @ WatchError::Compacted { .. })) => {
                    assert!(error.to_string().contains("read the range again"), "{error}");
                }
                other => panic!("a watch from {after} on node {id} gave {other:?}"),
            }
        }
    }

    #[track_caller]
    fn assert_resumes(&mut self, after: u64, next: u64) {
        for id in 1..=3 {
            assert_eq!(self.resume(id, after).unwrap().unwrap().revision, next);
        }
    }
}

/// A store that was backed up at revision 1, and went on to 21.
fn original() -> (World, Backup) {
    let mut world = World::new(net(1, 3, 3, tiny()));
    assert_eq!(world.write(1), 1);
    let backup = world.backup();
    assert_eq!(world.write(20), 21);
    (world, backup)
}

#[test]
fn a_watch_from_before_a_restore_is_refused_after_more_writes_restarts_and_snapshots() {
    let mut world = restore(2, &original().1, at(0));
    let own = world.write(30);
    world.assert_refuses(21);

    world.churn(1);
    world.sim.wipe(2);
    world.sim.start(2);
    world.pass(3 * SECOND);
    (1..=3).for_each(|id| world.sim.bounce(id));
    world.pass(3 * SECOND);
    world.assert_refuses(21);
    world.assert_resumes(own, own + 1);
}

#[test]
fn a_watch_from_before_a_restore_is_refused_before_any_write() {
    restore(2, &original().1, at(0)).assert_refuses(21);
}

#[test]
fn a_watch_from_the_backups_own_revision_misses_nothing() {
    let backup = original().1;
    let mut world = restore(2, &backup, at(0));
    let first = world.write(1);
    world.churn(1);
    (1..=3).for_each(|id| world.sim.bounce(id));
    world.pass(3 * SECOND);
    world.assert_resumes(backup.revision(), first);
    world.assert_refuses(backup.revision() - 1);
}

#[test]
fn a_watch_from_the_backups_own_revision_is_refused_once_the_history_is_trimmed() {
    let (roster, backup) = (Roster { version: 0, voters: (1..=3).map(NodeId).collect() }, original().1);
    let plan = Plan { roster, restore: Some(Restore::new(backup, at(0))), ..Plan::default() };
    let tuning = Tuning { history: 5000, ..tiny() };
    let mut world = World::new(Sim::new(2, 1..=3, move |_| Replication::new(plan.clone(), tuning)));
    world.write(30);
    world.assert_refuses(1);
}

/// The token floor shows that the backup's store was restored too, and its low revision that this was in format 1.
#[test]
fn a_watch_from_the_backups_own_revision_is_refused_if_another_history_had_it_too() {
    let floor = FencingToken::new(2 * EPOCH_MARGIN + 2, 0).unwrap().get();
    let mut world = restore(2, &original().1.with_token_floor(floor), at(0));
    world.write(1);
    world.assert_refuses(1);
}

#[test]
fn two_restores_of_one_backup_at_the_same_moment_refuse_each_others_watches() {
    let backup = original().1;
    let [mut first, mut second] = [2, 3].map(|seed| restore(seed, &backup, at(0)));
    let cursors = [first.write(5), second.write(10)];
    _ = (first.write(30), second.write(30));
    second.assert_refuses(cursors[0]);
    first.assert_refuses(cursors[1]);
}

#[test]
fn a_watch_from_the_restored_store_is_refused_by_the_original() {
    let (mut original, backup) = original();
    original.assert_refuses(restore(2, &backup, at(0)).write(5));
}

#[test]
fn each_store_in_a_chain_of_restores_refuses_the_watches_of_all_the_others() {
    let (original, mut backup) = original();
    let mut chain = vec![(original, 21)];
    for seed in 2..6 {
        let mut world = restore(seed, &backup, at(0));
        world.write(3);
        backup = world.backup();
        let cursor = world.write(3);
        assert!(cursor > chain.last().unwrap().1);
        world.write(30);
        chain.push((world, cursor));
    }
    let cursors: Vec<_> = chain.iter().map(|(_, cursor)| *cursor).collect();
    for (world, own) in &mut chain {
        cursors.iter().filter(|cursor| *cursor != own).for_each(|cursor| world.assert_refuses(*cursor));
    }
}

#[test]
fn a_second_restore_three_minutes_later_has_higher_revisions() {
    let mut backup = original().1;
    for link in 0..4 {
        let mut first = restore(2 * link, &backup, at(59));
        let mut second = restore(2 * link + 1, &backup, at(59 + 180));
        assert!(second.write(0) > first.write(30), "at link {link} of the chain");
        backup = first.backup();
    }
}

#[test]
fn a_watch_from_a_revision_that_was_never_reached_is_refused_and_stays_so() {
    let (mut world, _) = original();
    world.assert_refuses(22);
    world.assert_refuses(u64::MAX);

    // It is checked when it is made, and not when it is first waited for.
    let mut watch = world.run(2, async |replica| replica.watch("t", .., 25)).unwrap();
    world.pass(SECOND);
    world.write(10);
    let outcomes = world.run(2, async move |_| [watch.wait_async().await, watch.wait_async().await]);
    assert!(outcomes.iter().all(|it| matches!(it, Err(WatchError::Compacted { .. }))), "{outcomes:?}");
}

#[test]
fn a_watch_that_is_ahead_of_a_lagging_copy_waits_for_it() {
    let (mut world, _) = original();
    let [leader, behind, _] = world.roles(1);
    world.sim.partition([behind]);
    (0..3).for_each(|_| _ = world.put(leader, "k", "v").unwrap());
    let [valid, invalid] = [23, 25].map(|after| {
        world.start(behind, async move |replica| replica.watch("t", .., after)?.wait_async().await)
    });
    world.pass(10 * tiny().timeout);
    assert!(valid.borrow().is_none() && invalid.borrow().is_none());

    world.sim.heal();
    world.pass(5 * SECOND);
    assert_eq!(valid.take().unwrap().unwrap().revision, 24);
    assert!(matches!(invalid.take(), Some(Err(WatchError::Compacted { after: 25, .. }))));
}

#[test]
fn voters_whose_clocks_differ_a_little_restore_one_store() {
    let mut world = restore_with(2, &original().1, |id| at(45 * id));
    let revision = world.write(1);
    world.pass(SECOND);
    assert!((1..=3).all(|id| world.status(id).revision == revision));
}

#[test]
fn a_voter_whose_clock_is_far_from_the_others_holds_up_the_restore_and_is_named() {
    for wrong in 1..=3 {
        let world = restore_with(2, &original().1, move |id| at(if id == wrong { 86_400 } else { 0 }));
        let status = world.status(wrong % 3 + 1);
        assert!(!status.founded, "{status}");
        assert!(status.to_string().ends_with(&format!("that of {wrong}")), "{status}");
        assert!((1..=3).all(|id| running(&world.sim, id).unwrap().consensus.log().is_blank()));
    }
}
