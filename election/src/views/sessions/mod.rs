//! Sessions: leases for clients, which are in no view and so cost no epoch and no disk write.
//!
//! 1. A client pings every voter, and holds a lease that a majority backs, counted as a member's is
//!    (`client.rs`). So it outlasts the leader. It finds the voters by asking any member (`contacts.rs`).
//! 2. The leader admits a session, and tells the voters to acknowledge it (`leader.rs`, `voter.rs`).
//! 3. When it falls silent, the leader has the voters stop, and wait out what they gave. Once a majority has,
//!    the lease is over, and the service frees what the client held. A goodbye ends it at once.
//! 4. A new leader asks the voters of its view which sessions they back. Any lease rests on one of them.
//!
//! `docs/sessions.md` gives each rule with the schedule that it closes.

mod client;
mod contacts;
mod leader;
mod message;
mod voter;

use entente_core::{NodeId, Time};

use self::client::Client;
use self::leader::Leader;
pub(super) use self::message::{Control, Ping, Pong, Welcome};
use self::voter::Voter;

/// What a node knows of sessions, in each of the roles that it may have.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Sessions {
    pub(super) client: Client,
    voter: Voter,
    /// While this node leads a coordinated service.
    leader: Option<Leader>,
}

impl Sessions {
    /// Whether this node leads, and `client` has a session that isn't expiring.
    #[inline]
    pub(super) fn is_open(&self, client: NodeId) -> bool {
        self.leader.as_ref().is_some_and(|leader| leader.open_session(client).is_some())
    }

    /// Like [`is_open`](Self::is_open), and the link leads to the process whose session that is.
    #[inline]
    pub(super) fn is_heard_in_session(&self, client: NodeId) -> bool {
        let session = self.leader.as_ref().and_then(|leader| leader.open_session(client));
        session.is_some_and(|session| self.voter.is_linked_with(session.client))
    }

    pub(super) fn stop_leading(&mut self) {
        self.leader = None;
    }

    /// Whether this member has a link to that client, or this client to that member.
    pub(super) fn has_met(&self, node: NodeId) -> bool {
        self.voter.has_met(node) || self.client.contacts.contains_key(&node)
    }

    /// Gives no client a lease until a leader admits its session again.
    pub(super) fn stop_acknowledging(&mut self) {
        self.voter.stop_acknowledging();
    }

    /// When the last lease ends that a client has from this voter.
    pub(super) fn backed_until(&self) -> Time {
        self.voter.backed_until()
    }

    /// At the leader: how many sessions there are, open or expiring.
    pub(super) fn open(&self) -> usize {
        self.leader.as_ref().map_or(0, Leader::count)
    }

    /// How many sessions this voter backs.
    pub(super) fn count(&self) -> usize {
        self.voter.count()
    }
}
