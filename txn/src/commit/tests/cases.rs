//! Scripted situations, many of which other systems got wrong.

use std::time::Duration;

use entente_core::{Context, Effect, Member, NodeId, PeerEvent, Protocol, Time};

use super::clients::Op;
use super::world::{Cluster, Row, World};
use super::{DATABASE, PATIENCE, config};
use crate::commit::message::{Failure, Message, Reply, Then, Work};
use crate::commit::protocol::{Config, Request, Returned, Share, TwoPhase};
use crate::commit::{Doubt, Outcome, Site};
use crate::{Attempt, Concurrency, Conflict, TransactionId};

const TRANSFER: [Op; 2] = [Op::Update((2, 0), false), Op::Update((3, 0), false)];

/// Four nodes that have met. Client 0 is on node 1, and client 1 on node 4.
fn cluster() -> (World, Cluster) {
    cluster_with(config(Concurrency::Locking))
}

fn cluster_with_a_shared_log() -> (World, Cluster) {
    cluster_with(Config { shared: true, ..config(Concurrency::Locking) })
}

fn cluster_with(config: Config) -> (World, Cluster) {
    let (mut world, mut sim) = World::new(7, 4, config);
    sim.start_all();
    for node in [1, 4] {
        let client = world.add_client(node);
        world.begin(&mut sim, client, &[Op::Sign(2), Op::Sign(3)]);
    }
    world.run_for(&mut sim, PATIENCE).unwrap();
    (world, sim)
}

fn is_prepared(world: &World, node: u64) -> bool {
    world.store(node).is_some_and(|store| !store.prepared().is_empty())
}

fn doubts(sim: &Cluster, node: u64) -> Vec<Doubt> {
    sim.protocol(node).unwrap().two_phase.in_doubt(NodeId(node)).map(|it| it.why).collect()
}

fn told(world: &World, client: usize) -> Option<&Reply> {
    let client = &world.clients[client];
    client.last.as_ref().filter(|_| client.running.is_none()).map(|last| &last.1)
}

/// Lets everything end, checks it, and says whether `id` took effect.
fn settle(world: &mut World, sim: &mut Cluster, id: TransactionId) -> bool {
    world.run_for(sim, 4 * PATIENCE).unwrap();
    assert_eq!(world.unsettled(sim), None);
    world.verdict(sim).unwrap().contains(&id)
}

/// Runs a transfer until both votes are in, while the coordinator's disk stands still for `stall`.
fn stall_the_decision(world: &mut World, sim: &mut Cluster, plan: &[Op], stall: Duration) -> TransactionId {
    sim.stall_disk(1, stall);
    let id = world.begin(sim, 0, plan);
    world.run_for(sim, PATIENCE / 4).unwrap();
    assert!(is_prepared(world, 2) && is_prepared(world, 3));
    id
}

#[test]
fn a_prepare_that_its_abort_overtook_is_refused_and_takes_no_locks() {
    let (mut participant, id) = (TwoPhase::new(config(Concurrency::Locking), []), "5.1.a".parse().unwrap());
    let (steps, then, concurrency) = (Vec::new(), Then::Prepare(Vec::new()), Concurrency::Locking);
    let prepare = Message::Work(Work { attempt: Attempt::new(id), call: 0, concurrency, steps, then });
    let (me, mut effects) = (Member { id: NodeId(2), ..id.origin }, Vec::new());
    let met = PeerEvent::Met(id.origin.incarnation);
    participant.on_peer(NodeId(1), met, &mut Context::new(me, Time::ZERO, &mut drop));
    let mut sink = |effect| effects.push(effect);
    let cx = &mut Context::new(me, Time::ZERO, &mut sink);
    participant.on_message(NodeId(1), Message::Abort(id), cx);
    participant.on_message(NodeId(1), prepare, cx);
    assert!(
        matches!(effects[..], [Effect::SendNow(_, Message::Reply { reply: Reply::Failed(_), .. })]),
        "{effects:?}"
    );
    assert!(participant.is_idle());
}

