//! A replica that has started: it hands each input to the part that it is for.

use std::collections::BTreeSet;

use entente_core::{Context, NodeId, Protocol, Time};
use entente_txn::Error;

use super::client::Client;
use super::disk::{DiskHealth, DiskMonitor};
use super::effects::{Effects, Event, Timer};
use super::founding::{Founding, Plan};
use super::leader::Leader;
use super::message::{Message, Presence};
use super::peers::Peers;
use super::progress::Tracker;
use super::queueing::Queueing;
use super::reconfiguration::{Reconfiguration, successor};
use super::request::{Request, RequestId, Response};
use super::waiters::Until;
use crate::limits::Tuning;
use crate::queue::{Asker, ToQueue};
use crate::raft::{Consensus, Delivery, Record};
use crate::remote::Report;
use crate::state::{Command, Roster};
use crate::status::Status;

/// The protocol that a [`Running`] replica is part of.
pub(super) trait Outer:
    Protocol<Message = Message, Event = Event, Record = Record, Timer = Timer>
{
}

pub(crate) struct Running {
    pub(crate) consensus: Consensus,
    client: Client,
    leader: Leader,
    pub(super) queueing: Queueing,
    peers: Peers,
    founding: Founding,
    reconfiguration: Reconfiguration,
    disk: DiskMonitor,
    tracker: Tracker,
    /// When [`Timer::Tasks`] is due. It is only ever brought forward, which saves moving it at each step.
    tasks_due: Time,
    /// Whether this node's identity is durable. Until then no peer is told of it, since a crash would change it.
    is_identified: bool,
    /// When this node may next propose a command of its own, such as its roster.
    next_proposal: Time,
    /// Why this node refuses some of its peers.
    refusals: Option<String>,
}

impl Running {
    pub(super) fn new(consensus: Consensus, plan: Plan, random: u64, now: Time) -> Self {
        let tuning = consensus.tuning;
        Self {
            consensus,
            client: Client::new(tuning),
            leader: Leader::new(random),
            queueing: Queueing::default(),
            peers: Peers::new(tuning.failover),
            founding: Founding::new(plan, random, now),
            reconfiguration: Reconfiguration::new(now),
            disk: DiskMonitor::new(tuning.failover),
            tracker: Tracker::default(),
            tasks_due: Time::MAX,
            is_identified: false,
            next_proposal: now,
            refusals: None,
        }
    }

    /// Does all that follows from an input. An error says why the replica has stopped for good.
    pub(super) fn finish_step(&mut self, cx: &mut Context<'_, impl Outer>) -> Result<(), String> {
        self.consensus.run(cx.now())?;
        if let Some(dropped) = self.reconfiguration.just_dropped(&self.consensus) {
            // The link to a node that is gone would go on repeating what it has not acknowledged.
            let is_gone = |node: &NodeId| self.peers.has_left(*node) || !self.consensus.network.hears(*node);
            dropped.into_iter().filter(is_gone).for_each(|node| cx.forget(node));
            if self.resign_if_demoted(cx.now()) {
                self.consensus.run(cx.now())?;
            }
        }
        if self.leader.has_more_to_expire(&self.consensus) {
            self.leader.expire_keys(&self.consensus, cx.now());
            self.consensus.run(cx.now())?;
        }
        self.client.flush(&self.consensus, cx);
        self.queueing.flush(&self.consensus, cx);
        for (to, rpc, delivery) in self.consensus.network.outgoing() {
            match delivery {
                Delivery::Ordered => cx.send_now(to, Message::Raft(rpc)),
                Delivery::Signal => cx.signal(to, Message::Raft(rpc)),
            }
        }
        self.leader.outgoing().into_iter().for_each(|(to, reply)| cx.send_now(to, reply));
        let log = self.consensus.log();
        if let Some(records) = log.journal.next_batch(cx.now()) {
            records.into_iter().for_each(|record| cx.persist(record));
            cx.when_durable(Timer::Durable);
        }
        let garbage = log.garbage.take();
        if !garbage.is_empty() {
            cx.emit_now(Event::Garbage(garbage));
        }
        if let Some(deadline) = self.consensus.deadline().filter(|deadline| *deadline < self.tasks_due) {
            self.tasks_due = deadline;
            cx.set_timer_at(Timer::Tasks, deadline);
        }
        // The node may be waiting for good news, so it gets that at once. Bad news can wait for the next tick.
        let known = &self.tracker.reported;
        if !known.available || !known.caught_up || known.follows < Some(self.founding.plan.roster.version) {
            self.report_progress(cx);
        }
        Ok(())
    }

    fn report_progress(&mut self, cx: &mut Context<'_, impl Outer>) {
        let (minutes, disk_works) = (self.founding.restore_minutes, self.disk.overdue().is_none());
        if let Some(progress) = self.tracker.update(&self.consensus, minutes, disk_works, cx.now()) {
            cx.emit_now(Event::Progress(progress));
        }
    }

