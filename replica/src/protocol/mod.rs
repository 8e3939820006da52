//! One replica, as a [`Protocol`]: openraft on its executor, and the requests of this node's users.
//!
//! Each step hands its input to a task, runs the tasks until all of them wait, and passes on the
//! messages and records that they left. openraft knows best what must wait for the disk, so nothing
//! here is held back by the driver.

mod change;
mod client;
mod cursor;
mod group;
mod interface;
mod lane;
mod leader;
mod parked;
#[cfg(test)]
mod probes;

use std::sync::{Arc, OnceLock};

use entente_core::{Checkpoint, Context, NodeId, PeerEvent, Protocol, Time};
use openraft::async_runtime::WatchReceiver;

use self::client::Client;
pub(crate) use self::cursor::Cursor;
use self::group::Group;
pub(crate) use self::group::Plan;
pub(crate) use self::interface::{Answer, Ask, Event, Message, Serial, Ticket};
use self::interface::{Here, Reply};
use self::lane::Route;
use crate::limits::Tuning;
use crate::planted::Bug;
use crate::raft::{self, Call, Identity, Machine, Network, Post, Raft, Record, Recovery, Return, Server};
use crate::runtime::Executor;

type Cx<'a, 'b> = &'a mut Context<'b, Replication>;

pub(crate) enum Replication {
    Recovering(Plan, Tuning, Box<Recovery>),
    Running(Box<Running>),
    /// It didn't start, since its backup can't be restored for this reason.
    Refused(String),
    Stopped,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Timer {
    /// A task's sleep ends.
    Tasks,
    Durable,
    /// Deadlines and members are looked at.
    Chores,
    /// A leader that declined is asked again.
    Retry,
    Pause(Ticket),
}

pub(crate) struct Running {
    me: Identity,
    tuning: Tuning,
    executor: Executor,
    /// When [`Timer::Tasks`] is due. It is only ever brought forward, which saves moving it at each step.
    alarm: Time,
    raft: Raft,
    pub(crate) machine: Machine,
    network: Network,
    server: Server,
    client: Client,
    group: Group,
    /// As leader: the term, and the time up to which the state's clock has been moved on.
    stamped: (u64, Time),
    /// Why it is to stop.
    retired: Option<String>,
}

impl Replication {
    pub(crate) fn new(plan: Plan, tuning: Tuning) -> Self {
        Self::Recovering(plan, tuning, Box::default())
    }

    fn step(&mut self, cx: Cx<'_, '_>, input: impl FnOnce(&mut Running, Cx<'_, '_>)) {
        let Self::Running(running) = self else { return };
        input(running, cx);
        if let Err(reason) = running.settle(cx) {
            self.fail(reason, cx);
        }
    }

    fn fail(&mut self, reason: String, cx: Cx<'_, '_>) {
        tracing::error!(reason, "the replica has stopped");
        *self = Self::Stopped;
        cx.emit_now(Event::Failed(reason));
    }
}

impl Running {
    fn new(plan: Plan, tuning: Tuning, mut recovery: Recovery, cx: Cx<'_, '_>) -> Result<Self, String> {
        recovery.check()?;
        let random = cx.me().incarnation.0;
        let disk = if Bug::Amnesia.is_planted() { 1 } else { random.max(1) };
        let me = recovery.identity().unwrap_or(Identity { node: cx.id(), disk });
        let (machine, network) = (Machine::new(recovery, me, tuning), Network::new(Serial(random), tuning));
        machine.applied().check_origin(plan.was_restored);
        let config = Arc::new(raft::config(&tuning).validate().map_err(|error| error.to_string())?);

        let (mut executor, built) = (Executor::default(), Arc::new(OnceLock::new()));
        executor.seed(random);
        let building = Raft::new(me, config, network.clone(), machine.log.clone(), machine.clone());
        executor.spawn({
            let built = built.clone();
            async move { drop(built.set(building.await.map_err(|error| error.to_string()))) }
        });
        executor.run(cx.now())?;
        let raft = built.get().ok_or("its log can't be replayed")?.clone()?;
        Ok(Self {
            me,
            tuning,
            executor,
            alarm: Time::MAX,
            raft,
            machine,
            network,
            server: Server::default(),
            client: Client::new(),
            group: Group::new(plan, cx.now()),
            stamped: (0, Time::ZERO),
            retired: None,
        })
    }

    /// Does all that follows from an input.
    fn settle(&mut self, cx: Cx<'_, '_>) -> Result<(), String> {
        self.retired.take().map_or(Ok(()), Err)?;
        self.executor.run(cx.now())?;
        if let Err(fatal) = &self.raft.metrics().borrow_watched().running_state {
            return Err(fatal.to_string());
        }
        self.attend(cx);
        for (to, message, post) in self.network.outgoing() {
            match post {
                Post::Ordered => cx.send_now(to, message),
                Post::Signal => cx.signal(to, message),
            }
        }
        if let Some(records) = self.machine.log.journal.take() {
            records.into_iter().for_each(|record| cx.persist(record));
            cx.when_durable(Timer::Durable);
        }
        if let Some(deadline) = self.executor.deadline().filter(|deadline| *deadline < self.alarm) {
            self.alarm = deadline;
            cx.set_timer_at(Timer::Tasks, deadline);
        }
        Ok(())
    }

