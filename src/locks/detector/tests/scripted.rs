//! Scripted schedules on a network where every packet takes the same time. A lower id is an older owner.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use entente_core::NodeId;
use entente_deadlock::{Standing, Victim};
use entente_election::views;
use entente_mutex_algos::algorithms::AnyAlgorithm;
use entente_mutex_algos::locks::{self, Acquire, Ticket};
use entente_mutex_algos::{Mode, Name};
use entente_sim::{Happening, Weather};

use super::{Cluster, PERMIT, TWO_PERMITS, acquire, algorithms, ask, cluster, release};
use crate::locks::detector::{Event, GRACE, Message};

const DELAY: Duration = Duration::from_micros(40);
const SOON: Duration = Duration::from_millis(5);
const LATER: Duration = Duration::from_secs(5);
const WRITE: Mode = Mode::EXCLUSIVE;
const READ: Mode = Mode::SHARED;
/// The owner id that stands for a request with no owner.
const NOBODY: u64 = 0;

struct Script {
    sim: Cluster,
    tickets: u64,
    /// The messages that edge chasing has sent.
    probes: Rc<Cell<usize>>,
}

impl Script {
    /// The node with the highest id is the coordinator.
    fn new(nodes: u64, algorithm: AnyAlgorithm) -> Self {
        let mut sim = cluster(0, nodes, algorithm, Victim::Youngest, locks::Config::default());
        let probes = Rc::new(Cell::new(0));
        sim.tap({
            let probes = probes.clone();
            move |traffic| {
                let chases = matches!(traffic.message, views::Message::Service(_, Message::Chase(_)));
                probes.set(probes.get() + usize::from(chases && !traffic.arrived));
            }
        });
        sim.set_weather(Weather::steady(DELAY));
        sim.start_all();
        sim.run_for(LATER);
        assert_eq!(sim.protocol(1).unwrap().view().unwrap().leader(), NodeId(nodes));
        Self { sim, tickets: 0, probes }
    }

    fn of(nodes: u64) -> Self {
        Self::new(nodes, AnyAlgorithm::default())
    }

    fn next(&mut self, name: &str, mode: Mode) -> Acquire {
        self.tickets += 1;
        acquire(name, Ticket(self.tickets), mode)
    }

    fn ask(&mut self, node: u64, owner: u64, acquire: Acquire) {
        ask(&mut self.sim, NodeId(node), acquire, (owner != NOBODY).then(|| Standing::new(owner)));
    }

    /// Makes each request of a node and an owner, with time for it to settle before the next.
    fn play(&mut self, requests: &[(u64, u64, &str, Mode)]) -> &mut Self {
        for &(node, owner, name, mode) in requests {
            self.sim.run_for(SOON);
            let acquire = self.next(name, mode);
            self.ask(node, owner, acquire);
        }
        self
    }

    /// The cycles that are reported within `span`, as their owners, the victim first.
    fn cycles(&mut self, span: Duration) -> Vec<String> {
        self.sim.run_for(span);
        let cycle = |(_, happening)| match happening {
            Happening::Event(views::Event::Service(Event::Deadlock(_, cycle))) => {
                Some(cycle.waits().iter().map(|wait| &*wait.owner).collect::<Vec<_>>().join(", "))
            }
            _ => None,
        };
        std::iter::from_fn(|| self.sim.next_happening()).filter_map(cycle).collect()
    }
}

#[test]
fn a_cycle_of_two_is_broken_five_delays_after_the_grace_under_every_algorithm() {
    for algorithm in algorithms() {
        let mut script = Script::new(3, algorithm);
        script.play(&[(1, 1, "x", WRITE), (2, 2, "y", WRITE), (2, 2, "x", WRITE), (1, 1, "y", WRITE)]);
        assert_eq!(script.cycles(GRACE + 6 * DELAY), ["owner 2, owner 1"]);
        assert!(script.cycles(LATER).is_empty());
    }
}

#[test]
fn a_ring_through_every_node_has_one_victim_under_every_algorithm() {
    for (algorithm, nodes) in algorithms().flat_map(|it| (2..=9).map(move |nodes| (it.clone(), nodes))) {
        let mut script = Script::new(nodes, algorithm);
        for step in 0..2 {
            for node in 1..=nodes {
                let acquire = script.next(&((node + step) % nodes).to_string(), WRITE);
                script.ask(node, node, acquire);
            }
            assert_eq!(script.cycles(4 * SOON).len() as u64, step);
        }
        assert!(script.cycles(LATER / 2).is_empty());
    }
}

#[test]
fn neither_a_free_lock_nor_an_owner_that_holds_nothing_sends_a_probe() {
    let mut script = Script::of(3);
    script.play(&[(1, 1, "x", WRITE), (1, 1, "y", WRITE), (2, 2, "x", WRITE), (3, NOBODY, "y", READ)]);
    assert!(script.cycles(LATER).is_empty());
    assert_eq!(script.probes.get(), 0);

    assert!(script.play(&[(3, 3, "z", WRITE), (3, 3, "x", WRITE)]).cycles(LATER).is_empty());
    release(&mut script.sim, NodeId(3), Name::new("z").unwrap(), Ticket(5));
    assert!(script.probes.replace(0) > 0);
    assert!(script.cycles(LATER).is_empty());
    assert_eq!(script.probes.get(), 0);
}

