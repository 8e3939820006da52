//! The calls that a proxy has yet to answer, and which of them may be sent.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::sync::Weak;

use entente_core::{Member, Time};

use super::wire::{Call, MAX_CALL_BYTES, MAX_CALLS, Query, Source};
use crate::limits::encoded_size;
use crate::protocol::RequestId;
use crate::state::Command;

/// One call.
pub(super) struct Item {
    /// `None` once it has timed out, or if it is the proxy's own.
    pub(super) id: Option<RequestId>,
    pub(super) call: Call,
    /// When its caller began to wait.
    pub(super) since: Time,
    size: usize,
    /// Whether it was sent before and got no answer, so that it may be in the log already.
    pub(super) in_doubt: bool,
    /// If it is a watch's: the other end is gone once that watch has been dropped.
    pub(super) watch: Option<Weak<()>>,
}

impl Item {
    pub(super) fn new(id: Option<RequestId>, call: Call, since: Time, watch: Option<Weak<()>>) -> Self {
        Self { id, size: encoded_size(&call), call, since, in_doubt: false, watch }
    }

    /// The incarnation that must be [registered](Command::Register) before it is sent.
    fn needs(&self) -> Option<Member> {
        let member = match &self.call {
            Call::Submit(Command::Commit(attempt, _) | Command::Prepare(attempt, _)) => attempt.id.origin,
            Call::Submit(Command::Add(add)) => add.attempt.id.origin,
            Call::Submit(Command::Enrol(member)) => *member,
            _ => return None,
        };
        member.id.is_client().then_some(member)
    }

    fn is_abandoned(&self) -> bool {
        self.watch.as_ref().is_some_and(|watch| watch.strong_count() == 0)
    }
}

/// A request that has been given up.
pub(super) struct Late {
    pub(super) id: RequestId,
    /// Whether it may have reached the log.
    pub(super) in_doubt: bool,
    /// Whether it is a read that waits at the gateway for a prepared transaction.
    pub(super) awaits_writer: bool,
}

#[derive(Default)]
pub(super) struct Calls {
    /// Those that wait for a registration.
    held: Vec<Item>,
    registered: BTreeSet<Member>,
    /// Whether a registration is queued or sent.
    is_registering: bool,
    /// Those that wait to be sent. Watches are at the front, since they don't count against the window.
    queue: VecDeque<Item>,
    /// By their numbers. One that has timed out stays until it is answered, since the gateway still counts it.
    sent: BTreeMap<u64, Item>,
    last_number: u64,
    /// How many reads and commits have been sent and not answered, and their bytes.
    window: (usize, usize),
    /// How many of all the calls are watches.
    pub(super) watches: usize,
}

impl Calls {
    pub(super) fn is_empty(&self) -> bool {
        self.held.is_empty() && self.queue.is_empty() && self.sent.is_empty()
    }

    /// Whether a read or a commit has been sent and not answered.
    pub(super) fn awaits_answers(&self) -> bool {
        self.window.0 > 0
    }

    pub(super) fn push(&mut self, item: Item) {
        if item.watch.is_some() {
            self.watches += 1;
            self.queue.push_front(item);
        } else if item.needs().is_some_and(|member| !self.registered.contains(&member)) {
            self.held.push(item);
        } else {
            self.queue.push_back(item);
        }
    }

    /// Queues a registration if one is needed, and none is under way. `turn` is from the gateway's report.
    pub(super) fn register(&mut self, turn: u64, now: Time) {
        if let Some(client) = self.held.first().and_then(Item::needs).filter(|_| !self.is_registering) {
            self.is_registering = true;
            self.push(Item::new(None, Call::Submit(Command::Register { client, turn }), now, None));
        }
    }

    /// Takes note of how a registration has ended.
    pub(super) fn on_registration(&mut self, registered: Option<Member>) {
        self.is_registering = false;
        self.registered.extend(registered);
        mem::take(&mut self.held).into_iter().for_each(|item| self.push(item));
    }

    /// Takes the next call that there is room for, and gives it a number that no earlier copy of it had.
    pub(super) fn send_next(&mut self) -> Option<(u64, &Call)> {
        let (count, bytes) = self.window;
        let fits = |it: &mut Item| {
            it.watch.is_some() || count == 0 || (count < MAX_CALLS && bytes + it.size <= MAX_CALL_BYTES)
        };
        let item = self.queue.pop_front_if(fits)?;
        if item.watch.is_none() {
            self.window = (count + 1, bytes + item.size);
        }
        self.last_number += 1;
        Some((self.last_number, &self.sent.entry(self.last_number).or_insert(item).call))
    }

    /// Takes out a call that was sent.
    pub(super) fn take(&mut self, number: u64) -> Option<Item> {
        let item = self.sent.remove(&number)?;
        match item.watch {
            Some(_) => self.watches -= 1,
            None => self.window = (self.window.0 - 1, self.window.1 - item.size),
        }
        Some(item)
    }

    /// Queues a call that was taken out, ahead of the other reads and commits, if somebody still waits for it.
    pub(super) fn requeue(&mut self, item: Item) {
        match (item.id, &item.call) {
            (None, Call::Submit(Command::Register { .. })) => self.is_registering = false,
            (None, _) => {}
            (Some(_), Call::Watch { .. }) => self.push(item),
            (Some(_), _) => self.queue.insert(self.queue.partition_point(|it| it.watch.is_some()), item),
        }
    }

    /// Queues all that was sent again, since no answer to it will come.
    pub(super) fn resend_all(&mut self) {
        while let Some(item) = self.sent.keys().next_back().copied().and_then(|number| self.take(number)) {
            self.requeue(Item { in_doubt: true, ..item });
        }
    }

    /// Takes out the watches that have been dropped. It gives each one's request, and its number if it was sent.
    pub(super) fn take_abandoned(&mut self) -> Vec<(Option<RequestId>, Option<u64>)> {
        let sent = self.sent.extract_if(.., |_, item| item.is_abandoned());
        let mut all: Vec<_> = sent.map(|(number, item)| (item.id, Some(number))).collect();
        self.queue.retain(|item| item.is_abandoned().then(|| all.push((item.id, None))).is_none());
        self.watches -= all.len();
        all
    }

    /// Gives up the calls that `is_late` picks, which is told whether each is at the gateway.
    pub(super) fn give_up(&mut self, is_late: impl Fn(&Item, bool) -> bool) -> Vec<Late> {
        let mut late = Vec::new();
        for item in self.sent.values_mut().filter(|item| item.watch.is_none() && is_late(item, true)) {
            let awaits_writer =
                matches!(item.call, Call::Read(Query { source: Source::Resolved { .. }, .. }));
            late.extend(item.id.take().map(|id| Late { id, in_doubt: true, awaits_writer }));
        }
        let mut keeps = |item: &Item| {
            let (is_late, in_doubt) = (is_late(item, false), item.in_doubt);
            late.extend(item.id.filter(|_| is_late).map(|id| Late { id, in_doubt, awaits_writer: false }));
            self.watches -= usize::from(is_late && item.watch.is_some());
            self.is_registering &= !(is_late && item.id.is_none());
            !is_late
        };
        self.queue.retain(&mut keeps);
        self.held.retain(keeps);
        late
    }
}
