//! Stands in for `replica.rs` without the feature `replica`, so that the node's other files need no `cfg`. A
//! [`ReplicaPart`] can't be made, so none of its methods is ever called.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use entente_core::{Storage, Transport};
use entente_election::views::{ReplicaState, Request, Roster};
use entente_txn::commit::{self, Coordinator};

use super::setup::ReplicaSetup;
use crate::error::Error;

#[derive(Default)]
pub(crate) struct ReplicaSettings {}

impl ReplicaSettings {
    pub(crate) fn token_floor(&self, given: u64) -> Result<u64, Error> {
        Ok(given)
    }

    pub(crate) fn keeps_copy(&self) -> bool {
        false
    }

    pub(crate) fn restores(&self) -> bool {
        false
    }

    pub(crate) fn start(
        self,
        _: ReplicaSetup,
        _: impl Transport,
        _: Arc<dyn Storage>,
    ) -> Result<Option<ReplicaPart>, Error> {
        Ok(None)
    }
}

pub(crate) enum ReplicaPart {}

impl ReplicaPart {
    pub(crate) fn attach(&self, _: commit::Builder) -> commit::Builder {
        match *self {}
    }

    pub(crate) fn state(&self) -> Option<ReplicaState> {
        match *self {}
    }

    pub(crate) fn why_unavailable(&self) -> Option<String> {
        match *self {}
    }

    pub(crate) fn writing_for(&self) -> Duration {
        match *self {}
    }

    pub(crate) async fn close(&self) {}

    pub(crate) fn halt(&self) {}
}

pub(crate) struct Relay<'a>(&'a ReplicaPart);

impl<'a> Relay<'a> {
    pub(crate) fn new(part: &'a ReplicaPart) -> Self {
        Self(part)
    }

    pub(crate) fn on_roster(&self, _: &Roster) {}

    pub(crate) fn on_lease(&self, _: Duration) {}

    pub(crate) fn poll_progress<R>(&mut self, _: &Context<'_>) -> Poll<Vec<Request<R>>> {
        match *self.0 {}
    }

    pub(crate) fn is_running(&self) -> bool {
        match *self.0 {}
    }

    pub(crate) async fn on_tick(&mut self, _: &Coordinator, _: Option<String>) {}
}