#[test]
fn a_reader_behind_a_queued_writer_is_found_wherever_the_writer_is() {
    for (node, writer, cycle) in [
        (2, 3, "owner 3, owner 1, owner 2"),
        (3, 3, "owner 3, owner 1, owner 2"),
        (2, NOBODY, "owner 2, a request with no owner, owner 1"),
        (3, NOBODY, "owner 2, a request with no owner, owner 1"),
    ] {
        let mut script = Script::of(4);
        script.play(&[(1, 1, "x", READ), (2, 2, "y", WRITE), (1, 1, "y", WRITE), (node, writer, "x", WRITE)]);
        assert_eq!(script.play(&[(2, 2, "x", READ)]).cycles(SOON), [cycle]);
    }
}

#[test]
fn a_reader_whose_grant_is_held_up_is_not_behind_the_writer_that_came_later() {
    let mut script = Script::of(4);
    script.play(&[(1, 1, "x", READ), (2, 2, "y", WRITE), (1, 1, "y", WRITE)]);
    script.sim.hold_ordered(4, 2);
    assert!(script.play(&[(2, 2, "x", READ), (3, 3, "x", WRITE)]).cycles(LATER).is_empty());
}

#[test]
fn a_semaphore_is_deadlocked_only_with_its_last_holder() {
    let mut script = Script::of(3);
    script.play(&[(1, 1, "x", WRITE), (2, 2, "s", TWO_PERMITS), (3, 3, "s", PERMIT), (1, 1, "s", PERMIT)]);
    assert!(script.play(&[(2, 2, "x", WRITE)]).cycles(LATER).is_empty());
    assert_eq!(script.play(&[(3, 3, "x", WRITE)]).cycles(SOON), ["owner 3, owner 1"]);
}

#[test]
fn a_grant_to_an_owner_that_is_waiting_closes_a_cycle() {
    let mut script = Script::of(3);
    script.play(&[(3, 3, "x", WRITE), (2, 2, "y", WRITE), (1, 1, "x", WRITE), (1, 1, "y", WRITE)]);
    assert!(script.play(&[(2, 2, "x", WRITE)]).cycles(SOON).is_empty());
    release(&mut script.sim, NodeId(3), Name::new("x").unwrap(), Ticket(1));
    assert_eq!(script.cycles(SOON), ["owner 2, owner 1"]);
}

#[test]
fn a_request_that_will_not_wait_is_on_no_cycle() {
    let mut script = Script::of(3);
    script.play(&[(1, 1, "x", WRITE), (2, 2, "y", WRITE)]).cycles(SOON);
    // The network is now so slow that both requests outlast the grace period.
    script.sim.set_weather(Weather::steady(4 * SOON));
    script.play(&[(2, 2, "x", WRITE)]);
    let mut trying = script.next("y", WRITE);
    trying.unless_busy = true;
    script.ask(1, 1, trying);
    assert!(script.sim.protocol(1).unwrap().service().waits.is_empty());
    assert!(script.cycles(LATER).is_empty());
}

#[test]
fn a_wait_that_ends_while_a_probe_about_it_is_in_flight_has_no_victim() {
    let mut script = Script::of(3);
    script.play(&[(1, 1, "x", WRITE), (2, 2, "y", WRITE), (2, 2, "x", WRITE), (1, 1, "y", WRITE)]);
    script.sim.run_for(GRACE + 5 * DELAY / 2);
    release(&mut script.sim, NodeId(1), Name::new("y").unwrap(), Ticket(4));
    assert!(script.cycles(LATER).is_empty());
}

#[test]
fn a_cycle_that_closes_as_the_coordinator_dies_is_broken_in_the_next_view() {
    let mut script = Script::of(3);
    script.play(&[(1, 1, "x", WRITE), (2, 2, "y", WRITE), (2, 2, "x", WRITE)]).sim.crash(3);
    script.sim.hold_ordered(1, 2);
    assert!(script.play(&[(1, 1, "y", WRITE)]).cycles(LATER / 4).is_empty());
    script.sim.heal();
    assert_eq!(script.cycles(LATER), ["owner 2, owner 1"]);
}

#[test]
fn a_probe_costs_the_same_however_long_the_queue() {
    let cost = |queued: u64| {
        let mut script = Script::of(3);
        script.play(&[(1, 1, "s", TWO_PERMITS), (2, 2, "x", WRITE)]);
        for owner in 10..10 + queued {
            let acquire = script.next("s", TWO_PERMITS);
            script.ask(2, owner, acquire);
        }
        assert!(script.play(&[(2, 2, "s", PERMIT)]).cycles(SOON).is_empty());
        script.probes.get()
    };
    assert_eq!(cost(2), cost(2000));
}
