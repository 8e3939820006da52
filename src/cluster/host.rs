//! Acts on what the views say of the cluster: whom to admit, where peers are, and how changes ended.

use std::sync::Arc;

use entente_core::internal::Multiplexer;
use entente_core::runtime::Pending;
use entente_core::wait::{After, Watch};
use entente_core::{Incarnation, Transport};
use entente_election::views::{ClusterId, ClusterSettings, Declined, Event, Roster};

/// What the node's other parts need to know of the cluster.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Membership {
    /// The cluster that this node's storage belongs to. Until there is one, the roster may be another's.
    pub(crate) cluster: Option<ClusterId>,
    pub(crate) roster: Option<Roster>,
    /// A client has none until it has reached its cluster.
    pub(crate) settings: Option<Arc<ClusterSettings>>,
}

pub(crate) struct ClusterHost {
    multiplexer: Multiplexer,
    /// This node's incarnation in views, by which peers admit it.
    incarnation: Incarnation,
    membership: Arc<Watch<Membership>>,
    /// The changes that callers wait for, by their numbers.
    pub(super) changes: Pending<u64, Result<(), Declined>>,
    pub(super) last_change: u64,
}

impl ClusterHost {
    pub(crate) fn new(
        multiplexer: Multiplexer,
        incarnation: Incarnation,
        membership: Arc<Watch<Membership>>,
    ) -> Self {
        Self { multiplexer, incarnation, membership, changes: Pending::default(), last_change: 0 }
    }

    pub(crate) fn on_event<E>(&mut self, event: Event<E>, after: &mut After) {
        match event {
            Event::Identified(id) => self.membership.update(after, |it| it.cluster = Some(id)),
            Event::Roster(roster) => self.membership.update(after, |it| it.roster = Some(*roster)),
            Event::Settings(settings) => self.membership.update(after, |it| it.settings = Some(settings)),
            Event::Admitted(peer) => {
                self.multiplexer.admit(self.incarnation, peer);
                let multiplexer = self.multiplexer.clone();
                after.run(move || multiplexer.greet(peer.id));
            }
            Event::Refused(peer) => self.multiplexer.refuse(peer),
            Event::Address(id, address) => {
                let transport = self.multiplexer.channel(0);
                after.run(move || transport.set_address(id, address.as_deref()));
            }
            Event::Changed(number, outcome) => drop(self.changes.answer(&number, outcome, after)),
            _ => {}
        }
    }

    pub(crate) fn close(&mut self, after: &mut After) {
        self.changes.cancel_all(after);
    }
}
