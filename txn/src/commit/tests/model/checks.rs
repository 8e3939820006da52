//! What is asked of the model, and within which bounds.

use std::sync::Arc;

use entente_core::NodeId;
use entente_core::internal::Input;
use stateright::{Checker, Model, Property};

use super::{Action, Commit, ID, Node, State, StoreState};
use crate::commit::protocol::{Config, Request, SiteWork};
use crate::commit::tests::config;
use crate::{Attempt, Concurrency};

impl Model for Commit {
    type State = State;
    type Action = Action;

    fn init_states(&self) -> Vec<State> {
        let nodes =
            [0, 1, 2].map(|at| Arc::new(Node::new(at, 0, &self.config, Vec::new(), StoreState::Absent)));
        let (links, committed, aborted, wiped, crashes, waits, asks) = Default::default();
        let mut state = State { nodes, links, committed, aborted, wiped, crashes, waits, asks };
        (0..3).for_each(|at| state.restart(at, 0, &self.config));
        let share = |(node, &writes)| SiteWork { site: NodeId(node).into(), writes, steps: Vec::new() };
        let sites = (1..).zip(self.writes).map(share).collect();
        state.step(0, Input::Request(Request::Begin(Attempt::new(ID), false)));
        state.step(0, Input::Request(Request::Commit { id: ID, sites, timeout: None }));
        vec![state]
    }

    fn actions(&self, state: &State, actions: &mut Vec<Action>) {
        actions.extend(state.due());
        actions.extend((1..3).filter(|&at| state.nodes[at].work.is_some()).map(|at| Action::Vote(at, false)));
        actions.extend((state.asks == 0).then_some(Action::Ask));
        if state.crashes < self.crashes {
            actions.extend((0..=self.writes.len()).map(Action::Crash).chain([Action::Wipe]));
        }
        for at in
            (0..3).filter(|&at| state.waits < self.waits && !state.nodes[at].machine.protocol().is_idle())
        {
            let silent = if at == 0 { &[None, Some(1), Some(2)][..] } else { &[None, Some(0)] };
            actions.extend(silent.iter().map(|&silent| Action::Wait(at, silent)));
        }
    }

    fn next_state(&self, state: &State, action: Action) -> Option<State> {
        let mut next = state.clone();
        next.apply(action, &self.config);
        // A question that is asked again changes nothing, and would only multiply the states.
        for link in next.links.iter_mut().flatten() {
            let mut once = Vec::from(std::mem::take(link));
            once.dedup();
            *link = once.into();
        }
        Some(next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always("all agree", |_, state: &State| !(state.committed && state.aborted)),
            Property::always("a commit is durable at every writer", |commit: &Self, state: &State| {
                let mut sites = state.nodes[1..].iter().zip(commit.writes);
                !state.committed || sites.all(|(node, writes)| !writes || node.durable != StoreState::Absent)
            }),
            // Every run comes to rest, so it is enough to ask this of the states that are at rest.
            Property::always("nothing stays in doubt", |commit, state: &State| {
                state.wiped || state.due().next().is_some() || state.clone().heals(commit)
            }),
            Property::sometimes("it commits despite every crash", |commit: &Self, state: &State| {
                state.committed && state.crashes == commit.crashes
            }),
        ]
    }
}

/// Explores the model, and names the promises that it breaks.
fn explore(writes: &'static [bool], (crashes, waits): (u8, u8)) -> Vec<&'static str> {
    let config = Config { outside: [].into(), ..config(Concurrency::Locking) };
    let checker = Commit { config, writes, crashes, waits }.checker();
    let checker = checker.finish_when(stateright::HasDiscoveries::AnyFailures).spawn_dfs().join();
    println!("{writes:?}, {crashes} crashes, {waits} waits: {} states", checker.unique_state_count());
    let mut found = checker.discoveries();
    assert!(found.remove("it commits despite every crash").is_some() || !found.is_empty());
    let show = |(name, path): (_, stateright::Path<_, _>)| {
        println!("{name}: {:?}", path.into_actions());
        name
    };
    found.into_iter().map(show).collect()
}

fn explore_all(bounds: (u8, u8)) {
    for writes in [&[true, true][..], &[true, false], &[true]] {
        assert_eq!(explore(writes, bounds), [""; 0]);
    }
}

#[test]
fn every_interleaving_with_a_crash_and_a_timeout_agrees_and_heals() {
    explore_all((1, 1));
}

#[test]
fn every_interleaving_with_two_crashes_and_a_timeout_agrees_and_heals() {
    explore_all((2, 1));
}

#[test]
#[ignore = "takes minutes"]
fn every_interleaving_with_two_crashes_and_two_timeouts_agrees_and_heals() {
    explore_all((2, 2));
}
