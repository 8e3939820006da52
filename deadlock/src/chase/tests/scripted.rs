//! Scenes in which every message takes exactly one round.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use entente_core::{Incarnation, Input, Machine, Member, NodeId, Output, Time};

use super::world::{ALL, Owner, Sight, Style, Want, World};
use crate::chase::{EdgeChasing, Flaw, Message, Probes, Request};
use crate::{Standing, Victim};

const PERIOD: Duration = Duration::from_millis(500);

struct Stage {
    world: Rc<RefCell<World>>,
    nodes: Vec<Machine<EdgeChasing<Sight>>>,
    flying: Vec<(NodeId, NodeId, Message<Owner, Want>)>,
    now: Time,
    /// Each victim, and whether it was deadlocked at that moment.
    victims: Vec<(u64, bool)>,
}

/// Owner `n` lives on node `n`, and is younger than those before it.
fn owner(n: u64) -> Owner {
    (NodeId(n), n)
}

impl Stage {
    fn new(style: Style, nodes: u64, flaw: Option<Flaw>) -> Self {
        let world = World::new(style, nodes);
        let mut stage =
            Self { world, nodes: Vec::new(), flying: Vec::new(), now: Time::ZERO, victims: Vec::new() };
        for id in (1..=nodes).map(NodeId) {
            let probes = Probes { flaw, ..Probes::new(Victim::Youngest).period(PERIOD) };
            let protocol = EdgeChasing::new(probes, Sight(id, stage.world.clone()));
            stage.nodes.push(Machine::new(Member { id, incarnation: Incarnation(1) }, protocol));
            stage.step(id, Input::Request(Request::Members((1..=nodes).map(NodeId).collect())));
        }
        stage
    }

    fn step(&mut self, node: NodeId, input: Input<EdgeChasing<Sight>>) {
        self.nodes[node.0 as usize - 1].step(self.now, input, &mut |output| match output {
            Output::Send(to, message) => self.flying.push((node, to, message)),
            Output::Event(verdict) => {
                let mut world = self.world.borrow_mut();
                let guilty = world.deadlocked().iter().any(|stake| stake.id == verdict.wait);
                self.victims.push((verdict.deadlock.victim().1, guilty));
                world.stakes.retain(|stake| stake.id != verdict.wait);
            }
            other => panic!("{other:?}"),
        });
    }

    fn hold(&mut self, n: u64, resource: u64, units: u64) {
        let mut world = self.world.borrow_mut();
        world.ask(owner(n), resource, units, Standing::new(n));
        world.stakes.last_mut().unwrap().held = true;
    }

    fn wait(&mut self, n: u64, resource: u64, units: u64) {
        let node = self.world.borrow_mut().ask(owner(n), resource, units, Standing::new(n)).node;
        if self.world.borrow().stakes.iter().any(|stake| stake.owner == owner(n) && stake.held) {
            self.step(node, Input::Request(Request::Blocked(owner(n))));
        }
    }

    fn leave(&mut self, n: u64) {
        self.world.borrow_mut().stakes.retain(|stake| stake.owner != owner(n));
    }

    /// Delivers what is in flight, but for what is `late`.
    fn round(&mut self, late: impl Fn(u64, u64) -> bool) {
        for (from, to, message) in std::mem::take(&mut self.flying) {
            if late(from.0, to.0) {
                self.flying.push((from, to, message));
            } else {
                self.step(to, Input::Message(from, message));
            }
        }
    }

    /// Delivers until all is quiet. Returns the number of rounds before the first victim.
    fn settle(&mut self) -> usize {
        let mut rounds = 0;
        for _ in 0..1000 {
            rounds += usize::from(self.victims.is_empty());
            self.round(|_, _| false);
        }
        assert!(self.flying.is_empty());
        rounds
    }

    fn pass(&mut self, periods: usize) {
        for _ in 0..periods {
            self.now += PERIOD;
            (1..=self.nodes.len() as u64).for_each(|id| self.step(NodeId(id), Input::Tick));
            self.settle();
        }
    }

