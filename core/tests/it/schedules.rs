//! The link under generated schedules of loss, repeats, reordering, restarts and message sizes.
//!
//! Each incarnation of two nodes notes what it sends and what it is told. At the end the network heals, and
//! the notes of every sender are compared with those of every receiver.

use entente_core::{MAX_MESSAGE, MIN_PACKET, PeerEvent, Settings};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::seeded;
use crate::wire::{Burst, End, GAP, News, member, talk};

const HEARTBEAT: &str = "heartbeat";

/// Something that happens to one of the two nodes.
#[derive(Clone, Debug)]
enum Action {
    /// It sends a message of at least this many bytes.
    Send(usize),
    /// It sends a message above the size limit, which makes the link drop its queue.
    Overflow,
    /// This many milliseconds pass on its clock.
    Wait(u64),
    /// All the packets on their way to it arrive, in order.
    ReceiveAll,
    /// One of the packets on their way to it arrives.
    Receive(Index),
    /// One of the packets on their way to it is lost.
    Lose(Index),
    /// Any packet that was ever sent to it arrives, perhaps for the second time.
    Replay(Index),
    Restart,
}

fn action() -> impl Strategy<Value = Action> {
    let size =
        prop_oneof![8 => 0..40_usize, 4 => MIN_PACKET - 100..4 * MIN_PACKET, 1 => 60_000..150_000_usize];
    prop_oneof![
        60 => size.prop_map(Action::Send),
        1 => Just(Action::Overflow),
        30 => (0..250_u64).prop_map(Action::Wait),
        60 => Just(Action::ReceiveAll),
        60 => any::<Index>().prop_map(Action::Receive),
        30 => any::<Index>().prop_map(Action::Lose),
        40 => any::<Index>().prop_map(Action::Replay),
        5 => Just(Action::Restart),
    ]
}

/// What one incarnation has exchanged with one incarnation of its peer.
#[derive(Default)]
struct Conversation {
    /// The peer's incarnation. The first conversation begins before that is known.
    peer: Option<u64>,
    /// `None` stands for a message above the size limit.
    sent: Vec<Option<String>>,
    /// `None` stands for a gap that the link reported.
    received: Vec<Option<String>>,
}

struct Node {
    id: u64,
    max_packet: usize,
    end: End,
    /// Every incarnation so far, with its conversations. The last of each is the present one.
    history: Vec<(u64, Vec<Conversation>)>,
    /// The packets on their way to it, and all that were ever sent to it.
    in_flight: Burst,
    ever_sent: Burst,
}

impl Node {
    fn new(id: u64, max_packet: usize) -> Self {
        let (end, history) = (End::new(id, 0), Vec::new());
        let mut node = Self { id, max_packet, end, history, in_flight: Vec::new(), ever_sent: Vec::new() };
        node.restart();
        node
    }

    fn restart(&mut self) {
        // Incarnations are random in a real node, so these fall as well as rise.
        let incarnation = 1000 * self.id + (self.history.len() as u64 + 1) * 617 % 1000;
        self.end = End::with(member(self.id, incarnation), Settings::default(), self.max_packet);
        self.history.push((incarnation, vec![Conversation::default()]));
    }

    fn conversations(&mut self) -> &mut Vec<Conversation> {
        &mut self.history.last_mut().unwrap().1
    }

    fn conversation(&mut self) -> &mut Conversation {
        self.conversations().last_mut().unwrap()
    }

    /// `number` makes each message unique.
    fn act(&mut self, number: usize, action: Action) {
        let peer = 3 - self.id;
        match action {
            Action::Send(size) => {
                // It has no short period, so bytes that are swapped or repeated within it show.
                let (mut text, mut rng) = (format!("{number} "), fastrand::Rng::with_seed(number as u64));
                text.extend((0..size.div_ceil(16)).map(|_| format!("{:016x}", rng.u64(..))));
                self.end.send(peer, &text);
                self.conversation().sent.push(Some(text));
            }
            Action::Overflow => {
                self.end.send(peer, "x".repeat(MAX_MESSAGE));
                assert_eq!(self.end.news(), [GAP], "the sender is told at once");
                self.conversation().sent.push(None);
            }
            Action::Wait(millis) => self.end.wait(millis),
            Action::ReceiveAll => self.end.receive(peer, &std::mem::take(&mut self.in_flight)),
            Action::Receive(_) | Action::Lose(_) if self.in_flight.is_empty() => {}
            Action::Receive(at) => {
                self.end.receive(peer, &[self.in_flight.remove(at.index(self.in_flight.len()))])
            }
            Action::Lose(at) => drop(self.in_flight.remove(at.index(self.in_flight.len()))),
            Action::Replay(_) if self.ever_sent.is_empty() => {}
            Action::Replay(at) => self.end.receive(peer, std::slice::from_ref(at.get(&self.ever_sent))),
            Action::Restart => self.restart(),
        }
        self.note_news();
    }

