//! A protocol that does as it is told, and drivers of it whose packets a test carries by hand.

use std::mem;
use std::time::Duration;

use entente_core::internal::{Driver, Input, Packets};
use entente_core::{
    Checkpoint, Context, Incarnation, MIN_PACKET, Member, NodeId, PeerEvent, Protocol, Settings, Time,
};

use crate::disk::Disk;

/// Runs the closures that it is handed, and reports everything else that happens to it.
#[derive(Default)]
pub(crate) struct Puppet {
    pub(crate) recovered: Vec<String>,
}

pub(crate) type Script = Box<dyn FnOnce(&mut Context<'_, Puppet>) + Send>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum News {
    Got(String),
    Peer(PeerEvent),
    Fired(u8),
    Said(&'static str),
}

pub(crate) const GAP: News = News::Peer(PeerEvent::Gap);

/// The records that a `Puppet` takes for the two ends of a checkpoint.
pub(crate) const BEGIN_CHECKPOINT: &str = "a checkpoint begins";
pub(crate) const END_CHECKPOINT: &str = "a checkpoint ends";

pub(crate) fn order(script: impl FnOnce(&mut Context<'_, Puppet>) + Send + 'static) -> Input<Puppet> {
    Input::<Puppet>::Request(Box::new(script))
}

pub(crate) fn got(text: &str) -> News {
    News::Got(text.into())
}

pub(crate) fn met(incarnation: u64) -> News {
    News::Peer(PeerEvent::Met(Incarnation(incarnation)))
}

pub(crate) fn member(id: u64, incarnation: u64) -> Member {
    Member { id: NodeId(id), incarnation: Incarnation(incarnation) }
}

impl Protocol for Puppet {
    type Message = String;
    type Request = Script;
    type Event = News;
    type Record = String;
    type Timer = u8;

    fn recover(&mut self, record: String) {
        self.recovered.push(record);
    }

    fn checkpoint(record: &String) -> Option<Checkpoint> {
        match record.as_str() {
            BEGIN_CHECKPOINT => Some(Checkpoint::Begin),
            END_CHECKPOINT => Some(Checkpoint::End),
            _ => None,
        }
    }

    fn on_request(&mut self, script: Script, cx: &mut Context<'_, Self>) {
        script(cx);
    }

    fn on_message(&mut self, from: NodeId, text: String, cx: &mut Context<'_, Self>) {
        if text == "forget me" {
            cx.forget(from);
        }
        cx.emit_now(News::Got(text));
    }

    fn on_timer(&mut self, timer: u8, cx: &mut Context<'_, Self>) {
        cx.emit_now(News::Fired(timer));
    }

    fn on_peer(&mut self, _: NodeId, event: PeerEvent, cx: &mut Context<'_, Self>) {
        cx.emit_now(News::Peer(event));
    }
}

/// One process.
pub(crate) struct End {
    pub(crate) driver: Driver<Puppet>,
    now: Time,
    news: Vec<News>,
}

pub(crate) type Burst = Vec<Vec<u8>>;

impl End {
    pub(crate) fn new(id: u64, incarnation: u64) -> Self {
        Self::with(member(id, incarnation), Settings::default(), MIN_PACKET)
    }

    pub(crate) fn with(me: Member, settings: Settings, max_packet: usize) -> Self {
        let opened = Driver::open(me, Puppet::default(), settings, max_packet, &Disk::default(), "log");
        let mut end = Self { driver: opened.unwrap().0, now: Time::from_nanos(1), news: Vec::new() };
        end.step(Input::Start);
        end
    }

    /// Nodes 1 and 2, in incarnations 10 and 20, which have met and have nothing more to say.
    pub(crate) fn pair() -> (Self, Self) {
        let (mut one, mut two) = (Self::new(1, 10), Self::new(2, 20));
        one.signal(2, "");
        talk(&mut one, &mut two, 100);
        assert_eq!((one.news(), two.news()), (vec![met(20)], vec![met(10)]));
        (one, two)
    }

    pub(crate) fn step(&mut self, input: Input<Puppet>) {
        self.driver.step(self.now, input, &mut |news| self.news.push(news));
    }

    pub(crate) fn send(&mut self, to: u64, text: impl Into<String>) {
        let text = text.into();
        self.step(order(move |cx| cx.send(NodeId(to), text)));
    }

    pub(crate) fn signal(&mut self, to: u64, text: &'static str) {
        self.step(order(move |cx| cx.signal(NodeId(to), text.into())));
    }

    pub(crate) fn wait(&mut self, millis: u64) {
        self.now += Duration::from_millis(millis);
        self.step(Input::Tick);
    }

    /// All that it has to send, whoever it is for.
    pub(crate) fn packets(&mut self) -> Burst {
        let mut ordered = Packets::default();
        self.driver.flush(self.now, &mut ordered);
        let urgent = self.driver.urgent().unwrap_or_default();
        urgent.iter().chain(ordered.iter()).map(|(_, packet)| packet.to_vec()).collect()
    }

    pub(crate) fn receive(&mut self, from: u64, packets: &[Vec<u8>]) {
        for packet in packets {
            self.driver.receive(self.now, NodeId(from), packet, &mut |news| self.news.push(news));
        }
    }

    /// Hands its packets to `other`, and returns a copy.
    pub(crate) fn pass_to(&mut self, other: &mut Self) -> Burst {
        let packets = self.packets();
        other.receive(self.driver.me().id.0, &packets);
        packets
    }

    pub(crate) fn news(&mut self) -> Vec<News> {
        mem::take(&mut self.news)
    }

    pub(crate) fn refusal(&self, of: u64) -> Option<&str> {
        self.driver.refusals().find(|(peer, _)| peer.0 == of).map(|(_, reason)| reason)
    }
}

/// Joins two ends by a perfect wire for a while, and returns all that `one` sent.
pub(crate) fn talk(one: &mut End, other: &mut End, millis: u64) -> Burst {
    let mut sent = Vec::new();
    for _ in 0..millis / 10 {
        sent.extend(one.pass_to(other));
        other.pass_to(one);
        one.wait(10);
        other.wait(10);
    }
    sent
}