#[test]
fn a_store_keeps_what_it_read_until_an_outside_reader_has_checked_its_own() {
    let (mut coordinator, id) = (TwoPhase::new(config(Concurrency::Locking), []), "5.1.a".parse().unwrap());
    let mut asks_the_store = |request| {
        let mut asked = false;
        let mut sink = |effect| asked |= matches!(effect, Effect::SendNow(_, Message::Work(_)));
        let TransactionId { origin, .. } = id;
        coordinator.on_request(request, &mut Context::new(origin, Time::ZERO, &mut sink));
        asked
    };
    let reader = |site| Share { site, writes: false, steps: Vec::new() };
    let shares = [NodeId(2).into(), Site::Outside(DATABASE.into())].map(reader).into();
    assert!(!asks_the_store(Request::Begin(Attempt::new(id))));
    assert!(!asks_the_store(Request::Commit { id, shares, timeout: None }));
    assert!(asks_the_store(Request::Outside(DATABASE.into(), Returned::Reply(id, Reply::ReadOnly))));
}

#[test]
fn recovery_leaves_alone_a_branch_whose_coordinator_is_still_deciding() {
    let (mut world, mut sim) = cluster();
    let id =
        stall_the_decision(&mut world, &mut sim, &[&TRANSFER[..], &[Op::Database]].concat(), 6 * PATIENCE);
    sim.crash(2);
    world.run_for(&mut sim, PATIENCE).unwrap();
    sim.start(2);
    world.run_for(&mut sim, 4 * PATIENCE).unwrap();
    assert_eq!((doubts(&sim, 2)[0], world.database[&id]), (Doubt::Undecided, Row::Prepared));
    assert!(settle(&mut world, &mut sim, id));
}

#[test]
fn nodes_that_share_a_log_leave_alone_the_outside_branch_of_a_coordinator_that_is_still_deciding() {
    let (mut world, mut sim) = cluster_with_a_shared_log();
    let mut reader = world.store(2).unwrap().begin();
    crate::Operations::get(&mut reader, "cells", [0]).unwrap();
    let id = world.begin(&mut sim, 0, &[Op::Update((2, 0), false), Op::Database]);
    world.run_for(&mut sim, 6 * PATIENCE).unwrap();
    assert_eq!((world.database.get(&id), doubts(&sim, 4)), (Some(&Row::Prepared), Vec::new()));
    drop(reader);
    assert!(settle(&mut world, &mut sim, id));
}

#[test]
fn a_prepare_that_lands_after_its_coordinator_gave_up_or_restarted_is_rolled_back() {
    for restarts in [false, true] {
        let (mut world, mut sim) = cluster();
        (world.database_delay, world.clients[0].timeout) = (4 * PATIENCE, Some(PATIENCE / 8));
        sim.hold(1, 2);
        let id = world.begin(&mut sim, 0, &[Op::Sign(2), Op::Database]);
        world.run_for(&mut sim, PATIENCE / 16).unwrap();
        world.database_delay = Duration::from_millis(1);
        if restarts {
            sim.crash(1);
            world.run_for(&mut sim, Duration::ZERO).unwrap();
        }
        world.run_for(&mut sim, PATIENCE / 8).unwrap();
        assert!(!is_prepared(&world, 2) && world.database.get(&id) != Some(&Row::Prepared));
        sim.heal();
        if restarts {
            world.run_until(&mut sim, |world, _| is_prepared(world, 2));
            sim.start(1);
        }
        world.run_until(&mut sim, |world, _| world.database.get(&id) == Some(&Row::Prepared));
        assert!(!settle(&mut world, &mut sim, id));
    }
}

