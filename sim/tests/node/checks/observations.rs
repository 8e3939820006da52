//! What the observers of one named election see.

use std::collections::BTreeMap;

use entente::{FencingToken, NodeId};
use entente_sim::{Violation, demand};

/// Checks that all agree on who had each term, and that no observer goes back to an earlier one.
#[derive(Default)]
pub(crate) struct Observations {
    winners: BTreeMap<FencingToken, NodeId>,
    /// For each node that is observing: the term that it sees now, and the latest that it has seen.
    observers: BTreeMap<NodeId, (Option<FencingToken>, Option<FencingToken>)>,
    /// Whether no term will follow the present one, so that observers can stop when it ends.
    pub(crate) is_last_term: bool,
}

impl Observations {
    /// Takes anyone's word that `winner` had a term.
    pub(crate) fn won(&mut self, token: FencingToken, winner: NodeId) -> Result<(), Violation> {
        let first = *self.winners.entry(token).or_insert(winner);
        demand!(first == winner, "the term {token} is said to be node {first}'s, and node {winner}'s");
        Ok(())
    }

    /// Takes the term that a node's observer has just given.
    pub(crate) fn saw(&mut self, observer: NodeId, term: Option<FencingToken>) -> Result<(), Violation> {
        let (present, latest) = self.observers.entry(observer).or_default();
        demand!(term.is_none() || term >= *latest, "node {observer} saw {term:?} after {latest:?}");
        (*present, *latest) = (term, term.or(*latest));
        Ok(())
    }

    pub(crate) fn left(&mut self, observer: NodeId) {
        self.observers.remove(&observer);
    }

    /// In words, an observer that doesn't see `term`, if there is one.
    pub(crate) fn dissent(&self, term: Option<FencingToken>) -> Option<String> {
        let (observer, (seen, _)) = self.observers.iter().find(|(_, (seen, _))| *seen != term)?;
        Some(format!("the observer on node {observer} sees {seen:?}, and not {term:?}"))
    }
}