    pub(super) fn on_request(&mut self, id: RequestId, request: Request, cx: &mut Context<'_, impl Outer>) {
        let (now, tuning) = (cx.now(), self.consensus.tuning);
        let wait = match request {
            Request::Submit(command) => return self.client.submit(Some(id), command, now),
            Request::Fresh => return self.client.read(id, now),
            Request::Changes(cursor) => return self.client.watch(id, cursor, &self.consensus, now),
            Request::Queue(ToQueue::Claim(claim)) => {
                return self.queueing.claims.claim(Asker::User(id), claim, now);
            }
            Request::Queue(ToQueue::Leave(transaction)) => {
                self.queueing.claims.leave(transaction);
                None
            }
            Request::Stale => Some((tuning.timeout, Until::HasCopy)),
            Request::Resolved { id, briefly: true } => Some((tuning.heartbeat(), Until::Resolved(id))),
            Request::Resolved { id, briefly: false } => Some((tuning.timeout, Until::Resolved(id))),
            Request::Resign => {
                self.say_goodbye(cx);
                self.resign(now).map(|term| (tuning.heartbeat(), Until::Succeeded(term)))
            }
            Request::SetVoters(roster) => {
                self.set_voters(roster, cx);
                None
            }
            Request::AllowFounding => {
                self.founding.allow(now);
                self.try_found(now);
                None
            }
            Request::SetLease(lease) => {
                let tuning = tuning.for_lease(lease);
                self.consensus.retune(tuning, now);
                (self.client.tuning, self.peers.failover, self.disk.failover) =
                    (tuning, tuning.failover, tuning.failover);
                None
            }
            Request::SetRefusals(text) => {
                self.refusals = text;
                None
            }
        };
        match wait {
            Some((span, until)) => {
                self.client.waiters.add(id, now + span, until, &self.consensus.applied(), cx)
            }
            None => cx.respond(id, Ok(Response::Done)),
        }
    }

    pub(super) fn on_message(&mut self, from: NodeId, message: Message, cx: &mut Context<'_, impl Outer>) {
        if from != self.consensus.me.node {
            self.consensus.hear(from, cx.now());
        }
        match message {
            Message::Presence(presence) => self.on_presence(from, presence, cx),
            Message::Raft(rpc) => self.consensus.on_rpc(from, rpc, cx.now()),
            Message::Propose(id, _) if self.disk.overdue().is_some() => self.leader.decline(from, id),
            Message::Propose(id, commands) => {
                self.leader.on_propose(&self.consensus, (from, id), commands, cx.now());
            }
            Message::ReadIndex(id) => self.leader.on_read_index(&self.consensus, from, id),
            Message::Reply(id, reply) => self.client.on_reply(&self.consensus, (from, id), reply, cx),
            Message::ToQueue(message) => self.queueing.on_message(&self.consensus, from, message, cx.now()),
            Message::Turn(turn) => self.queueing.claims.on_turn(turn),
            Message::Leaving => self.peers.on_leaving(from, cx.now()),
            Message::ToGateway(_) | Message::FromGateway(_) => {}
        }
    }

    pub(super) fn on_timer(&mut self, timer: Timer, cx: &mut Context<'_, impl Outer>) {
        match timer {
            Timer::Tasks => self.tasks_due = Time::MAX,
            Timer::Durable => self.consensus.log().journal.on_durable(cx.now()),
            Timer::Tick => self.tick(cx),
            Timer::Retry => self.client.end_backoff(),
            // The end of each step looks at the watches and the batches.
            Timer::Watches | Timer::Batch => {}
        }
    }

    /// Handles the news that the link to a peer has lost messages, or leads to a new incarnation.
    pub(super) fn on_link_reset(&mut self, peer: NodeId, cx: &mut Context<'_, impl Outer>) {
        self.consensus.network.fail_calls(peer);
        self.client.resend_if(|leader| leader.node == peer);
        self.queueing.on_link_reset(peer, cx.now());
        self.peers.forget(peer);
        self.announce(peer, cx);
    }

    /// The first tick comes once this node's identity is durable, and the others once a heartbeat.
    fn tick(&mut self, cx: &mut Context<'_, impl Outer>) {
        let now = cx.now();
        cx.set_timer(Timer::Tick, self.consensus.tuning.heartbeat());
        self.is_identified = true;
        self.consensus.tick(now);
        self.peers.forget_silent(now);
        self.check_disk(now);
        self.expire_requests(cx);
        self.try_found(now);
        if self.consensus.applied().last.is_some() {
            self.founding.plan.restore = None;
            self.propose_own_commands(cx);
        }
        if self.consensus.term_as_leader().is_some() {
            self.resign_if_demoted(now);
            self.leader.expire_keys(&self.consensus, now);
            self.reconfiguration.advance(&self.consensus, &self.peers, now);
        } else {
            self.reconfiguration.last_as_follower = now;
            self.audience(now).into_iter().for_each(|peer| self.announce(peer, cx));
        }
        self.report_progress(cx);
        self.queueing.tick(&self.consensus, self.tracker.is_current(&self.consensus, now), now);
    }

