//! The one driver: a protocol over bytes, with no thread, socket, file or clock of its own.

use std::fmt;

use super::journal::{Batch, Journal, StoredJournal, encode};
use super::link::{Delivery, Link, Packets};
use crate::{
    Input, Log, Machine, Member, NodeId, Output, PeerEvent, Protocol, Settings, Storage, StorageError, Time,
    TransportError,
};

/// Why a protocol could not be started.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// Its log could not be opened.
    #[error(transparent)]
    Storage(#[from] StorageError),
    /// Its transport could not be started.
    #[error(transparent)]
    Transport(#[from] TransportError),
    /// The storage is another node's.
    #[error("the storage belongs to node {stored}, not to node {given}; give each node its own")]
    OtherNode {
        /// The id that is stored.
        stored: NodeId,
        /// The id that this node was given.
        given: NodeId,
    },
    /// The storage was written under other settings.
    #[error("the {name} is set to `{given}`, but this node's storage was written with `{stored}`")]
    SettingChanged {
        /// The setting.
        name: String,
        /// Its stored value.
        stored: String,
        /// The value that this node was given.
        given: String,
    },
    /// A backup can't be restored, for this reason.
    #[error("the backup was not restored: {0}")]
    Restore(String),
    /// The system has no thread to spare.
    #[error("could not start a thread: {0}")]
    Thread(String),
}

/// Is told what a protocol does. A closure that takes events will do.
pub trait Observer<P: Protocol> {
    /// The protocol tells its user something.
    fn event(&mut self, event: P::Event);

    /// The protocol hands a message for another node to the link, or signals it.
    fn sent(&mut self, _to: NodeId, _message: &P::Message, _ordered: bool) {}

    /// The protocol is about to be handed a message from another node.
    fn received(&mut self, _from: NodeId, _message: &P::Message) {}
}

impl<P: Protocol, F: FnMut(P::Event)> Observer<P> for F {
    fn event(&mut self, event: P::Event) {
        self(event);
    }
}

/// A protocol with its timers, its link and its journal. A [`Runner`](crate::Runner) runs it with
/// threads, and the simulator without.
pub struct Driver<P: Protocol> {
    link: Link,
    inner: Inner<P>,
}

struct Inner<P: Protocol> {
    machine: Machine<P>,
    journal: Journal,
    scratch: Vec<u8>,
}

impl<P: Protocol> Driver<P> {
    /// Opens the log called `name` and shows `protocol` its records. The first input must then be
    /// [`Input::Start`].
    pub fn open(
        me: Member,
        mut protocol: P,
        settings: Settings,
        max_packet: usize,
        storage: &dyn Storage,
        name: &str,
    ) -> Result<(Self, Box<dyn Log>), StartError> {
        let mut journal = Journal::new(me.id, settings.clone());
        let stored = StoredJournal::open(storage, name)?;
        journal.resume(&stored)?;
        stored.written_by().into_iter().for_each(|(_, settings)| protocol.recover_settings(settings));
        let StoredJournal { records, log, .. } = stored;
        records.into_iter().for_each(|record| protocol.recover(record));
        let inner = Inner { machine: Machine::new(me, protocol), journal, scratch: Vec::new() };
        Ok((Self { link: Link::new(me, settings, max_packet), inner }, log))
    }

    /// The protocol, to look at.
    pub fn protocol(&self) -> &P {
        self.inner.machine.protocol()
    }

    /// This node in this incarnation.
    pub fn me(&self) -> Member {
        self.inner.machine.me()
    }
}

/// Whoever runs it hands in requests, packets and the time. After any of those it calls
/// [`flush`](Self::flush) and sends the packets, writes any [`batch`](Self::batch) once the last is
/// done, and arranges an [`Input::Tick`] at the [`deadline`](Self::deadline).
impl<P: Protocol> Driver<P> {
    /// Handles an input from within this node.
    pub fn step(&mut self, now: Time, input: Input<P>, observer: &mut impl Observer<P>) {
        self.link.now = now;
        match input {
            Input::Tick => self.link.tick(now),
            Input::Peer(peer, PeerEvent::Gone) => self.link.forget(peer),
            _ => {}
        }
        self.inner.step(&mut self.link, now, input, observer);
    }

    /// Handles a packet, whatever is in it.
    pub fn receive(&mut self, now: Time, from: NodeId, packet: &[u8], observer: &mut impl Observer<P>) {
        self.link.receive(now, from, packet, &mut |link, delivery| {
            let input = match delivery {
                Delivery::Met(incarnation) => Input::Peer(from, PeerEvent::Met(incarnation)),
                Delivery::Gap => Input::Peer(from, PeerEvent::Gap),
                Delivery::Message(bytes) => match postcard::from_bytes(bytes) {
                    Ok(message) => {
                        tracing::trace!(%from, ?message, "received");
                        observer.received(from, &message);
                        Input::Message(from, message)
                    }
                    Err(error) => {
                        if link.warnings.allows(now) {
                            tracing::warn!(peer = %from, %error, "dropped a message that doesn't decode");
                        }
                        Input::Peer(from, PeerEvent::Gap)
                    }
                },
            };
            self.inner.step(link, now, input, observer);
        });
        for client in self.link.shed() {
            self.inner.step(&mut self.link, now, Input::Peer(client, PeerEvent::Gap), observer);
        }
    }

    /// Whether [`flush`](Self::flush) may have packets to give.
    pub fn has_packets(&self) -> bool {
        self.link.has_work()
    }

    /// Adds the packets of the ordered link to `packets`. All that was sent to one peer since the
    /// last call goes into as few as possible.
    pub fn flush(&mut self, now: Time, packets: &mut Packets) {
        self.link.flush(now, packets);
    }

    /// The packets that should go ahead of all others. A flush may add to them.
    pub fn urgent(&mut self) -> Option<Packets> {
        (!self.link.urgent.is_empty()).then(|| std::mem::take(&mut self.link.urgent))
    }

    /// Whether there are records that should be written now.
    pub fn has_batch(&self) -> bool {
        self.inner.journal.is_due()
    }

    /// All the records that are yet to be written, due or not.
    pub fn batch(&mut self) -> Option<Batch> {
        self.inner.journal.take()
    }

    /// When it next needs an [`Input::Tick`].
    pub fn deadline(&self) -> Option<Time> {
        self.inner.machine.deadline().into_iter().chain(self.link.deadline()).min()
    }

    /// Greets a peer at once, since packets to and from it may have been dropped until now.
    pub fn greet(&mut self, peer: NodeId) {
        self.link.introduce(peer);
    }

    /// Drops the link to a peer with all that is on it, as [`Context::forget`](crate::Context::forget) does.
    pub fn drop_link(&mut self, peer: NodeId) {
        self.link.forget(peer);
    }

    /// Notes why the transport and a peer won't talk.
    pub fn refused(&mut self, peer: NodeId, reason: &str) {
        self.link.note_refusal(peer, reason);
    }

    /// The peers that this node can't talk to for a known reason, such as other settings. A reason
    /// that hasn't come up for a minute is left out.
    pub fn refusals(&self) -> impl Iterator<Item = (NodeId, &str)> {
        self.link.refusals()
    }
}

impl<P: Protocol> Inner<P> {
    fn step(&mut self, link: &mut Link, now: Time, input: Input<P>, observer: &mut impl Observer<P>) {
        let Self { machine, journal, scratch } = self;
        let (mut next, mut gaps) = (Some(input), Vec::new());
        while let Some(input) = next {
            machine.step(now, input, &mut |output| match output {
                Output::Event(event) => observer.event(event),
                Output::Send(to, message) => {
                    observer.sent(to, &message, true);
                    scratch.clear();
                    encode(&message, scratch);
                    if !link.send(to, scratch) {
                        tracing::warn!(peer = %to, size = scratch.len(), "the link is full: dropped its queue");
                        gaps.push(to);
                    }
                    link.shed().into_iter().for_each(|client| gaps.push(client));
                    if scratch.capacity() > 64 << 10 {
                        *scratch = Vec::new();
                    }
                }
                Output::Signal(to, message) => {
                    observer.sent(to, &message, false);
                    scratch.clear();
                    encode(&message, scratch);
                    link.signal(now, to, scratch);
                }
                Output::Forget(peer) => link.forget(peer),
                Output::Persist(record) => journal.push(&record, 1, P::checkpoint(&record)),
                Output::PersistLazily(record) => journal.push(&record, 0, P::checkpoint(&record)),
                Output::Compact(records) => {
                    journal.replace(1);
                    records.iter().for_each(|record| journal.push(record, 0, None));
                }
            });
            next = gaps.pop().map(|peer| Input::Peer(peer, PeerEvent::Gap));
        }
    }
}

impl<P: Protocol> fmt::Debug for Driver<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Driver").field("me", &self.me()).finish_non_exhaustive()
    }
}
