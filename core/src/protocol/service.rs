//! Protocols that run inside views.

use crate::{Context, Never, Protocol, View};

/// A protocol that assumes what the textbook does, a fixed set of live nodes and perfect links, and
/// relies on views to make that so.
///
/// It is either *running* in one view or *suspended*. It starts suspended. While it runs, this node's
/// lease is valid, no later view has been installed anywhere, and it gets each message that the
/// view's members sent it in this view, once and in order, and no other. While it is suspended it
/// gets requests and timers only, and what it sends is dropped.
pub trait Service: Protocol<Record = Never> {
    /// Starts to run in `view`. Every other member is suspended or runs in this view too, and the
    /// lease of every node that was left out is over.
    fn resume(&mut self, view: &View, cx: &mut Context<'_, Self>);

    /// Stops running. Messages may have been lost; the lease goes on.
    fn suspend(&mut self, cx: &mut Context<'_, Self>);

    /// This node's lease is over, so others may already have what it held. It is suspended.
    fn lapse(&mut self, cx: &mut Context<'_, Self>);

    /// Whether it can't go on in this view, and needs a new one even with the same members.
    fn needs_new_view(&self) -> bool {
        false
    }
}
