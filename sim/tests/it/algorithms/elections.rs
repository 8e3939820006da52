//! The elections with no views: what they cost, and whom they pick.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use entente_core::NodeId;
use entente_election::{AnyElection, AnyMessage, Call, Candidate, Elected, Electorate, ring};
use entente_sim::{Happening, Rng, Sim, Weather, demand, seeds};

use super::is_documented;

/// Long enough for the link to send a packet again, twice.
const PATIENCE: Duration = Duration::from_millis(400);

struct Vote {
    sim: Sim<AnyElection>,
    sent: Rc<Cell<u64>>,
}

impl Vote {
    fn new(election: &str, nodes: &[Candidate], seed: u64, weather: Weather) -> Self {
        let election: AnyElection = election.parse().unwrap();
        let mut sim = Sim::new(seed, nodes.iter().map(|node| node.id.0), move |_| election.clone());
        let sent = Rc::new(Cell::new(0));
        let count = sent.clone();
        sim.tap(move |it| {
            let is_ack = matches!(it.message, AnyMessage::Ring(ring::Message::Ack));
            count.set(count.get() + u64::from(!it.arrived && !is_ack));
        });
        sim.set_weather(weather);
        sim.start_all();
        for node in nodes {
            sim.request(node.id, Call::Electorate(Electorate::new(nodes.iter().copied(), PATIENCE)));
        }
        sim.run_for(PATIENCE);
        Self { sim, sent }
    }

    fn steady(election: &str, size: u64) -> Self {
        let nodes: Vec<_> = (1..=size).map(Candidate::new).collect();
        Self::new(election, &nodes, 0, Weather::steady(Duration::from_micros(100)))
    }

    fn start(mut self, starters: impl IntoIterator<Item = u64>) -> Self {
        starters.into_iter().for_each(|id| self.sim.request(id, Call::Start));
        self
    }

    /// Whom each live node takes for the winner in the end.
    fn winners(&mut self) -> BTreeSet<Option<NodeId>> {
        self.sim.run_for(100 * PATIENCE);
        let mut winners = BTreeMap::new();
        while let Some((node, happening)) = self.sim.next_happening() {
            if let Happening::Event(Elected(winner)) = happening {
                winners.insert(node, winner);
            }
        }
        let live = self.sim.ids().into_iter().filter(|id| self.sim.is_awake(*id));
        live.map(|id| winners.get(&id).copied()).collect()
    }

    #[track_caller]
    fn elects(mut self, winner: u64) -> u64 {
        assert_eq!(self.winners(), [Some(NodeId(winner))].into());
        self.sent.get()
    }
}

#[test]
fn costs_agree_with_the_textbook_and_the_docs() {
    let row = |title: &str, measure: fn(u64) -> u64, expected: fn(u64) -> u64| {
        let cells = [3, 5, 9, 25, 100].map(|size| {
            assert_eq!(measure(size), expected(size), "{title}, on {size} nodes");
            expected(size).to_string()
        });
        [title.to_owned()].into_iter().chain(cells).collect::<Vec<_>>()
    };
    // For bully the textbook counts the dead leader among the nodes.
    let bully = |n: u64| (n - 1) * (n - 2) + (n - 2) + n.saturating_sub(3);
    let rows = [
        row(
            "bully, the successor starts",
            |n| Vote::steady("bully", n - 1).start([n - 1]).elects(n - 1),
            |n| n - 2,
        ),
        row("bully, the lowest starts", |n| Vote::steady("bully", n - 1).start([1]).elects(n - 1), bully),
        row("ring, one starts", |n| Vote::steady("ring", n).start([1]).elects(n), |n| 2 * n),
        row("ring, all start", |n| Vote::steady("ring", n).start(1..=n).elects(n), |n| 2 * n * n),
        row("race, one starts", |n| Vote::steady("race", n).start([1]).elects(1), |n| 3 * (n - 1)),
    ];
    is_documented(&["Messages", "3 nodes", "5", "9", "25", "100"], rows);
}

#[test]
fn bully_stays_quadratic_when_messages_cross() {
    let nodes: Vec<_> = (1..=25).map(Candidate::new).collect();
    seeds(5, |seed| {
        let sent = Vote::new("bully", &nodes, seed, Weather::calm()).start([1]).elects(25);
        demand!(sent <= 2 * 25 * 25, "{sent} messages");
        Ok(())
    });
}

/// Ranks, onlookers, deaths and starters are random, and a majority lives.
#[test]
fn concurrent_starters_agree_on_a_live_node_that_stands() {
    for election in AnyElection::NAMES {
        seeds(60, |seed| {
            let mut rng = Rng::new(seed);
            let ids = 1..=rng.number(1..=9);
            let mut nodes: Vec<_> = ids.map(|id| Candidate::new(id).rank(rng.number(0..=2))).collect();
            rng.shuffle(&mut nodes);
            nodes[1..].iter_mut().for_each(|node| node.stands = rng.chance(0.8));
            let (live, dead) =
                nodes.split_at(nodes.len() - rng.number(0..=(nodes.len() as u64 - 1) / 2) as usize);
            let mut vote = Vote::new(election, &nodes, seed, Weather::calm());
            dead.iter().for_each(|node| vote.sim.crash(node.id));
            for starter in &live[..rng.number(1..=live.len() as u64) as usize] {
                vote.sim.request(starter.id, Call::Start);
                vote.sim.run_for(rng.span(Duration::ZERO..=Duration::from_millis(1)));
            }
            let winners = Vec::from_iter(vote.winners());
            let mut fit: Vec<_> = live.iter().filter(|node| node.stands).collect();
            fit.sort_unstable();
            let fit = if *election == "race" { &fit[..] } else { &fit[fit.len() - 1..] };
            demand!(fit.iter().any(|node| winners == [Some(node.id)]), "{election}: {winners:?} of {live:?}");
            Ok(())
        });
    }
}

#[test]
fn the_ring_finishes_an_election_whose_starter_has_died() {
    let mut vote = Vote::steady("ring", 4).start([4]);
    vote.sim.run_for(Duration::from_micros(350));
    vote.sim.crash(4);
    vote.elects(3);
}

#[test]
fn the_ring_starts_again_if_its_message_dies_with_a_node() {
    let mut vote = Vote::steady("ring", 4);
    vote.sim.crash(3);
    let mut vote = vote.start([1]);
    vote.sim.run_for(PATIENCE / 2);
    vote.sim.crash(2);
    vote.elects(4);
}

#[test]
fn in_the_race_a_node_that_is_asked_first_supports_the_asker() {
    let mut vote = Vote::steady("race", 3);
    // Node 3 outranks node 1, and starts after it was asked but before there is a winner.
    (2..=3).for_each(|from| vote.sim.hold_ordered(from, 1));
    let mut vote = vote.start([1]);
    vote.sim.run_for(PATIENCE / 2);
    vote.sim.request(3, Call::Start);
    vote.sim.heal();
    assert_eq!(vote.elects(1), 6, "nobody else asks");
}

#[test]
fn the_race_has_no_winner_without_a_majority() {
    let mut vote = Vote::steady("race", 5);
    (3..=5).for_each(|id| vote.sim.crash(id));
    assert_eq!(vote.start([1, 2]).winners(), [None].into());
}
