//! The verbs that script a [`Sim`].

use std::ops::RangeInclusive;
use std::time::Duration;

use entente_core::internal::{Driver, Input};
use entente_core::{Incarnation, MIN_PACKET, Member, NodeId, Protocol, Settings};

use super::node::Running;
use super::{Happening, Sim};
use crate::nemesis::{Action, Target};
use crate::network::{Obstacle, links_across};
use crate::{Rng, Weather};

/// Faults, and how to end them.
impl<P: Protocol> Sim<P> {
    /// Starts a node that is down, as a new incarnation on what its disk holds.
    pub fn start(&mut self, id: impl Into<NodeId>) {
        let id = id.into();
        if self.node(id).process.is_some() {
            return;
        }
        self.trace(format_args!("start {id}"));
        let me = Member { id, incarnation: Incarnation(self.rng.number(0..=u64::MAX)) };
        let (protocol, origin) = ((self.spawn)(id), self.rng.number(0..=1 << 40));
        let node = self.node(id);
        let storage = node.disk.mount().expect("a crash leaves a disk that opens");
        let opened = Driver::open(me, protocol, Settings::default(), MIN_PACKET, &storage, "protocol");
        let (driver, log) = opened.expect("a crash leaves a log that opens");
        node.clock.origin = origin;
        node.process =
            Some(Running { driver, log, _storage: storage, writing: None, tick_at: None, paused: None });
        self.happenings.push_back((id, Happening::Started));
        self.drive(id, |driver, now, watcher| driver.step(now, Input::Start, watcher));
    }

    /// Starts every node that is down.
    pub fn start_all(&mut self) {
        self.ids().into_iter().for_each(|id| self.start(id));
    }

    /// Cuts a node's power. A write that is under way may be lost, torn or whole.
    pub fn crash(&mut self, id: impl Into<NodeId>) {
        let (id, operations) = (id.into(), self.rng.number(0..=3));
        let node = self.node(id);
        let Some(mut process) = node.process.take() else { return };
        if let Some(batch) = process.writing.take() {
            node.disk.cut_power_after(operations);
            let _cut_short = batch.write(&mut *process.log);
        }
        node.disk.power_cut();
        self.trace(format_args!("crash {id}"));
        self.happenings.push_back((id, Happening::Crashed));
    }

    /// Crashes a node and starts it again at once.
    pub fn bounce(&mut self, id: impl Into<NodeId> + Copy) {
        self.crash(id);
        self.start(id);
    }

    /// Crashes a node and gives it an empty disk.
    pub fn wipe(&mut self, id: impl Into<NodeId>) {
        let id = id.into();
        self.crash(id);
        self.node(id).disk = self.new_disk();
        self.trace(format_args!("wipe {id}"));
        self.happenings.push_back((id, Happening::Wiped));
    }

    /// Pauses a node. Its clock runs on, and its packets wait for it.
    pub fn pause(&mut self, id: impl Into<NodeId>) {
        let id = id.into();
        self.trace(format_args!("pause {id}"));
        if let Some(process) = &mut self.node(id).process {
            process.paused.get_or_insert_default();
        }
    }

    /// Lets a paused node go on. Its timers and the packets that waited come in any order.
    pub fn resume(&mut self, id: impl Into<NodeId>) {
        let id = id.into();
        let Some(waiting) = self.node(id).process.as_mut().and_then(|it| it.paused.take()) else { return };
        self.trace(format_args!("resume {id}"));
        for due in waiting {
            let delay = self.rng.span(Duration::ZERO..=Duration::from_millis(2));
            self.schedule(delay, id, due);
        }
    }

    /// Lets no write of a node complete for a span. It replaces any earlier stall.
    pub fn stall_disk(&mut self, id: impl Into<NodeId>, span: Duration) {
        let id = id.into();
        self.trace(format_args!("stall the disk of {id} for {span:?}"));
        self.node(id).disk_stalled = self.now + span;
    }

    /// Sets how long a write and its sync take.
    pub fn set_disk_delay(&mut self, delay: RangeInclusive<Duration>) {
        self.disk_delay = delay;
    }

