//! The hand-off between callers, the driver's threads and wakers, in every interleaving up to a bound
//! on preemptions. Time stands still, so a lost notification shows as a deadlock.

#![cfg(entente_loom)]

use std::collections::{BTreeMap, VecDeque};
use std::pin::Pin;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{self, Wake, Waker};

use entente_core::internal::Driver;
use entente_core::wait::{After, Answer, Reply, oneshot};
use entente_core::*;
use loom::cell::UnsafeCell;
use loom::thread;

/// A lock at one node, and one request for each way in which the runner defers work.
#[derive(Default)]
struct Toy(VecDeque<u8>);

enum Ask {
    Lock(u8),
    Unlock,
    Persist(u8),
    Timer(u8),
    Send(u8),
}

impl Protocol for Toy {
    type Message = u8;
    type Request = Ask;
    type Event = u8;
    type Record = u8;
    type Timer = u8;

    fn on_request(&mut self, ask: Ask, cx: &mut Context<'_, Self>) {
        match ask {
            Ask::Lock(ticket) => {
                self.0.push_back(ticket);
                if self.0.len() == 1 {
                    cx.emit(ticket);
                }
            }
            Ask::Unlock => {
                self.0.pop_front();
                self.0.front().into_iter().for_each(|next| cx.emit(*next));
            }
            Ask::Persist(ticket) => {
                cx.persist(ticket);
                cx.emit(ticket);
            }
            Ask::Timer(ticket) => cx.set_timer_at(ticket, cx.now()),
            Ask::Send(ticket) => cx.send_now(NodeId(2), ticket),
        }
    }

    fn on_message(&mut self, _: NodeId, ticket: u8, cx: &mut Context<'_, Self>) {
        cx.emit_now(ticket);
    }

    fn on_timer(&mut self, ticket: u8, cx: &mut Context<'_, Self>) {
        cx.emit(ticket);
    }
}

#[derive(Default)]
struct Callers(BTreeMap<u8, Reply<()>>);

impl Host<Toy> for Callers {
    fn on_event(&mut self, ticket: u8, after: &mut After) {
        let _waiter_may_have_gone = self.0.remove(&ticket).unwrap().send((), after);
    }

    fn on_stop(&mut self, _: Option<&StorageError>, after: &mut After) {
        after.discard(std::mem::take(&mut self.0));
    }
}

/// A clock that stands still, a network that keeps what is sent, and a log that keeps nothing.
#[derive(Clone, Default)]
struct World(Arc<(OnceLock<Inbox>, Mutex<VecDeque<Vec<u8>>>)>);

impl Clock for World {
    fn now(&self) -> Time {
        Time::from_nanos(1)
    }
}

impl Transport for World {
    fn start(&self, inbox: Inbox) -> Result<(), TransportError> {
        self.0.0.set(inbox).map_err(|_| unreachable!("it is started once"))
    }

    fn send(&self, _: NodeId, packet: &[u8]) {
        self.0.1.lock().unwrap().push_back(packet.to_vec());
    }

    fn max_packet(&self) -> usize {
        MIN_PACKET
    }

    fn peers(&self) -> Vec<NodeId> {
        vec![NodeId(2)]
    }
}

impl Storage for World {
    fn open(&self, _: &str, _: &mut Visitor<'_>) -> Result<Box<dyn Log>, StorageError> {
        Ok(Box::new(self.clone()))
    }

    fn list(&self) -> Result<Vec<String>, StorageError> {
        Ok(Vec::new())
    }

    fn remove(&self, _: &str) -> Result<(), StorageError> {
        Ok(())
    }
}

impl Log for World {
    fn append(&mut self, _: &[u8]) -> Result<u64, StorageError> {
        Ok(0)
    }

    fn sync(&mut self) -> Result<(), StorageError> {
        Ok(())
    }

    fn trim(&mut self, _: u64) -> Result<(), StorageError> {
        Ok(())
    }
}

type Node = Arc<Runner<Toy, Callers>>;

