//! What the parts of the protocol can do to the outside.

use std::time::Duration;

use entente_core::{Context, NodeId, Protocol, Time};
use entente_txn::Error;

use super::message::Message;
use super::progress::Progress;
use super::request::{RequestId, Response};

/// What the protocol tells its host.
#[expect(
    clippy::large_enum_variant,
    reason = "nearly every event is a response, which a box would only slow"
)]
pub(crate) enum Event {
    Response(RequestId, Result<Response, Error>),
    /// The progress has changed.
    Progress(Progress),
    /// These values take long to drop, so the host should drop them on another thread.
    Garbage(Vec<Box<dyn Send>>),
    /// The replica has stopped for good, for this reason, and answers nothing more.
    Failed(String),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Timer {
    /// The sleep of one of openraft's tasks ends.
    Tasks,
    /// The oldest batch of records has been synced.
    Durable,
    /// It fires once a heartbeat, to check deadlines, the disk and the members.
    Tick,
    /// The next batch stops waiting for more requests.
    Batch,
    /// A leader that declined is asked again.
    Retry,
    /// The next slice of the watches is looked at, and the next slice of the answers to proxies is sent.
    Watches,
}

/// The protocol's [`Context`], as its parts see it. None of these effects waits for the disk.
pub(crate) trait Effects {
    fn now(&self) -> Time;

    /// Sends a message over the ordered link.
    fn send(&mut self, to: NodeId, message: Message);

    fn respond(&mut self, id: RequestId, response: Result<Response, Error>);

    fn set_timer(&mut self, timer: Timer, after: Duration);

    /// Drops the link to a peer.
    fn forget(&mut self, peer: NodeId);
}

impl<P: Protocol<Message = Message, Event = Event, Timer = Timer>> Effects for Context<'_, P> {
    fn now(&self) -> Time {
        Context::now(self)
    }

    fn send(&mut self, to: NodeId, message: Message) {
        self.send_now(to, message);
    }

    fn respond(&mut self, id: RequestId, response: Result<Response, Error>) {
        self.emit_now(Event::Response(id, response));
    }

    fn set_timer(&mut self, timer: Timer, after: Duration) {
        Context::set_timer(self, timer, after);
    }

    fn forget(&mut self, peer: NodeId) {
        Context::forget(self, peer);
    }
}