    /// Sets how fast a node's clock runs, in parts per million off the true rate. The node is down.
    pub fn set_drift(&mut self, id: impl Into<NodeId>, ppm: i32) {
        let node = self.node(id.into());
        assert!(node.process.is_none(), "a clock that is in use must not jump");
        node.clock.rate = 1_000_000_u64.saturating_add_signed(ppm.into());
    }

    /// Sets how packets fare from now on.
    pub fn set_weather(&mut self, weather: Weather) {
        self.trace(format_args!("{weather:?}"));
        self.network.weather = weather;
    }

    fn obstruct(&mut self, from: NodeId, to: NodeId, obstacle: Obstacle) {
        self.trace(format_args!("{obstacle:?} {from} -> {to}"));
        self.network.obstruct((from, to), obstacle);
    }

    /// Drops what is sent in one direction.
    pub fn cut(&mut self, from: impl Into<NodeId>, to: impl Into<NodeId>) {
        self.obstruct(from.into(), to.into(), Obstacle::Cut);
    }

    /// Keeps what is sent in one direction until it is [released](Self::release).
    pub fn hold(&mut self, from: impl Into<NodeId>, to: impl Into<NodeId>) {
        self.obstruct(from.into(), to.into(), Obstacle::Hold);
    }

    /// Like [`hold`](Self::hold), but lets signals such as heartbeats through.
    pub fn hold_ordered(&mut self, from: impl Into<NodeId>, to: impl Into<NodeId>) {
        self.obstruct(from.into(), to.into(), Obstacle::HoldOrdered);
    }

    /// Clears one direction of a link, and sends on what it held.
    pub fn release(&mut self, from: impl Into<NodeId>, to: impl Into<NodeId>) {
        let (from, to) = (from.into(), to.into());
        let Some(held) = self.network.release((from, to)) else { return };
        self.trace(format_args!("release {from} -> {to}"));
        for packet in held {
            self.inject(from, to, &packet);
        }
    }

    /// Cuts every link between `side` and the other nodes, in both directions.
    pub fn partition(&mut self, side: impl IntoIterator<Item = impl Into<NodeId>>) {
        let side: Vec<NodeId> = side.into_iter().map(Into::into).collect();
        links_across(&side, &self.ids()).into_iter().for_each(|(from, to)| self.cut(from, to));
    }

    /// Has a node drop its link to a peer, with the messages that are on their way in either direction. The
    /// peer is told of a gap, and the node meets the peer anew.
    pub fn drop_link(&mut self, id: impl Into<NodeId>, peer: impl Into<NodeId>) {
        let (id, peer) = (id.into(), peer.into());
        self.trace(format_args!("{id} drops its link to {peer}"));
        self.drive(id, |driver, _, _| driver.drop_link(peer));
    }

    /// Releases every link.
    pub fn heal(&mut self) {
        self.network.obstructed().into_iter().for_each(|(from, to)| self.release(from, to));
    }
}

impl<P: Protocol> Target for Sim<P> {
    const WHOLE_NODES: bool = false;

    fn ids(&self) -> Vec<NodeId> {
        self.ids()
    }

    fn now(&self) -> Duration {
        self.now
    }

    fn rng(&mut self) -> &mut Rng {
        &mut self.rng
    }

    fn writes(&self) -> u64 {
        self.writes
    }

    fn apply(&mut self, action: Action) {
        match action {
            Action::Start(id) => self.start(id),
            Action::Crash(id) => self.crash(id),
            Action::Wipe(id) => self.wipe(id),
            Action::Pause(id) => self.pause(id),
            Action::Resume(id) => self.resume(id),
            Action::Obstruct((from, to), obstacle) => self.obstruct(from, to, obstacle),
            Action::Release((from, to)) => self.release(from, to),
            Action::StallDisk(id, span) => self.stall_disk(id, span),
            Action::SetWeather(weather) => self.set_weather(weather),
            Action::Process(..) => unreachable!("it is only done to whole nodes"),
        }
    }
}
