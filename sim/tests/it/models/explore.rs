//! From a world that can be played to a stateright model.

use std::fmt::Debug;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use entente_sim::Violation;
use stateright::{Checker, HasDiscoveries, Model, Property};

/// Nodes, what is on its way between them, and a judge.
pub(super) trait World: Clone + Debug + Hash + PartialEq + Send + Sync + 'static {
    type Move: Clone + Debug + PartialEq + Send + Sync;

    /// Everything that can happen next.
    fn moves(&self) -> Vec<Self::Move>;

    /// Makes it happen, and judges what follows.
    fn play(&mut self, step: &Self::Move) -> Result<(), Violation>;

    /// Whether a run has gone all the way. If none does, the bounds were too tight to show anything.
    fn is_complete(&self) -> bool;
}

struct Game<W>(W);

impl<W: World> Model for Game<W> {
    type State = Result<W, String>;
    type Action = W::Move;

    fn init_states(&self) -> Vec<Self::State> {
        vec![Ok(self.0.clone())]
    }

    fn actions(&self, state: &Self::State, actions: &mut Vec<W::Move>) {
        actions.extend(state.iter().flat_map(W::moves));
    }

    fn next_state(&self, state: &Self::State, action: W::Move) -> Option<Self::State> {
        let mut world = state.clone().ok()?;
        Some(world.play(&action).map(|()| world).map_err(|violation| violation.to_string()))
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::<Self>::always("promises", |_, state| state.is_ok()),
            Property::<Self>::sometimes("complete", |_, state| state.as_ref().is_ok_and(W::is_complete)),
        ]
    }
}

/// Visits every state that `start` leads to. It fails with a broken promise and the moves to it.
pub(super) fn explore<W: World>(name: impl Debug, start: W) -> Result<(), Violation> {
    let checker = Game(start).checker().finish_when(HasDiscoveries::AnyFailures).spawn_dfs().join();
    if let Some(path) = checker.discovery("promises") {
        let broken = path.last_state().clone().unwrap_err();
        return Err(Violation::new(format!("{name:?}: {broken}\nafter {:?}", path.into_actions())));
    }
    checker.assert_any_discovery("complete");
    println!("{name:?}: {} states", checker.unique_state_count());
    Ok(())
}

/// Shows that a model can fail, and for the right reason.
#[track_caller]
pub(super) fn refute<W: World>(name: impl Debug, start: W, reason: &str) {
    let violation = explore(name, start).expect_err("the flaw went unnoticed").to_string();
    assert!(violation.contains(reason), "{violation}");
}

/// A part of a world that most moves leave alone, and so neither copy nor hash again.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Shared<T>(Arc<T>, u64);

impl<T: Clone + Hash> Shared<T> {
    pub(super) fn new(value: T) -> Self {
        let mut shared = Self(Arc::new(value), 0);
        shared.change(|_| {});
        shared
    }

    pub(super) fn change<R>(&mut self, change: impl FnOnce(&mut T) -> R) -> R {
        let (result, mut hasher) = (change(Arc::make_mut(&mut self.0)), DefaultHasher::new());
        self.0.hash(&mut hasher);
        self.1 = hasher.finish();
        result
    }
}

impl<T> Deref for Shared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> Hash for Shared<T> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.1.hash(hasher);
    }
}

/// The three nodes, as indexes. Their ids are the same numbers.
pub(super) const NODES: [usize; 3] = [0, 1, 2];

/// Node `index` in its incarnation of that number.
pub(super) fn member(index: usize, incarnation: u64) -> entente_core::Member {
    entente_core::Member { id: (index as u64).into(), incarnation: entente_core::Incarnation(incarnation) }
}
