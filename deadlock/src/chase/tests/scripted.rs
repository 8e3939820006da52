//! Scripted schedules in which every message takes exactly one round.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use entente_core::internal::{Input, Machine, Output};
use entente_core::{Incarnation, Member, NodeId, Time};

use super::world::{ALL, NodeHost, Owner, Style, Want, World};
use crate::chase::{EdgeChasing, Message, Probes, Request};
use crate::{Standing, Victim};

const PERIOD: Duration = Duration::from_millis(500);

struct Script {
    world: Rc<RefCell<World>>,
    nodes: Vec<Machine<EdgeChasing<NodeHost>>>,
    flying: Vec<(NodeId, NodeId, Message<Owner, Want>)>,
    now: Time,
    /// Each victim, and whether it was deadlocked at that moment.
    victims: Vec<(u64, bool)>,
}

/// Owner `n` lives on node `n`, and is younger than those before it.
fn owner(n: u64) -> Owner {
    (NodeId(n), n)
}

impl Script {
    fn new(style: Style, nodes: u64) -> Self {
        let world = World::new(style, nodes);
        let mut script =
            Self { world, nodes: Vec::new(), flying: Vec::new(), now: Time::ZERO, victims: Vec::new() };
        for id in (1..=nodes).map(NodeId) {
            let probes = Probes::new(Victim::Youngest).period(PERIOD);
            let protocol = EdgeChasing::new(probes, NodeHost(id, script.world.clone()));
            script.nodes.push(Machine::new(Member { id, incarnation: Incarnation(1) }, protocol));
            script.step(id, Input::Request(Request::Members((1..=nodes).map(NodeId).collect())));
        }
        script
    }

    fn step(&mut self, node: NodeId, input: Input<EdgeChasing<NodeHost>>) {
        self.nodes[node.0 as usize - 1].step(self.now, input, &mut |output| match output {
            Output::Send(to, message) => self.flying.push((node, to, message)),
            Output::Event(verdict) => {
                let mut world = self.world.borrow_mut();
                let was_deadlocked = world.deadlocked().iter().any(|request| request.id == verdict.wait);
                self.victims.push((verdict.deadlock.victim().1, was_deadlocked));
                world.requests.retain(|request| request.id != verdict.wait);
            }
            other => panic!("{other:?}"),
        });
    }

    fn hold(&mut self, n: u64, resource: u64, units: u64) {
        let mut world = self.world.borrow_mut();
        world.ask(owner(n), resource, units, Standing::new(n));
        world.requests.last_mut().unwrap().held = true;
    }

    fn wait(&mut self, n: u64, resource: u64, units: u64) {
        let node = self.world.borrow_mut().ask(owner(n), resource, units, Standing::new(n)).node;
        if self.world.borrow().requests.iter().any(|request| request.owner == owner(n) && request.held) {
            self.step(node, Input::Request(Request::Blocked(owner(n))));
        }
    }

    fn leave(&mut self, n: u64) {
        self.world.borrow_mut().requests.retain(|request| request.owner != owner(n));
    }

    /// Delivers what is in flight, except between the nodes for which `late` returns true.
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
    fn ring(style: Style, nodes: u64) -> Self {
        let mut script = Self::new(style, nodes);
        (1..=nodes).for_each(|n| script.hold(n, n, ALL));
        script
    }
}

#[test]
fn a_cycle_of_two_is_broken_within_five_delays_whoever_closes_it() {
    for style in [Style::Locks, Style::Transactions] {
        for (first, second) in [(1, 2), (2, 1)] {
            let mut script = Script::ring(style, 2);
            script.wait(first, second, ALL);
            script.settle();
            script.wait(second, first, ALL);
            assert!(script.settle() <= 5);
            assert_eq!(script.victims, [(2, true)]);
        }
    }
}

#[test]
fn a_ring_that_all_close_at_once_has_one_victim_and_leaves_nothing_behind() {
    for (style, nodes) in
        [Style::Locks, Style::Transactions].into_iter().flat_map(|s| (2..=9).map(move |n| (s, n)))
    {
        let mut script = Script::ring(style, nodes);
        (1..=nodes).for_each(|n| script.wait(n, n % nodes + 1, ALL));
        script.settle();
        assert_eq!(script.victims, [(nodes, true)]);
        script.pass(3);
        (1..=nodes).for_each(|n| script.leave(n));
        script.pass(3);
        assert_eq!(script.victims.len(), 1);
        assert!(
            script.nodes.iter().all(|node| node.protocol().probes.is_idle() && node.deadline().is_none())
        );
    }
}

#[test]
fn a_wait_that_ends_while_a_probe_about_it_is_in_flight_has_no_victim() {
    let mut script = Script::ring(Style::Locks, 3);
    (1..=3).for_each(|n| script.wait(n, n % 3 + 1, ALL));
    (0..2).for_each(|_| script.round(|_, _| false));
    script.world.borrow_mut().requests.retain(|request| request.held || request.owner != owner(1));
    script.settle();
    assert_eq!(script.victims, []);
}