    /// Everyone holds its own lock.
    fn ring(style: Style, nodes: u64, flaw: Option<Flaw>) -> Self {
        let mut stage = Self::new(style, nodes, flaw);
        (1..=nodes).for_each(|n| stage.hold(n, n, ALL));
        stage
    }
}

#[test]
fn a_cycle_of_two_is_broken_within_five_delays_whoever_closes_it() {
    for style in [Style::Locks, Style::Transactions] {
        for (first, second) in [(1, 2), (2, 1)] {
            let mut stage = Stage::ring(style, 2, None);
            stage.wait(first, second, ALL);
            stage.settle();
            stage.wait(second, first, ALL);
            assert!(stage.settle() <= 5);
            assert_eq!(stage.victims, [(2, true)]);
        }
    }
}

#[test]
fn a_ring_that_all_close_at_once_has_one_victim_and_leaves_nothing_behind() {
    for (style, nodes) in
        [Style::Locks, Style::Transactions].into_iter().flat_map(|s| (2..=9).map(move |n| (s, n)))
    {
        let mut stage = Stage::ring(style, nodes, None);
        (1..=nodes).for_each(|n| stage.wait(n, n % nodes + 1, ALL));
        stage.settle();
        assert_eq!(stage.victims, [(nodes, true)]);
        stage.pass(3);
        (1..=nodes).for_each(|n| stage.leave(n));
        stage.pass(3);
        assert_eq!(stage.victims.len(), 1);
        assert!(stage.nodes.iter().all(|node| node.protocol().probes.is_idle() && node.deadline().is_none()));
    }
}

#[test]
fn a_wait_that_ends_while_a_probe_about_it_is_in_flight_has_no_victim() {
    for (flaw, victims) in [(None, &[][..]), (Some(Flaw::NoConfirmation), &[(3, false)])] {
        let mut stage = Stage::ring(Style::Locks, 3, flaw);
        (1..=3).for_each(|n| stage.wait(n, n % 3 + 1, ALL));
        (0..2).for_each(|_| stage.round(|_, _| false));
        stage.world.borrow_mut().stakes.retain(|stake| stake.held || stake.owner != owner(1));
        stage.settle();
        assert_eq!(stage.victims, victims);
    }
}

#[test]
fn no_victim_is_aborted_once_another_has_broken_its_cycle() {
    // 1 and 3 read what 2 wants. One cycle is 2-1-2, and the other 2-3-1-2. Node 3 hears late.
    let victims = |flaw, delayed_from| {
        let mut stage = Stage::new(Style::Locks, 3, flaw);
        [(1, 10, 1), (3, 10, 1), (2, 20, ALL), (1, 30, ALL)]
            .into_iter()
            .for_each(|(n, r, u)| stage.hold(n, r, u));
        stage.wait(1, 20, ALL);
        stage.wait(3, 30, ALL);
        stage.settle();
        // As if node 2's own probe had been lost, so that only the longer cycle is known at first.
        stage.world.borrow_mut().ask(owner(2), 10, ALL, Standing::new(2));
        let short = stage.world.borrow_mut().stakes.remove(0);
        stage.step(NodeId(3), Input::Request(Request::Blocked(owner(3))));
        (0..delayed_from).for_each(|_| stage.round(|_, _| false));
        stage.world.borrow_mut().stakes.insert(0, short);
        stage.step(NodeId(2), Input::Request(Request::Blocked(owner(2))));
        (0..10).for_each(|_| stage.round(|_, to| to == 3));
        stage.settle();
        stage.victims
    };
    let all_guilty = |flaw| (0..8).flat_map(|round| victims(flaw, round)).all(|(_, guilty)| guilty);
    assert!(all_guilty(None) && !all_guilty(Some(Flaw::NoVouching)));
    assert!((0..8).all(|round| victims(None, round).last() == Some(&(2, true))));
}