fn model(test: impl Fn(&Node, &World) + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(2));
    builder.check(move || {
        let world = World::default();
        let environment = Environment::new(NodeId(1), world.clone(), world.clone(), &world);
        test(&Arc::new(Runner::start(Toy::default(), Callers::default(), environment).unwrap()), &world);
    });
}

fn ask(node: &Node, ticket: u8, request: fn(u8) -> Ask) -> Answer<()> {
    let (reply, answer) = oneshot();
    node.turn(|turn| {
        if turn.is_running() {
            turn.host().0.insert(ticket, reply);
            turn.request(request(ticket));
        }
    });
    answer
}

/// Runs `work` for ticket 1 on this thread, and for ticket 2 on another.
fn twice(node: &Node, work: impl Fn(&Node, u8) + Clone + 'static) {
    let other = thread::spawn({
        let (node, work) = (node.clone(), work.clone());
        move || work(&node, 2)
    });
    work(node, 1);
    other.join().unwrap();
}

#[test]
fn a_release_wakes_the_next_holder_and_orders_their_work() {
    model(|node, _| {
        let data = std::rc::Rc::new(UnsafeCell::new(()));
        twice(node, move |node, ticket| {
            ask(node, ticket, Ask::Lock).wait().unwrap();
            data.with_mut(|_| ());
            node.request(Ask::Unlock);
        });
    });
}

#[test]
fn the_disk_thread_misses_no_record() {
    model(|node, _| twice(node, |node, ticket| ask(node, ticket, Ask::Persist).wait().unwrap()));
}

#[test]
fn the_timer_thread_misses_no_timer() {
    model(|node, _| twice(node, |node, ticket| ask(node, ticket, Ask::Timer).wait().unwrap()));
}

#[test]
fn stopping_ends_every_wait() {
    model(|node, _| {
        ask(node, 0, Ask::Lock).wait().unwrap();
        twice(node, |node, ticket| match ticket {
            1 => node.stop(),
            _ => assert_eq!(ask(node, ticket, Ask::Lock).wait(), None),
        });
    });
}

/// A task that comes back to the runner when it is woken, and when it is dropped.
struct Task(WeakRunner<Toy, Callers>);

impl Wake for Task {
    fn wake(self: Arc<Self>) {}
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.turn(|turn| turn.tick());
    }
}

#[test]
fn no_waker_is_woken_or_dropped_under_a_lock() {
    model(|node, _| {
        ask(node, 0, Ask::Lock).wait().unwrap();
        twice(node, |node, ticket| {
            if ticket == 1 {
                return node.request(Ask::Unlock);
            }
            let mut answer = ask(node, ticket, Ask::Lock);
            for _ in 0..2 {
                let waker = Waker::from(Arc::new(Task(node.downgrade())));
                let _granted_or_not = Pin::new(&mut answer).poll(&mut task::Context::from_waker(&waker));
            }
        });
    });
}

#[test]
fn a_caller_that_leaves_its_packet_to_another_is_not_let_down() {
    model(|node, world| {
        let me = Member { id: NodeId(2), incarnation: Incarnation(2) };
        let (mut peer, _) =
            Driver::open(me, Toy::default(), Settings::default(), MIN_PACKET, world, "peer").unwrap();
        let mut exchange = || {
            let mut arrived = Vec::new();
            while let Some(packet) = { world.0.1.lock().unwrap().pop_front() } {
                peer.receive(world.now(), NodeId(1), &packet, &mut |ticket| arrived.push(ticket));
                let answers = peer.urgent().unwrap_or_default();
                answers.iter().for_each(|(_, answer)| world.0.0.get().unwrap().deliver(NodeId(2), answer));
            }
            arrived
        };
        node.request(Ask::Send(0));
        let mut arrived = exchange();
        twice(node, |node, ticket| node.request(Ask::Send(ticket)));
        // The timer thread may still be out sending. If nobody is, loom gives up on this loop.
        while arrived.len() < 3 {
            thread::yield_now();
            arrived.extend(exchange());
        }
        arrived[1..].sort_unstable();
        assert_eq!(arrived, [0, 1, 2]);
    });
}