#[test]
fn no_victim_is_aborted_once_another_has_broken_its_cycle() {
    // 1 and 3 read what 2 wants. One cycle is 2-1-2, and the other 2-3-1-2. Node 3 hears late.
    let victims = |delayed_from| {
        let mut script = Script::new(Style::Locks, 3);
        [(1, 10, 1), (3, 10, 1), (2, 20, ALL), (1, 30, ALL)]
            .into_iter()
            .for_each(|(n, r, u)| script.hold(n, r, u));
        script.wait(1, 20, ALL);
        script.wait(3, 30, ALL);
        script.settle();
        // As if node 2's own probe had been lost, so that only the longer cycle is known at first.
        script.world.borrow_mut().ask(owner(2), 10, ALL, Standing::new(2));
        let short = script.world.borrow_mut().requests.remove(0);
        script.step(NodeId(3), Input::Request(Request::Blocked(owner(3))));
        (0..delayed_from).for_each(|_| script.round(|_, _| false));
        script.world.borrow_mut().requests.insert(0, short);
        script.step(NodeId(2), Input::Request(Request::Blocked(owner(2))));
        (0..10).for_each(|_| script.round(|_, to| to == 3));
        script.settle();
        script.victims
    };
    assert!((0..8).flat_map(victims).all(|(_, was_deadlocked)| was_deadlocked));
    assert!((0..8).all(|round| victims(round).last() == Some(&(2, true))));
}

#[test]
fn one_wait_that_closes_two_cycles_has_both_broken_with_no_timer() {
    let mut script = Script::new(Style::Locks, 3);
    script.hold(1, 10, ALL);
    for reader in [2, 3] {
        script.hold(reader, 20, 1);
        script.wait(reader, 10, ALL);
    }
    script.settle();
    script.wait(1, 20, ALL);
    script.settle();
    script.victims.sort_unstable();
    assert_eq!(script.victims, [(2, true), (3, true)]);
}

#[test]
fn a_semaphore_is_deadlocked_only_once_every_holder_is() {
    let mut script = Script::new(Style::Locks, 3);
    [(1, 10, ALL), (2, 20, ALL / 2), (3, 20, ALL / 2)].into_iter().for_each(|(n, r, u)| script.hold(n, r, u));
    script.wait(1, 20, ALL / 2);
    script.wait(2, 10, ALL);
    script.pass(5);
    assert_eq!(script.victims, []);
    script.wait(3, 10, ALL);
    script.pass(5);
    assert_eq!(script.victims, [(3, true)]);
}

/// Owner 1 reads 10 and waits for 20, which 2 holds. Then 2 and 3, which holds nothing, queue for 10.
fn reader_and_writer(writer_first: bool) -> Script {
    let mut script = Script::new(Style::Locks, 3);
    script.hold(1, 10, 1);
    script.hold(2, 20, ALL);
    script.wait(1, 20, ALL);
    let order = if writer_first { [(3, ALL), (2, 1)] } else { [(2, 1), (3, ALL)] };
    order.into_iter().for_each(|(n, units)| script.wait(n, 10, units));
    script.settle();
    script
}

#[test]
fn a_reader_behind_a_queued_writer_is_found_with_no_timer() {
    assert_eq!(reader_and_writer(true).victims, [(3, true)]);
    assert_eq!(reader_and_writer(false).victims, []);
}

#[test]
fn the_loss_of_any_round_of_messages_is_repaired() {
    for lost in 0..6 {
        let mut script = Script::ring(Style::Locks, 2);
        (1..=2).for_each(|n| script.wait(n, 3 - n, ALL));
        (0..lost).for_each(|_| script.round(|_, _| false));
        script.flying.clear();
        script.pass(6);
        assert_eq!(script.victims, [(2, true)]);
    }
}

#[test]
fn a_node_that_is_left_out_aborts_nobody() {
    let mut script = Script::ring(Style::Locks, 2);
    (1..=2).for_each(|n| script.wait(n, 3 - n, ALL));
    (0..3).for_each(|_| script.round(|_, _| false));
    script.step(NodeId(2), Input::Request(Request::Members(vec![NodeId(2)])));
    script.pass(5);
    assert_eq!(script.victims, []);
    script.step(NodeId(2), Input::Request(Request::Members(vec![NodeId(1), NodeId(2)])));
    script.settle();
    assert_eq!(script.victims, [(2, true)]);
}

#[test]
fn a_damaged_message_that_still_decodes_causes_no_panic() {
    let after = |rounds| {
        let mut script = Script::ring(Style::Locks, 2);
        (1..=2).for_each(|n| script.wait(n, 3 - n, ALL));
        (0..rounds).for_each(|_| script.round(|_, _| false));
        script
    };
    let mut decoded = 0;
    for (rounds, (from, to, message)) in (0..6).flat_map(|r| after(r).flying.into_iter().map(move |m| (r, m)))
    {
        let bytes = postcard::to_stdvec(&message).unwrap();
        for (at, byte) in (0..bytes.len()).flat_map(|at| [0, 1, 2, 5, 127].map(|byte| (at, byte))) {
            let Ok(damaged) = postcard::from_bytes(&[&bytes[..at], &[byte], &bytes[at + 1..]].concat())
            else {
                continue;
            };
            let mut script = after(rounds);
            script.step(to, Input::Message(from, damaged));
            script.settle();
            decoded += 1;
        }
    }
    assert!(decoded > 1000);
}