#[test]
fn one_wait_that_closes_two_cycles_has_both_broken_with_no_timer() {
    let mut stage = Stage::new(Style::Locks, 3, None);
    stage.hold(1, 10, ALL);
    for reader in [2, 3] {
        stage.hold(reader, 20, 1);
        stage.wait(reader, 10, ALL);
    }
    stage.settle();
    stage.wait(1, 20, ALL);
    stage.settle();
    stage.victims.sort_unstable();
    assert_eq!(stage.victims, [(2, true), (3, true)]);
}

#[test]
fn a_semaphore_is_deadlocked_only_once_every_holder_is() {
    let mut stage = Stage::new(Style::Locks, 3, None);
    [(1, 10, ALL), (2, 20, ALL / 2), (3, 20, ALL / 2)].into_iter().for_each(|(n, r, u)| stage.hold(n, r, u));
    stage.wait(1, 20, ALL / 2);
    stage.wait(2, 10, ALL);
    stage.pass(5);
    assert_eq!(stage.victims, []);
    stage.wait(3, 10, ALL);
    stage.pass(5);
    assert_eq!(stage.victims, [(3, true)]);
}

/// Owner 1 reads 10 and waits for 20, which 2 holds. Then 2 and the empty-handed 3 queue for 10.
fn reader_and_writer(writer_first: bool) -> Stage {
    let mut stage = Stage::new(Style::Locks, 3, None);
    stage.hold(1, 10, 1);
    stage.hold(2, 20, ALL);
    stage.wait(1, 20, ALL);
    let order = if writer_first { [(3, ALL), (2, 1)] } else { [(2, 1), (3, ALL)] };
    order.into_iter().for_each(|(n, units)| stage.wait(n, 10, units));
    stage.settle();
    stage
}

#[test]
fn a_reader_behind_a_queued_writer_is_found_with_no_timer() {
    assert_eq!(reader_and_writer(true).victims, [(3, true)]);
    assert_eq!(reader_and_writer(false).victims, []);
}

#[test]
fn the_loss_of_any_round_of_messages_is_repaired() {
    for lost in 0..6 {
        let mut stage = Stage::ring(Style::Locks, 2, None);
        (1..=2).for_each(|n| stage.wait(n, 3 - n, ALL));
        (0..lost).for_each(|_| stage.round(|_, _| false));
        stage.flying.clear();
        stage.pass(6);
        assert_eq!(stage.victims, [(2, true)]);
    }
}

#[test]
fn a_node_that_is_left_out_convicts_nobody() {
    let mut stage = Stage::ring(Style::Locks, 2, None);
    (1..=2).for_each(|n| stage.wait(n, 3 - n, ALL));
    (0..3).for_each(|_| stage.round(|_, _| false));
    stage.step(NodeId(2), Input::Request(Request::Members(vec![NodeId(2)])));
    stage.pass(5);
    assert_eq!(stage.victims, []);
    stage.step(NodeId(2), Input::Request(Request::Members(vec![NodeId(1), NodeId(2)])));
    stage.settle();
    assert_eq!(stage.victims, [(2, true)]);
}

#[test]
fn a_damaged_message_that_still_decodes_causes_no_panic() {
    let scene = |rounds| {
        let mut stage = Stage::ring(Style::Locks, 2, None);
        (1..=2).for_each(|n| stage.wait(n, 3 - n, ALL));
        (0..rounds).for_each(|_| stage.round(|_, _| false));
        stage
    };
    let mut decoded = 0;
    for (rounds, (from, to, message)) in (0..6).flat_map(|r| scene(r).flying.into_iter().map(move |m| (r, m)))
    {
        let bytes = postcard::to_stdvec(&message).unwrap();
        for (at, byte) in (0..bytes.len()).flat_map(|at| [0, 1, 2, 5, 127].map(|byte| (at, byte))) {
            let Ok(damaged) = postcard::from_bytes(&[&bytes[..at], &[byte], &bytes[at + 1..]].concat())
            else {
                continue;
            };
            let mut stage = scene(rounds);
            stage.step(to, Input::Message(from, damaged));
            stage.settle();
            decoded += 1;
        }
    }
    assert!(decoded > 1000);
}
