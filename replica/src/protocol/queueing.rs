//! A replica's part in the [queues for keys](crate::queue): it asks the leader, and may be the leader.

use entente_core::{NodeId, Time};

use super::effects::Effects;
use super::message::Message;
use super::request::Response;
use crate::queue::{Asker, Claims, Output, Queues, ToQueue};
use crate::raft::{Consensus, Leadership};
use crate::remote::FromGateway;

#[derive(Default)]
pub(super) struct Queueing {
    pub(super) claims: Claims,
    /// The leader that has been sent the claims.
    asked: Option<Leadership>,
    queues: Queues,
    /// The term to which the queues belong.
    term: Option<u64>,
}

impl Queueing {
    fn leads(&mut self, consensus: &Consensus) -> bool {
        let term = consensus.term_as_leader();
        if std::mem::replace(&mut self.term, term) != term {
            self.queues.clear();
        }
        term.is_some()
    }

    pub(super) fn on_message(&mut self, consensus: &Consensus, from: NodeId, message: ToQueue, now: Time) {
        match self.leads(consensus) {
            true => self.queues.on_message(from, message, now),
            false => self.queues.decline(from, &message),
        }
    }

    /// Handles the news that the link to a peer has lost messages, or leads to a new incarnation.
    pub(super) fn on_link_reset(&mut self, peer: NodeId, now: Time) {
        self.queues.remove_all(|through| through == peer, now);
        self.asked.take_if(|leader| leader.node == peer);
    }

    /// `is_served` says whether this node is in touch with a leader that has a majority.
    pub(super) fn tick(&mut self, consensus: &Consensus, is_served: bool, now: Time) {
        let failover = consensus.tuning.failover;
        self.claims.tick(is_served, failover, now);
        if self.leads(consensus) {
            self.queues
                .remove_all(|through| through != consensus.me.node && !consensus.network.hears(through), now);
            self.queues.tick(failover, now);
        }
    }

    /// Sends what is to be sent. It is called at the end of each step.
    pub(super) fn flush(&mut self, consensus: &Consensus, cx: &mut impl Effects) {
        self.queues.answers.drain(..).for_each(|(to, turn)| cx.send(to, Message::Turn(turn)));
        let mut outputs = self.claims.take_outputs();
        if outputs.is_empty() && self.claims.is_empty() {
            return;
        }
        let leader = consensus.leader();
        if std::mem::replace(&mut self.asked, leader) != leader {
            // A new claim is among those that are repeated, and must not pass them.
            outputs.retain(|output| !matches!(output, Output::Send(ToQueue::Claim(_))));
            self.claims.repeat_all(cx.now());
            outputs.extend(self.claims.take_outputs());
        }
        for output in outputs {
            match (output, leader) {
                (Output::Send(message), Some(leader)) => cx.send(leader.node, Message::ToQueue(message)),
                (Output::Send(_), None) => {}
                (Output::Answer(Asker::Proxy(proxy), turn), _) => {
                    cx.send(proxy, Message::FromGateway(FromGateway::Turn(turn)));
                }
                (Output::Answer(Asker::User(id), turn), _) => {
                    cx.respond(id, turn.conflict.map_or(Ok(Response::Done), |it| Err(it.into())));
                }
            }
        }
    }
}