    fn note_news(&mut self) {
        for news in self.end.news() {
            match news {
                News::Peer(PeerEvent::Met(peer)) => {
                    if self.conversation().peer.is_some() {
                        self.conversations().push(Conversation::default());
                    }
                    self.conversation().peer = Some(peer.0);
                }
                News::Got(text) if text == HEARTBEAT => {}
                _ if self.conversation().peer.is_none() => {
                    panic!("something arrived before the peer was met")
                }
                News::Got(text) => self.conversation().received.push(Some(text)),
                GAP => self.conversation().received.push(None),
                other => panic!("{other:?}"),
            }
        }
    }
}

/// Checks that `received` follows `sent` in order, with no repeat, and that it skips messages only at a gap,
/// for which there must be an overflow. Returns how far into `sent` it got.
fn check_order(sent: &[Option<String>], received: &[Option<String>]) -> usize {
    let mut next = 0;
    for run in received.chunk_by(|before, _| before.is_none()) {
        let (gaps, last) = (run.iter().filter(|it| it.is_none()).count(), &run[run.len() - 1]);
        let rest = &sent[next..];
        let skipped = match last {
            Some(_) => rest.iter().position(|it| it == last).expect("a message is repeated, late or altered"),
            None => rest.iter().rposition(Option::is_none).map_or(0, |at| at + 1),
        };
        let overflows = rest[..skipped].iter().filter(|it| it.is_none()).count();
        assert!(gaps <= overflows, "a gap was reported without cause");
        assert!(skipped == 0 || gaps > 0, "messages were lost, and no gap was reported");
        assert!(skipped == 0 || rest[skipped - 1].is_none(), "a message after the overflow was lost");
        next += skipped + usize::from(last.is_some());
    }
    next
}

/// Checks all that any incarnation of `receiver` got.
fn check(sender: &Node, receiver: &Node) {
    for (nth, (incarnation, conversations)) in receiver.history.iter().enumerate() {
        let mut last_met = None;
        for Conversation { peer, received, .. } in conversations.iter().filter(|it| it.peer.is_some()) {
            let met =
                sender.history.iter().position(|(it, _)| Some(*it) == *peer).expect("a stranger was met");
            assert!(last_met.replace(met) < Some(met), "the link went back to an earlier incarnation");
            let theirs = sender.history[met].1.iter().find(|it| it.peer == Some(*incarnation));
            let sent = theirs.map_or(&[][..], |it| &it.sent);
            let reached = check_order(sent, received);
            if (nth + 1, met + 1) == (receiver.history.len(), sender.history.len()) {
                assert_eq!(reached, sent.len(), "messages are still missing after the network has healed");
            }
        }
        if nth + 1 == receiver.history.len() {
            assert_eq!(last_met, Some(sender.history.len() - 1), "the running incarnations never met");
        }
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_schedule_gives_each_message_once_and_in_order_or_reports_a_gap(
        max_packets in [select(&[MIN_PACKET, 1400, 60_000]), select(&[MIN_PACKET, 1400, 60_000])],
        schedule in vec((0..2_usize, action()), 0..200),
    ) {
        let mut nodes = [Node::new(1, max_packets[0]), Node::new(2, max_packets[1])];
        for (number, (at, action)) in schedule.into_iter().enumerate() {
            nodes[at].act(number, action);
            let packets = nodes[at].end.packets();
            prop_assert!(packets.iter().all(|packet| packet.len() <= max_packets[at]));
            nodes[1 - at].ever_sent.extend_from_slice(&packets);
            nodes[1 - at].in_flight.extend(packets);
        }

        // The network heals. A heartbeat makes the nodes meet even if neither has anything queued.
        let [one, two] = &mut nodes;
        for _ in 0..10 {
            one.end.signal(2, HEARTBEAT);
            talk(&mut one.end, &mut two.end, 500);
        }
        one.note_news();
        two.note_news();
        check(one, two);
        check(two, one);
        prop_assert_eq!((one.end.driver.deadline(), two.end.driver.deadline()), (None, None));
    }
}
