//! Each election, bare: every interleaving of starts, deliveries and timeouts, with a crash at any
//! point. As the textbook assumes, no timer fires while a message is on its way.

use std::time::Duration;

use entente_core::internal::{Input, Machine, Output};
use entente_core::{NodeId, Time};
use entente_election::{AnyElection, AnyMessage, Call, Candidate, Elected, Electorate};
use entente_sim::{Violation, demand};

use super::explore::{NODES, Shared, World, explore, member, refute};

const PATIENCE: Duration = Duration::from_secs(1);
/// The middle id has the highest rank, so that an election by id would fail.
const RANKS: [u64; 3] = [1, 2, 0];

#[derive(Clone, Debug, PartialEq, Hash)]
struct Cluster {
    by_rank: bool,
    /// How many more nodes may start an election although another has.
    extra_starts: u8,
    may_crash: bool,
    /// The flaw: this node is alive, and cut off.
    isolated: Option<usize>,
    now: Time,
    /// `None` once it has crashed.
    nodes: [Option<Shared<Machine<AnyElection>>>; 3],
    beliefs: [Belief; 3],
    /// An election has been started since the crash, if there was one.
    started: bool,
    flying: Vec<(usize, usize, AnyMessage)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
enum Belief {
    None,
    Electing,
    Leader(usize),
}

#[derive(Clone, Debug, PartialEq)]
enum Move {
    Start(usize),
    Deliver { from: usize, to: usize },
    Timeout(usize),
    Crash(usize),
}

impl Cluster {
    fn new(election: &str, extra_starts: u8, may_crash: bool, isolated: Option<usize>) -> Self {
        let machine = |node| Machine::new(member(node, 0), election.parse().unwrap());
        let mut cluster = Self {
            by_rank: election != "race",
            extra_starts,
            may_crash,
            isolated,
            now: Time::ZERO,
            nodes: NODES.map(|node| Some(Shared::new(machine(node)))),
            beliefs: [Belief::None; 3],
            started: false,
            flying: Vec::new(),
        };
        let candidates = NODES.map(|node| Candidate::new(node as u64).rank(RANKS[node]));
        for node in NODES {
            cluster.step(node, Input::Request(Call::Electorate(Electorate::new(candidates, PATIENCE))));
        }
        cluster
    }

    fn step(&mut self, node: usize, input: Input<AnyElection>) {
        let Some(machine) = &mut self.nodes[node] else { return };
        let out = &mut |output| match output {
            Output::Send(to, message) => self.flying.push((node, to.0 as usize, message)),
            Output::Event(Elected(leader)) => self.beliefs[node] = Belief::Leader(leader.0 as usize),
            other => panic!("the model doesn't know of {other:?}"),
        };
        machine.change(|machine| machine.step(self.now, input, out));
    }

    fn live(&self) -> impl Iterator<Item = usize> + Clone {
        NODES.into_iter().filter(|node| self.nodes[*node].is_some())
    }

    fn follows_the_dead(&self, node: usize) -> bool {
        matches!(self.beliefs[node], Belief::Leader(leader) if self.nodes[leader].is_none())
    }

    fn deadline(&self, node: usize) -> Option<Time> {
        self.nodes[node].as_ref()?.deadline()
    }

    fn is_silent(&self) -> bool {
        self.flying.is_empty() && self.live().all(|node| self.deadline(node).is_none())
    }
}

impl World for Cluster {
    type Move = Move;

    fn moves(&self) -> Vec<Move> {
        let mut moves: Vec<_> = self.flying.iter().map(|&(from, to, _)| Move::Deliver { from, to }).collect();
        moves.dedup();
        let next_timer = self.live().filter_map(|node| self.deadline(node)).min();
        for node in self.live() {
            let misses_a_leader = self.beliefs[node] == Belief::None || self.follows_the_dead(node);
            let may_start = !self.started || self.extra_starts > 0 || self.is_silent();
            moves.extend((misses_a_leader && may_start).then_some(Move::Start(node)));
            let is_due = self.flying.is_empty() && next_timer.is_some() && self.deadline(node) == next_timer;
            moves.extend(is_due.then_some(Move::Timeout(node)));
            moves.extend(self.may_crash.then_some(Move::Crash(node)));
        }
        moves
    }

    fn play(&mut self, step: &Move) -> Result<(), Violation> {
        match *step {
            Move::Start(node) => {
                self.extra_starts = self.extra_starts.saturating_sub(self.started.into());
                (self.started, self.beliefs[node]) = (true, Belief::Electing);
                self.step(node, Input::Request(Call::Start));
            }
            Move::Deliver { from, to } => {
                let place = self.flying.iter().position(|it| (it.0, it.1) == (from, to)).unwrap();
                let (.., message) = self.flying.remove(place);
                self.step(to, Input::Message(NodeId(from as u64), message));
            }
            Move::Timeout(node) => {
                self.now = self.deadline(node).unwrap();
                self.step(node, Input::Tick);
            }
            Move::Crash(node) => {
                (self.nodes[node], self.beliefs[node]) = (None, Belief::None);
                (self.may_crash, self.started) = (false, false);
            }
        }
        let is_cut = |node| self.isolated == Some(node);
        self.flying.retain(|&(from, to, _)| self.nodes[to].is_some() && !is_cut(from) && !is_cut(to));
        self.flying.sort_by_key(|(from, to, _)| (*from, *to));

        demand!(self.now < Time::ZERO + 30 * PATIENCE, "no agreement in time: {:?}", self.beliefs);
        if self.is_complete() {
            let highest = self.live().max_by_key(|node| RANKS[*node]).unwrap();
            let expected = if self.by_rank { Belief::Leader(highest) } else { self.beliefs[highest] };
            let agreed = self.live().all(|node| self.beliefs[node] == expected);
            demand!(agreed && matches!(expected, Belief::Leader(_)), "no agreement: {:?}", self.beliefs);
        }
        Ok(())
    }

    /// A node that follows a dead leader is yet to notice, and start another election.
    fn is_complete(&self) -> bool {
        self.started && self.is_silent() && !self.live().any(|node| self.follows_the_dead(node))
    }
}

fn check(extra_starts: u8, may_crash: bool) {
    for election in AnyElection::NAMES {
        let cluster = Cluster::new(election, extra_starts, may_crash, None);
        explore((election, extra_starts, may_crash), cluster).unwrap();
    }
}

#[test]
fn all_agree_with_two_starters_and_a_crash() {
    check(1, true);
}

#[test]
#[ignore = "takes minutes"]
fn all_agree_with_three_starters_and_a_crash() {
    check(2, true);
}

#[test]
fn the_model_fails_under_a_partition() {
    for election in AnyElection::NAMES {
        refute(election, Cluster::new(election, 0, false, Some(1)), "no agreement");
    }
}
