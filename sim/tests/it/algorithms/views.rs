//! Algorithms inside views.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use entente_core::NodeId;
use entente_election::AnyElection;
use entente_election::views::{self, Config, Message, Views};
use entente_mutex_algos::locks::{self, Acquire, Event, Request, Ticket};
use entente_mutex_algos::{AnyAlgorithm, Locks};
use entente_sim::locks::Stack;
use entente_sim::{Happening, Sim, Weather};

use super::{is_documented, name};

const LEASE: Duration = Config::DEFAULT_LEASE;
const T: Duration = Duration::from_micros(100);
const HEARTBEATS_OF_100: u64 = 990;

type Cluster = Sim<Stack<AnyElection, AnyAlgorithm>>;

/// Nodes that are in one view.
fn cluster(algorithm: &str, size: u64) -> Cluster {
    let locks = Locks::new(algorithm.parse().unwrap(), locks::Config::default());
    let config = Config::new((1..=size).map(NodeId));
    let mut sim =
        Sim::new(1, 1..=size, move |_| Views::new(config.clone(), AnyElection::default(), locks.clone()));
    sim.set_weather(Weather::steady(T));
    sim.start_all();
    while !(1..=size).all(|id| members(&sim, id) == size) {
        assert!(sim.now() < 5 * LEASE, "no view");
        sim.run_for(LEASE / 20);
    }
    sim
}

fn members(sim: &Cluster, id: u64) -> u64 {
    sim.protocol(id).and_then(Views::view).map_or(0, |view| view.members().len() as u64)
}

/// From now on, notes the sender and the receiver of each message that `matters`, as it arrives.
fn watch(sim: &mut Cluster, matters: fn(&str) -> bool) -> Rc<RefCell<Vec<(u64, u64)>>> {
    let seen = Rc::new(RefCell::new(Vec::new()));
    let log = seen.clone();
    sim.tap(move |it| {
        if it.arrived && !matches!(it.message, Message::Heartbeat(_)) && matters(&format!("{:?}", it.message))
        {
            log.borrow_mut().push((it.from.0, it.to.0));
        }
    });
    seen
}

fn ask(sim: &mut Cluster, node: u64, ticket: u64) {
    sim.request(node, views::Request::Service(Request::Acquire(Acquire::new(name("lock"), Ticket(ticket)))));
}

fn release(sim: &mut Cluster, node: u64, ticket: u64) {
    sim.request(node, views::Request::Service(Request::Release(name("lock"), Ticket(ticket))));
}

/// The tickets that are granted in the next `span`.
fn granted_within(sim: &mut Cluster, span: Duration) -> Vec<u64> {
    sim.run_for(span);
    let granted = |(_, happening)| match happening {
        Happening::Event(views::Event::Service(Event::Granted(Ticket(ticket), _))) => Some(ticket),
        _ => None,
    };
    std::iter::from_fn(|| sim.next_happening()).filter_map(granted).collect()
}

#[test]
fn an_old_token_that_turns_up_after_a_new_one_was_made_is_discarded() {
    for algorithm in ["token-ring", "suzuki-kasami", "naimi-trehel"] {
        let mut sim = cluster(algorithm, 5);
        ask(&mut sim, 1, 1);
        assert_eq!(granted_within(&mut sim, 100 * T), [1], "{algorithm}");
        ask(&mut sim, 2, 2);
        sim.run_for(100 * T);

        // The token for node 2 is stuck on its way, and its sender is cut off.
        sim.hold(1, 2);
        release(&mut sim, 1, 1);
        (3..=5).for_each(|other| sim.cut(1, other));
        assert_eq!(granted_within(&mut sim, 3 * LEASE), [2], "{algorithm}: the new view makes a token");
        release(&mut sim, 2, 2);
        ask(&mut sim, 3, 3);
        assert_eq!(granted_within(&mut sim, 100 * T), [3], "{algorithm}");
        ask(&mut sim, 2, 4);

        let tokens = watch(&mut sim, |message| message.contains("Token"));
        sim.heal();
        assert_eq!(granted_within(&mut sim, 3 * LEASE), [0_u64; 0], "{algorithm}: node 3 holds the lock");
        assert_eq!(tokens.take(), [(1, 2)], "{algorithm}: the old token arrived, and went no further");
        release(&mut sim, 3, 3);
        assert_eq!(granted_within(&mut sim, 100 * T), [4], "{algorithm}");
    }
}

/// How many heartbeats each node of an idle cluster sends in a lease. It must send nothing else.
fn heartbeats(size: u64) -> u64 {
    let mut sim = cluster("token-ring", size);
    sim.run_for(LEASE / 10);
    let beats = Rc::new(RefCell::new(Vec::new()));
    let log = beats.clone();
    sim.tap(move |it| {
        assert!(matches!(it.message, Message::Heartbeat(_)), "{:?}", it.message);
        log.borrow_mut().extend((!it.arrived && it.from == NodeId(1)).then_some(it.at));
    });
    sim.run_for(LEASE / 4);
    let beats = beats.take();
    let at_once = beats.partition_point(|at| *at == beats[0]);
    LEASE.div_duration_f64(beats[at_once] - beats[0]).round() as u64 * at_once as u64
}

#[test]
fn an_idle_cluster_sends_only_the_heartbeats_that_the_docs_count() {
    let counts = [3, 5, 9, 25].map(heartbeats).into_iter().chain([HEARTBEATS_OF_100]);
    let row = ["Sent by each node in a lease".to_owned()].into_iter().chain(counts.map(|it| it.to_string()));
    is_documented(&["Heartbeats", "3 nodes", "5", "9", "25", "100"], [row.collect()]);
}

#[test]
#[ignore = "100 nodes take long to form a view"]
fn a_hundred_nodes_form_a_view_and_send_only_heartbeats() {
    assert_eq!(heartbeats(100), HEARTBEATS_OF_100);
}
