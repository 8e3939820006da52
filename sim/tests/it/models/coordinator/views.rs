//! The part of views in this model: which messages reach a node, and what it is told of each fault.

use entente_core::{PeerEvent, Protocol, Service, View};
use entente_mutex_algos::Locks;
use entente_mutex_algos::algorithms::Centralized;
use entente_sim::Violation;

use super::super::explore::{NODES, Shared};
use super::{CLIENT, Cluster, Fault, Flaw, Move, Node, Stack, User};

impl Cluster {
    /// The newest view as `node` sees it. A client's has only the leader in it.
    fn view(&self, node: usize) -> View {
        let member = |it: usize| match it {
            _ if it == CLIENT || (node == CLIENT && it != self.leader) => None,
            _ if it == node => Some(self.nodes[it].me),
            _ => self.nodes[it].served,
        };
        View::new(self.epoch, self.nodes[self.leader].me.id, NODES.into_iter().filter_map(member))
    }

    /// No node leads twice, so a message's tenure is told by which of its ends leads.
    pub(super) fn deliver(&mut self, from: usize, to: usize) -> Result<(), Violation> {
        let place = self.flying.iter().position(|it| (it.0, it.1) == (from, to)).expect("it is on its way");
        let (sender, follows) = (&self.nodes[from], self.nodes[to].follows);
        let is_heard = follows == Some(from) || (follows == Some(to) && sender.served == Some(sender.me));
        let id = sender.me.id;
        match self.flying.remove(place).2 {
            Some(message) if is_heard => self.step(to, |locks, cx| locks.on_message(id, message, cx)),
            None if follows.is_some() => self.step(to, |locks, cx| locks.on_peer(id, PeerEvent::Gap, cx)),
            _ => Ok(()),
        }
    }

    fn suspend(&mut self, node: usize) -> Result<(), Violation> {
        self.nodes[node].is_behind = true;
        if self.nodes[node].follows.take().is_some() { self.step(node, Stack::suspend) } else { Ok(()) }
    }

    fn lapse(&mut self, node: usize) -> Result<(), Violation> {
        self.nodes[node].has_lapsed = self.nodes[node].served.is_some();
        if self.bounds.flaw == Some(Flaw::NoLapse) {
            return Ok(());
        }
        if self.holders().any(|holder| holder == node) {
            self.nodes[node].user = User::Idle;
        }
        self.suspend(node)?;
        self.step(node, Stack::lapse)
    }

    pub(super) fn start(&mut self, node: usize) -> Result<(), Violation> {
        let (view, leader) = (self.view(node), self.leader);
        if self.nodes[node].follows != Some(leader) {
            self.suspend(node)?;
        }
        // A member that has lapsed may be in the next view, and is then never dismissed.
        (self.nodes[node].is_behind, self.nodes[node].has_lapsed) = (false, false);
        match self.nodes[node].follows.replace(leader) {
            Some(_) => self.step(node, |locks, cx| locks.change_view(&view, cx)),
            None => self.step(node, |locks, cx| locks.resume(&view, cx)),
        }
    }

    /// The coordinator starts in a new view. The other member does so in a later move.
    pub(super) fn change_view(&mut self) -> Result<(), Violation> {
        self.epoch += 1;
        self.nodes[3 - self.leader].is_behind = true;
        self.start(self.leader)
    }

    pub(super) fn strike(&mut self, fault: Fault) -> Result<(), Violation> {
        match fault {
            Fault::ChangeView => self.change_view(),
            Fault::Gap(from, to) => {
                self.flying.retain(|it| (it.0, it.1) != (from, to));
                if self.bounds.flaw == Some(Flaw::SilentGap) {
                    return Ok(());
                }
                self.flying.push((from, to, None));
                let peer = self.nodes[to].me.id;
                self.step(from, |locks, cx| locks.on_peer(peer, PeerEvent::Gap, cx))
            }
            Fault::Lapse(node) => self.lapse(node),
            Fault::Restart(node) => {
                self.lapse(node)?;
                self.flying.retain(|it| it.0 != node && it.1 != node);
                let Node { me, locks, user, .. } = &mut self.nodes[node];
                me.incarnation.0 += 1;
                (*locks, *user) =
                    (Shared::new(Locks::new(Centralized::new(), self.bounds.config)), User::Idle);
                let me = *me;
                self.step(node, Stack::start)?;
                self.step(self.leader, |locks, cx| locks.on_peer(me.id, PeerEvent::Met(me.incarnation), cx))
            }
            Fault::NewCoordinator { old_stays } => {
                // The client goes on under the old coordinator, and gets what that has sent.
                self.flying.retain(|it| it.1 == CLIENT);
                [1, 2].into_iter().try_for_each(|node| self.suspend(node))?;
                if !old_stays {
                    self.nodes[2].served = None;
                    self.lapse(2)?;
                }
                (self.leader, self.has_inherited, self.nodes[CLIENT].is_behind) = (1, false, true);
                self.nodes[1].served = Some(self.nodes[1].me);
                self.change_view()
            }
        }
    }

    /// What views do next, which they do sooner or later. A node that isn't served may stay away for good.
    pub(super) fn owed(&self) -> impl Iterator<Item = Move> {
        let owed = |node: usize| {
            let Node { me, is_behind, served, has_lapsed, .. } = self.nodes[node];
            let may_start = is_behind && served == Some(me) && !(node == CLIENT && has_lapsed);
            match node == CLIENT && !self.has_inherited {
                true => [Some(Move::Inherit), None],
                false => [has_lapsed.then_some(Move::Dismiss(node)), may_start.then_some(Move::Start(node))],
            }
        };
        NODES.into_iter().flat_map(owed).flatten()
    }
}
