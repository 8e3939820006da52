//! Following the cluster's settings: its algorithm, and whether locks are cached.

use entente_core::Settings;

use super::interface::{ALGORITHM_SETTING, CACHE_SETTING, MAX_CLIENT_CACHE};
use super::{Config, Cx, Failure, Locks};
use crate::Algorithm;

/// What a node was set up with, and goes back to if its cluster does.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Given<A> {
    /// The algorithm with its options, while another is in use.
    pub(super) algorithm: Option<A>,
    pub(super) name: &'static str,
    pub(super) cache: usize,
}

impl<A: Algorithm> Locks<A> {
    pub(super) fn follow(&mut self, settings: &Settings, cx: &mut Cx<'_, A>) {
        // A coordinator that doesn't cache would never ask for a cached name back.
        let cache = match (settings.get(CACHE_SETTING), self.given.cache) {
            (Some("off"), _) => 0,
            (Some(_), 0) => Config::default().cache,
            (_, given) => given,
        };
        self.table.config.cache = if cx.id().is_client() { cache.min(MAX_CLIENT_CACHE) } else { cache };

        let other = settings.get(ALGORITHM_SETTING).filter(|name| *name != self.table.algorithm.name());
        if cx.id().is_client() {
            if !std::mem::replace(&mut self.table.unsupported, other.is_some()) && other.is_some() {
                self.fail_all(Failure::Unsupported, cx);
            }
        } else if let Some(name) = other
            && let Some(new) = self.given.algorithm.take_if(|it| it.name() == name).or_else(|| A::named(name))
        {
            let old = std::mem::replace(&mut self.table.algorithm, new);
            if old.name() == self.given.name {
                self.given.algorithm = Some(old);
            }
        }
    }

    /// Whether the algorithm in `settings` is coordinated.
    pub(super) fn coordinates_under(&self, settings: &Settings) -> bool {
        let name = settings.get(ALGORITHM_SETTING).unwrap_or(self.table.algorithm.name());
        let known =
            [&self.table.algorithm].into_iter().chain(&self.given.algorithm).find(|it| it.name() == name);
        known.map(A::is_coordinated).or_else(|| A::named(name).map(|it| it.is_coordinated())).unwrap_or(false)
    }

    /// An algorithm with options can't be made from its name, so a node must have been set up with it.
    pub(super) fn lacks_algorithm(settings: &Settings, own: &Settings) -> Option<String> {
        let name = settings.get(ALGORITHM_SETTING).filter(|name| own.get(ALGORITHM_SETTING) != Some(name))?;
        A::named(name)
            .is_none()
            .then(|| format!("it wasn't set up with the algorithm `{}`", name.escape_debug()))
    }
}