    /// Gives up the lead if this node's disk is overdue, and keeps it from standing again until the disk works.
    ///
    /// It keeps the lead if the others couldn't elect anyone, since it still serves reads. If their disks are slow
    /// too, it waits for its own for much longer.
    fn check_disk(&mut self, now: Time) {
        self.disk.observe(self.consensus.log().journal.writing_for(now), now);
        self.consensus.allow_elections(self.disk.overdue().is_none());
        let Some((writing_for, term)) = self.disk.overdue().zip(self.consensus.term_as_leader()) else {
            return;
        };
        let worst = self.disk.worst_successor();
        if let Some((successor, true)) = successor(&self.consensus, &self.peers, worst, now) {
            tracing::warn!(?writing_for, to = %successor.node, "the disk is overdue: handing over the store's lead");
            self.consensus.resign(term, successor);
        }
    }

    /// Hands over the lead, if this node has it and hears another voter, and gives the term that this ends.
    fn resign(&mut self, now: Time) -> Option<u64> {
        let term = self.consensus.term_as_leader()?;
        let pick = |worst| successor(&self.consensus, &self.peers, worst, now);
        let (successor, _) = pick(DiskHealth::Healthy).or_else(|| pick(DiskHealth::Slow))?;
        self.consensus.resign(term, successor);
        Some(term)
    }

    /// Tells the leader that this node is shutting down, unless it has a vote.
    fn say_goodbye(&self, cx: &mut Context<'_, impl Outer>) {
        let me = self.consensus.me;
        let votes =
            self.consensus.metrics(|metrics| metrics.membership_config.voter_ids().any(|it| it == me));
        if let Some(leader) = self.consensus.leader().filter(|leader| leader.node != me.node && !votes) {
            cx.signal(leader.node, Message::Leaving);
        }
    }

    /// Hands over the lead if this node has lost its vote, and says whether it did. openraft would let it lead on
    /// as a learner, but its node is about to stop.
    fn resign_if_demoted(&mut self, now: Time) -> bool {
        let is_me = |voter| voter == self.consensus.me;
        let votes = self.consensus.applied().membership.voter_ids().any(is_me)
            || self.consensus.metrics(|metrics| metrics.membership_config.voter_ids().any(is_me));
        !votes && self.resign(now).is_some()
    }

    fn expire_requests(&mut self, cx: &mut Context<'_, impl Outer>) {
        let late = self.client.expire(&self.consensus, cx);
        if late.is_empty() {
            return;
        }
        let timeout = self.consensus.tuning.timeout;
        let mut cause = format!("the replicated store didn't answer in {timeout:?}: {}", self.status());
        if let Some(span) = self.disk.overdue() {
            cause += &format!("; a write to this node's disk has taken {span:.1?} so far");
        }
        cause.extend(self.refusals.iter().flat_map(|refusals| ["; ", refusals]));
        for (id, in_doubt) in late {
            let unknown = in_doubt.map(|id| Error::Unknown { id, cause: cause.clone() });
            cx.respond(id, Err(unknown.unwrap_or_else(|| Error::Unavailable(cause.clone()))));
        }
    }

    fn set_voters(&mut self, roster: Roster, cx: &mut Context<'_, impl Outer>) {
        let known = &mut self.founding.plan.roster;
        if roster.version > known.version || known.voters.is_empty() {
            *known = roster;
            self.next_proposal = cx.now();
        }
        self.propose_own_commands(cx);
    }

    /// Proposes what the log lacks, once a failover time until it is there: this node's roster, and revisions of
    /// its own for a store that was restored in format 1.
    ///
    /// The roster goes through the log since the leader's own node may be the last to hear of it.
    fn propose_own_commands(&mut self, cx: &mut Context<'_, impl Outer>) {
        if cx.now() < self.next_proposal {
            return;
        }
        let (applied, roster) = (self.consensus.applied(), &self.founding.plan.roster);
        let logged = applied.state.data.roster.as_ref().map(|logged| logged.version);
        let is_new = logged < Some(roster.version) && !roster.voters.is_empty();
        let set_voters = is_new.then(|| Command::SetVoters(roster.clone()));
        let renumber = applied.needs_origin().then(|| Command::Renumber(cx.me().incarnation.0));
        for command in set_voters.into_iter().chain(renumber) {
            self.next_proposal = cx.now() + self.consensus.tuning.failover;
            self.client.submit(None, command, cx.now());
        }
    }