    /// The leader, as far as this node knows, unless it is silent. It may have lost its majority and
    /// not know: openraft then still calls it the leader, but it takes no proposal and serves no read.
    fn route(&self) -> Option<Route> {
        let metrics = self.raft.metrics();
        let metrics = metrics.borrow_watched();
        let leader = metrics.current_leader.filter(|it| *it == self.me || self.network.hears(it.node))?;
        Some((leader.node, metrics.current_term))
    }

    fn on_message(&mut self, from: NodeId, message: Message, cx: Cx<'_, '_>) {
        if from != self.me.node {
            self.network.hear(from, cx.now());
        }
        match message {
            Message::Here(here) => self.on_here(from, here, cx),
            Message::Call { serial, to, post, call } => {
                if to == self.me && matches!(call, Call::Append { .. }) {
                    self.group.led = Some(cx.now());
                }
                let serving =
                    if to == self.me { self.server.serve(self.raft.clone(), from, call) } else { None };
                let network = self.network.clone();
                self.executor.spawn(async move {
                    let value = if let Some(serving) = serving { serving.await } else { None };
                    network.post(from, Message::Return(serial, value.unwrap_or(Return::Refused)), post);
                });
            }
            Message::Return(serial, value) => self.network.on_return(from, serial, value),
            Message::Propose(serial, commands) => self.on_propose(from, serial, commands, cx.now()),
            Message::ReadIndex(serial) => self.on_read_index(from, serial),
            Message::Reply(serial, reply) => self.on_reply(from, serial, reply, cx),
        }
    }

    fn do_chores(&mut self, cx: Cx<'_, '_>) {
        cx.set_timer(Timer::Chores, self.tuning.heartbeat());
        self.network.tick(cx.now());
        self.server.retain(|peer| self.network.hears(peer));
        self.expire(cx);
        self.tend_group(cx);
        if self.machine.log.needs_snapshot() {
            let raft = self.raft.clone();
            self.executor.spawn(async move { drop(raft.trigger().snapshot().await) });
        }
    }
}

impl Protocol for Replication {
    type Message = Message;
    type Request = (Ticket, Ask);
    type Event = Event;
    type Record = Record;
    type Timer = Timer;

    fn recover(&mut self, record: Record) {
        if let Self::Recovering(_, _, recovery) = self {
            recovery.add(record);
        }
    }

    fn checkpoint(record: &Record) -> Option<Checkpoint> {
        match record {
            Record::BeginSnapshot(_) => Some(Checkpoint::Begin),
            Record::EndSnapshot => Some(Checkpoint::End),
            _ => None,
        }
    }

    fn start(&mut self, cx: Cx<'_, '_>) {
        let Self::Recovering(plan, tuning, recovery) = std::mem::replace(self, Self::Stopped) else { return };
        if let Some(restore) = &plan.restore
            && recovery.is_blank()
            && plan.roster.voters.contains(&cx.id())
            && let Err(reason) = restore.check()
        {
            return *self = Self::Refused(reason);
        }
        match Running::new(plan, tuning, *recovery, cx) {
            Ok(running) => *self = Self::Running(Box::new(running)),
            Err(reason) => self.fail(reason, cx),
        }
        // Nobody is told of an identity that a crash could take back.
        self.step(cx, |_, _| {});
        cx.when_durable(Timer::Chores);
    }

    fn on_request(&mut self, (ticket, ask): (Ticket, Ask), cx: Cx<'_, '_>) {
        self.step(cx, |running, cx| running.on_ask(ticket, ask, cx));
    }

    fn on_message(&mut self, from: NodeId, message: Message, cx: Cx<'_, '_>) {
        self.step(cx, |running, cx| running.on_message(from, message, cx));
    }

    fn on_timer(&mut self, timer: Timer, cx: Cx<'_, '_>) {
        self.step(cx, |running, cx| match timer {
            Timer::Tasks => running.alarm = Time::MAX,
            Timer::Durable => running.machine.log.journal.durable(),
            Timer::Chores => running.do_chores(cx),
            Timer::Retry => running.client.stop_resting(),
            Timer::Pause(ticket) => cx.emit_now(Event::Answer(ticket, Ok(Answer::Done))),
        });
    }

    fn on_peer(&mut self, peer: NodeId, _: PeerEvent, cx: Cx<'_, '_>) {
        self.step(cx, |running, cx| {
            running.network.broken(peer);
            running.client.recall(|(leader, _), _| leader == peer);
            running.on_met(peer, cx);
        });
    }
}