#[test]
fn a_commit_whose_connection_drops_is_unknown_and_can_be_asked_about() {
    for (from, to, commits) in [(2, 1, true), (1, 2, false)] {
        let (mut world, mut sim) = cluster();
        sim.cut(from, to);
        let id = world.begin(&mut sim, 0, &[Op::Sign(2)]);
        world.run_for(&mut sim, 2 * PATIENCE).unwrap();
        assert!(matches!(told(&world, 0), Some(Reply::Unknown(_))), "{:?}", told(&world, 0));
        [1, 2].into_iter().for_each(|node| sim.crash(node));
        world.run_for(&mut sim, PATIENCE).unwrap();
        sim.heal();
        sim.start_all();
        sim.request(4, Request::Ask(id));
        assert_eq!(settle(&mut world, &mut sim, id), commits);
        assert_eq!(world.judge.files[&id].said, Some(Some(commits).into()));
    }
}

#[test]
fn a_participant_in_doubt_keeps_its_locks_across_a_restart_and_never_guesses() {
    let (mut world, mut sim) = cluster();
    let id = stall_the_decision(&mut world, &mut sim, &TRANSFER, PATIENCE);
    [1, 2].into_iter().for_each(|node| sim.crash(node));
    world.run_for(&mut sim, PATIENCE).unwrap();
    sim.start(2);
    world.run_for(&mut sim, PATIENCE).unwrap();
    let reader = world.begin(&mut sim, 1, &[Op::Read((2, 0))]);
    world.run_for(&mut sim, 20 * PATIENCE).unwrap();
    assert_eq!([2, 3].map(|node| doubts(&sim, node)), [[Doubt::CoordinatorSilent]; 2]);
    assert_eq!(world.store(2).unwrap().waits()[0].blockers[0].id, id);
    sim.start(1);
    assert!(settle(&mut world, &mut sim, reader));
}

#[test]
fn a_participant_learns_of_a_commit_from_another_when_the_coordinator_is_gone() {
    let (mut world, mut sim) = cluster();
    let id = stall_the_decision(&mut world, &mut sim, &TRANSFER, PATIENCE / 2);
    sim.cut(1, 3);
    world.run_until(&mut sim, |world, _| !is_prepared(world, 2));
    sim.crash(1);
    assert!(settle(&mut world, &mut sim, id));
}

#[test]
fn a_participant_that_has_not_voted_lets_the_others_abort() {
    let (mut world, mut sim) = cluster();
    let id = world.begin(&mut sim, 0, &TRANSFER);
    world.run_until(&mut sim, |world, _| !world.judge.files[&id].sites.is_empty());
    world.run_until(&mut sim, |world, _| is_prepared(world, 2) || is_prepared(world, 3));
    let unvoted = if is_prepared(&world, 2) { 3 } else { 2 };
    // Its prepare waits for ever, behind a reader that came first.
    assert!(!is_prepared(&world, unvoted));
    let mut reader = world.store(unvoted).unwrap().begin();
    crate::Operations::get(&mut reader, "cells", [0]).unwrap();
    sim.crash(1);
    world.run_for(&mut sim, 3 * PATIENCE).unwrap();
    drop(reader);
    assert!(!settle(&mut world, &mut sim, id));
}

#[test]
fn a_coordinator_that_vanishes_before_prepare_frees_its_locks_within_its_patience() {
    let (mut world, mut sim) = cluster();
    sim.cut(1, 3);
    world.begin(&mut sim, 0, &[Op::Update((2, 0), true), Op::Read((3, 0))]);
    world.run_for(&mut sim, PATIENCE / 8).unwrap();
    sim.crash(1);
    world.begin(&mut sim, 1, &[Op::Update((2, 0), true)]);
    world.run_for(&mut sim, PATIENCE / 2).unwrap();
    assert_eq!(told(&world, 1), None);
    world.run_for(&mut sim, PATIENCE).unwrap();
    assert_eq!(told(&world, 1), Some(&Reply::Committed));
}

