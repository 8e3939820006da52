//! Protocols that run inside views.

use crate::{Context, Never, NodeId, Protocol, Settings, View};

/// A protocol that assumes what the textbook does, a fixed set of live nodes and perfect links, and
/// relies on views to make that so.
///
/// It is either *running* in one view or *suspended*. It starts suspended. While it runs, this node's
/// lease is valid, no later view has been installed anywhere, and it gets each message that the
/// view's members sent it in this view, once and in order, and no other. While it is suspended it
/// gets requests and timers only, and what it sends is dropped.
///
/// A [coordinated](Self::is_coordinated) service gets other promises, and can serve clients.
pub trait Service: Protocol<Record = Never> {
    /// Starts to run in `view`. Every other member is suspended or runs in this view too, and the
    /// lease of every node that was left out is over. At a client, `view` has only the leader in it.
    fn resume(&mut self, view: &View, cx: &mut Context<'_, Self>);

    /// Stops running. Messages may have been lost; the lease goes on.
    fn suspend(&mut self, cx: &mut Context<'_, Self>);

    /// This node's lease is over, so others may already have what it held. It is suspended.
    fn lapse(&mut self, cx: &mut Context<'_, Self>);

    /// Whether it can't go on in this view, and needs a new one even with the same members.
    fn needs_new_view(&self) -> bool {
        false
    }

    /// Whether only the leader keeps shared state, so that the failure of any other node need not stop it.
    ///
    /// Such a service runs for a whole *tenure*: a run of views under one leader whose lease never lapses.
    /// It gets only messages that were sent in its tenure. Those between the leader and another node come
    /// once and in order, unless [`on_peer`](Protocol::on_peer) reports a gap or the receiver had yet to
    /// start in a view with the sender. Those between two other nodes may be lost, and go through the
    /// leader if either is a client.
    fn is_coordinated(&self) -> bool {
        false
    }

    /// A coordinated service goes on in the next view of its tenure. The lease of every node that was left
    /// out is over.
    fn change_view(&mut self, _view: &View, _cx: &mut Context<'_, Self>) {}

    /// Tells a coordinated service which clients may hold a lease.
    fn on_session(&mut self, _event: SessionEvent, _cx: &mut Context<'_, Self>) {}

    /// At the leader: whether it knows what this client holds. A session for which that stays false expires.
    fn has_reported(&self, _client: NodeId) -> bool {
        true
    }

    /// At a client: whether it holds and wants nothing, and so needs no session.
    fn is_idle(&self) -> bool {
        true
    }

    /// These are the cluster's settings, which may be the same as before.
    ///
    /// A member is told only while it is suspended, and every member runs in a view under the same settings. A client
    /// is told at any time, and always before its leader first says anything to it under them.
    fn configure(&mut self, _settings: &Settings, _cx: &mut Context<'_, Self>) {}

    /// Whether it would be [coordinated](Self::is_coordinated) under these settings.
    fn is_coordinated_under(&self, _settings: &Settings) -> bool {
        self.is_coordinated()
    }

    /// Why a member that was set up with the settings `own` can't run under `settings`, if it can't.
    fn objection_to(&self, _settings: &Settings, _own: &Settings) -> Option<String> {
        None
    }
}

/// What a coordinated service is told of sessions. All but the last are for the leader.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SessionEvent {
    /// These clients, and no others, may have a lease from before this tenure. It is said once in each
    /// tenure, before any session is opened.
    Inherited(Vec<NodeId>),
    /// This client has a new session, in which it holds nothing yet.
    Opened(NodeId),
    /// The guards of this client or member have ended. A member may run again in a later view.
    Ended(NodeId),
    /// At a client: it gets no session, since the cluster has as many as it may.
    Refused,
}
