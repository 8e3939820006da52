//! Fencing tokens.
//!
//! A token is an epoch and the Lamport time of the grant. Every message of the algorithm carries the sender's
//! time, and a lock passes from one holder to the next by a chain of them, so tokens rise with no counter
//! kept for each name.
//!
//! A node that dies breaks the chain: it may have granted from its cache at times that nobody has seen. Among
//! peers the next view's epoch makes up for that. A coordinator frees a dead node's names without a new
//! epoch, so under one each node stays within an [`ALLOWANCE`] of what it last heard, and the coordinator
//! steps over that much. The time on its messages is a whole token, so only the coordinator begins an epoch.

use std::ops::RangeInclusive;

use entente_core::{FencingToken, LamportClock, NodeId};

use super::table::Table;
use crate::Algorithm;

/// How far a node's tokens may run ahead of the coordinator's last message to it. Then it gives the cached
/// name back and asks again.
const ALLOWANCE: u64 = 1 << 16;
/// At this time in an epoch a coordinator stops, so that no token spills into an epoch that isn't installed.
/// It has asked for a new view long before.
const LAST_TIME: u64 = FencingToken::MAX_TIME - (1 << 24);

/// A node's tokens under a coordinator. They are counted apart from its clock, which requests also advance.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Allowance {
    /// The latest time on a message from a coordinator.
    heard: u64,
    /// The last token.
    issued: u64,
}

impl<A: Algorithm> Table<A> {
    /// Takes note of the time on a message to this node as one that asks for names.
    #[inline]
    pub(super) fn observe(&mut self, time: u64) {
        self.clock.observe(time);
        if self.coordinated {
            self.allowance.heard = self.allowance.heard.max(time);
        }
    }

    /// Takes note of the token in an announcement. Whoever announces later then has a higher one, for any name, so
    /// tokens put the holders of a topic in the order in which they came.
    pub(super) fn observe_token(&mut self, token: FencingToken) {
        if self.coordinated {
            self.observe_as_coordinator(token.get());
        } else if self.view.as_ref().is_some_and(|view| view.epoch() == token.epoch()) {
            self.clock.observe(token.get() & FencingToken::MAX_TIME);
        }
    }

    /// The token for a grant, unless this node may make none now.
    #[inline]
    pub(super) fn next_token(&mut self) -> Option<FencingToken> {
        if !self.coordinated {
            let token = FencingToken::new(self.view.as_ref()?.epoch(), self.clock.tick().time);
            // The epoch has run out of tokens. `needs_new_view` asked for a new one long before this.
            self.running &= token.is_some();
            return token;
        }
        // Each message of the coordinator has a later time than the last, so each of its grants raises the limit
        // by at least the one token that it needs.
        let Allowance { heard, issued } = &mut self.allowance;
        if *issued >= heard.saturating_add(ALLOWANCE) {
            return None;
        }
        *issued = (*issued).max(*heard).saturating_add(1);
        self.clock.observe(*issued);
        FencingToken::try_from(*issued).ok()
    }

    /// The next token, and those after it that one name may use before they are [counted](Self::count_token).
    pub(super) fn next_tokens(&mut self) -> Option<RangeInclusive<u64>> {
        let first = self.next_token()?.get();
        let last = match self.coordinated {
            true => self.allowance.heard.saturating_add(ALLOWANCE),
            false => first + ALLOWANCE.min(self.config.epoch_length.saturating_sub(self.clock.time())),
        };
        Some(first..=last)
    }

    /// Makes later tokens and messages come after a token from [`next_tokens`](Self::next_tokens).
    pub(super) fn count_token(&mut self, token: FencingToken) {
        if self.coordinated {
            self.allowance.issued = self.allowance.issued.max(token.get());
            self.clock.observe(token.get());
        } else {
            self.observe_token(token);
        }
    }

    /// Forgets all times before this node reports. Later tokens are higher all the same: there is a new epoch,
    /// or the coordinator steps over this node's allowance.
    pub(super) fn reset_clock(&mut self, me: NodeId) {
        (self.clock, self.allowance) = (LamportClock::new(me), Allowance::default());
    }

    /// At the coordinator: takes note of a node's time. No token of that node can be further ahead than
    /// its allowance, so a higher time is not followed.
    #[inline]
    pub(super) fn observe_as_coordinator(&mut self, time: u64) {
        self.clock.observe(time.min(self.clock.time() + ALLOWANCE));
    }

    /// At the coordinator: makes later tokens higher than any that a node may have made unseen.
    pub(super) fn step_over_allowance(&mut self) {
        if !self.is_exhausted() {
            self.clock.observe(self.clock.time() + ALLOWANCE);
        }
    }

    /// At the coordinator: moves on to an epoch that has been installed.
    pub(super) fn begin_epoch(&mut self, epoch: u64) {
        self.clock.observe(FencingToken::new(epoch, 0).map_or(0, FencingToken::get));
    }

    #[inline]
    pub(super) fn time_in_epoch(&self) -> u64 {
        if self.coordinated { self.clock.time() & FencingToken::MAX_TIME } else { self.clock.time() }
    }

    /// Whether the coordinator must wait for a new epoch.
    #[inline]
    pub(super) fn is_exhausted(&self) -> bool {
        // The limit falls with the length of an epoch, so that a test with short epochs can reach it.
        self.time_in_epoch() >= LAST_TIME.min(self.config.epoch_length * ALLOWANCE)
    }
}