#[test]
fn a_wiped_coordinator_presumes_nothing_and_an_operator_can_force_the_outcome() {
    let (mut world, mut sim) = cluster();
    let id = stall_the_decision(&mut world, &mut sim, &TRANSFER, PATIENCE / 2);
    [2, 3].into_iter().for_each(|node| sim.cut(1, node));
    world.run_until(&mut sim, |world, _| told(world, 0).is_some());
    sim.wipe(1);
    world.run_for(&mut sim, Duration::ZERO).unwrap();
    sim.heal();
    sim.start(1);
    sim.request(4, Request::Ask(id));
    world.run_for(&mut sim, 10 * PATIENCE).unwrap();
    assert_eq!([2, 3].map(|node| doubts(&sim, node)), [[Doubt::NoRecord]; 2]);
    assert_eq!(world.judge.files[&id].said, Some(Outcome::Committed));
    [2, 3].into_iter().for_each(|node| sim.request(node, Request::Force(id, true)));
    assert!(settle(&mut world, &mut sim, id));
}

#[test]
fn a_coordinator_that_cannot_reach_the_shared_log_holds_up_nobody() {
    let (mut world, mut sim) = cluster_with_a_shared_log();
    world.logless.insert(NodeId(1));
    let stalled = world.begin(&mut sim, 0, &TRANSFER);
    world.run_for(&mut sim, PATIENCE).unwrap();
    assert!(matches!(told(&world, 0), Some(Reply::Unknown(_))), "{:?}", told(&world, 0));
    assert!(!is_prepared(&world, 2) && !is_prepared(&world, 3));

    world.begin(&mut sim, 0, &TRANSFER);
    world.run_for(&mut sim, PATIENCE / 4).unwrap();
    assert!(matches!(told(&world, 0), Some(Reply::Failed(Failure::Unavailable(_)))), "{:?}", told(&world, 0));

    world.logless.clear();
    assert!(!settle(&mut world, &mut sim, stalled));
    let next = world.begin(&mut sim, 0, &TRANSFER);
    assert!(settle(&mut world, &mut sim, next));
}

#[test]
fn a_deadlock_over_four_nodes_has_one_victim_which_is_shown_the_cycle() {
    let (mut world, mut sim) = cluster();
    // Each is coordinated by a node at which it neither holds nor waits.
    for node in 1..=4 {
        let (client, pause) = (world.add_client((node + 1) % 4 + 1), [Op::Read((node, 9)); 8]);
        let plan = [&[Op::Update((node, 0), true)], &pause[..], &[Op::Update((node % 4 + 1, 0), true)]];
        world.begin(&mut sim, client, &plan.concat());
    }
    world.run_for(&mut sim, PATIENCE).unwrap();
    let lost: Vec<_> =
        (2..6).map(|client| told(&world, client)).filter(|it| *it != Some(&Reply::Committed)).collect();
    let [Some(Reply::Failed(Failure::Conflict(conflict)))] = lost[..] else { panic!("{lost:?}") };
    let Conflict::Deadlock(crate::Reason::Deadlock(cycle)) = &**conflict else { panic!("{conflict}") };
    assert_eq!(cycle.waits().len(), 4);
}

#[test]
fn the_report_of_a_wrongly_forced_abort_outlasts_a_power_cut() {
    let (mut world, mut sim) = cluster();
    let id = stall_the_decision(&mut world, &mut sim, &TRANSFER, PATIENCE / 2);
    sim.request(2, Request::Force(id, false));
    world.run_for(&mut sim, PATIENCE / 8).unwrap();
    // The commit arrives while node 2 can't sync its report.
    sim.stall_disk(2, 2 * PATIENCE);
    world.run_for(&mut sim, PATIENCE).unwrap();
    let listed = |sim: &Cluster| sim.protocol(2).unwrap().two_phase.heuristic_outcomes().len();
    assert_eq!(listed(&sim), 1);
    sim.crash(2);
    world.run_for(&mut sim, Duration::ZERO).unwrap();
    sim.start(2);
    world.run_for(&mut sim, 4 * PATIENCE).unwrap();
    assert_eq!(listed(&sim), 1);
}