    fn try_found(&mut self, now: Time) {
        if self.is_identified {
            self.founding.try_found(&self.consensus, &self.peers, now);
        }
    }

    /// The peers that this node, which doesn't lead, should tell that it is there.
    fn audience(&self, now: Time) -> BTreeSet<NodeId> {
        let Consensus { me, contact, tuning, .. } = &self.consensus;
        let is_led = contact.is_some_and(|contact| now - contact.at < tuning.failover / 2);
        let voters: Vec<_> =
            self.consensus.metrics(|metrics| metrics.membership_config.voter_ids().collect());
        let Plan { roster, peers, .. } = &self.founding.plan;
        match self.consensus.leader().filter(|_| is_led && self.disk.overdue().is_none()) {
            Some(_) if voters.contains(me) && self.disk.health() == DiskHealth::Healthy => BTreeSet::new(),
            Some(leader) => [leader.node].into(),
            None => voters.iter().map(|voter| voter.node).chain(&roster.voters | peers).collect(),
        }
    }

    /// Tells a peer that this node is there.
    fn announce(&self, to: NodeId, cx: &mut Context<'_, impl Outer>) {
        if self.is_identified && to != self.consensus.me.node {
            let presence = Presence {
                disk: self.consensus.me.disk,
                diskless: self.founding.plan.diskless,
                health: self.disk.health(),
                blank: self.consensus.log().is_blank().then(|| self.founding.checksum()),
                wall_clock: self.founding.wall_clock(cx.now()),
            };
            cx.signal(to, Message::Presence(presence));
        }
    }

    fn on_presence(&mut self, from: NodeId, presence: Presence, cx: &mut Context<'_, impl Outer>) {
        self.founding.is_founded |= presence.blank.is_none();
        if presence.health == DiskHealth::Hung {
            self.consensus.network.on_hung_disk(from, cx.now());
        }
        let is_first = self.peers.insert(from, presence, cx.now());
        // A blank peer must learn whether the store exists, or it might found another.
        if presence.blank.is_some() && (is_first || !self.consensus.log().is_blank()) {
            self.announce(from, cx);
        }
        self.try_found(cx.now());
    }

    /// What this node tells a proxy of itself.
    pub(super) fn report(&self, now: Time) -> Report {
        let Status { founded, leader, voters, revision, size, quota, .. } = self.status();
        let (Tuning { failover, timeout, .. }, applied) = (self.consensus.tuning, self.consensus.applied());
        let (has_data, turn) = (applied.last.is_some(), applied.state.data.outcomes.turn());
        let serving = self.tracker.is_current(&self.consensus, now);
        Report { has_data, serving, founded, leader, voters, revision, size, quota, turn, failover, timeout }
    }

    pub(super) fn status(&self) -> Status {
        let (consensus, founding, me) = (&self.consensus, &self.founding, self.consensus.me);
        let members = consensus.metrics(|metrics| metrics.membership_config.clone());
        let members = members.membership();
        let mut voters: BTreeSet<_> = members.voter_ids().map(|voter| voter.node).collect();
        let founded = !voters.is_empty() || founding.is_founded;
        if voters.is_empty() {
            voters.clone_from(&founding.plan.roster.voters);
        }
        let holding_up = |test: &dyn Fn(NodeId, &(Presence, Time)) -> bool| {
            self.peers.iter().filter(|(peer, it)| !founded && test(*peer, it)).map(|(peer, _)| peer).collect()
        };
        let leader = consensus.leader().map(|leader| leader.node);
        // A follower hears only its leader, so it can't tell who else is silent.
        let listens = leader.is_none_or(|leader| leader == me.node);
        // Until the change that seats a wiped node has committed, a majority still counts its old storage.
        let has_its_seat =
            consensus.applied().membership.voter_ids().filter(|voter| voter.node == me.node).eq([me]);
        let is_silent = |node: &NodeId| listens && *node != me.node && !consensus.network.hears(*node);
        let data = &consensus.applied().state.data;
        Status {
            has_copy: true,
            through: None,
            founded,
            leader,
            votes: members.voter_ids().any(|voter| voter == me) && has_its_seat,
            learners: members.non_write_voter_ids().map(|learner| learner.node).collect(),
            silent: voters.iter().copied().filter(is_silent).collect(),
            dissenting: holding_up(&|peer, (presence, _)| founding.dissents(peer, presence)),
            skewed: holding_up(&|_, it| founding.is_skewed(it)),
            voters,
            revision: data.revision,
            size: data.rows.size(),
            quota: data.quota.unwrap_or(consensus.tuning.quota),
        }
    }
}
