//! The rules of [`Transport`].

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread;
use std::time::Duration;

use entente_core::{Inbox, MIN_PACKET, NodeId, Receiver, Transport};

use super::{Broken, Checked, Run, noise, supervise};

pub(super) const SETUP: &str =
    "it names its peers, and the same max_packet of at least MIN_PACKET on every node";
pub(super) const START: &str = "it starts, and takes packets, while its peers are down";
pub(super) const DELIVERY: &str =
    "a packet that is sent often enough arrives, unaltered and from the right sender";
pub(super) const SIZES: &str = "it carries packets of every size up to max_packet";
pub(super) const ANSWER: &str = "a node can send from within a delivery";
pub(super) const THREADS: &str = "any number of threads can send at once";
pub(super) const NO_BLOCKING: &str = "send never blocks, even if the receiver stalls";
pub(super) const STOP: &str = "stop drops the inbox, and the node can be started anew";
pub(super) const STOP_WITHIN: &str = "stop can be called from within a delivery";
pub(super) const CLIENT_MEETS: &str =
    "a client's transport lists a member among its peers, or calls Inbox::connected";
pub(super) const CLIENT_ANSWERED: &str =
    "a client is heard under the id in its inbox and answered, also by a member that has restarted";

const NODES: [NodeId; 3] = [NodeId(1), NodeId(2), NodeId(3)];

/// Checks a transport, on a cluster of the nodes 1, 2 and 3.
///
/// `make` returns a transport for one of them, not yet started, that has the other two as its peers.
/// It is asked again for a node whose transport has been stopped and dropped. Packets may be lost,
/// repeated and reordered, as the trait allows: the suite sends each until it arrives.
///
/// ```no_run
/// # fn test<T: entente_core::Transport>(my_transport: fn(entente_core::NodeId) -> T) {
/// entente_sim::conformance::check_transport(move |id| my_transport(id)).unwrap();
/// # }
/// ```
pub fn check_transport<T: Transport>(
    mut make: impl FnMut(NodeId) -> T + Send + 'static,
) -> Result<(), Broken> {
    check("", false, move |id| make(id.expect("no client is asked for")))
}

/// Like [`check_transport`], and also checks what clients need.
///
/// `make` is given a member's id, or `None` for a client's transport, which must lead to all three members.
pub fn check_transport_with_clients<T: Transport>(
    make: impl FnMut(Option<NodeId>) -> T + Send + 'static,
) -> Result<(), Broken> {
    check("", true, make)
}

pub(super) fn check<T: Transport>(
    hurried: &'static str,
    with_clients: bool,
    mut make: impl FnMut(Option<NodeId>) -> T + Send + 'static,
) -> Result<(), Broken> {
    supervise(hurried, move |run| {
        let mut make =
            |id: NodeId| Arc::new(make(Some(id).filter(|id| !id.is_client()))) as Arc<dyn Transport>;
        TransportSuite { run, make: &mut make, nodes: Vec::new(), shared: Arc::default() }.all(with_clients)
    })
}

/// What the receiver of a packet is to do.
#[derive(Clone, Copy)]
enum Command {
    Note,
    Answer,
    Stall,
    Stop,
}

/// The size of a test packet's header: its sender, its receiver, its command, a zero, its length and its
/// number. The other bytes are computed from the header, so a receiver can tell whether a packet is intact.
const HEADER: usize = 12;

fn packet(from: NodeId, to: NodeId, command: u8, length: usize, number: u32) -> Vec<u8> {
    let header =
        [[from.0 as u8, to.0 as u8, command, 0], (length as u32).to_le_bytes(), number.to_le_bytes()];
    header.into_iter().flatten().chain(noise(number.into())).take(length).collect()
}

thread_local! {
    static SENDING: Cell<bool> = const { Cell::new(false) };
}

fn send(transport: &dyn Transport, to: NodeId, packet: &[u8], urgent: bool) {
    SENDING.set(true);
    if urgent {
        transport.send_urgent(to, packet)
    } else {
        transport.send(to, packet)
    }
    SENDING.set(false);
}

/// What the suite and all its nodes share.
#[derive(Default)]
struct Shared {
    notes: Mutex<Notes>,
    numbers: AtomicU64,
    stalling: AtomicBool,
    /// Whether `Command::Stop` has been obeyed. A repeated packet must not stop the restarted transport too.
    stopped: AtomicBool,
}

#[derive(Default)]
struct Notes {
    /// The receiver and the header of each packet that has arrived.
    arrived: BTreeSet<(NodeId, Vec<u8>)>,
    /// The nodes that have been told of a connection.
    connected: BTreeSet<NodeId>,
    fault: Option<String>,
}

impl Shared {
    fn notes(&self) -> std::sync::MutexGuard<'_, Notes> {
        self.notes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn number(&self) -> u32 {
        self.numbers.fetch_add(1, SeqCst) as u32
    }
}

/// Stands behind a node's inbox. It checks each packet, notes it, and obeys its command.
struct Recorder {
    id: NodeId,
    transport: Weak<dyn Transport>,
    shared: Arc<Shared>,
}

impl Recorder {
    fn record(&self, from: NodeId, bytes: &[u8]) -> Result<(), String> {
        let Self { id, shared, .. } = self;
        let command = bytes.get(2).copied().unwrap_or(0);
        let number =
            bytes.get(8..).and_then(<[u8]>::first_chunk).map_or(0, |number| u32::from_le_bytes(*number));
        if SENDING.get() {
            return Err("an inbox was called from within send".into());
        } else if bytes.is_empty() || bytes != packet(from, *id, command, bytes.len(), number) {
            return Err(format!(
                "node {id} got {} bytes as from node {from}, which never sent it those",
                bytes.len()
            ));
        }
        let note = || shared.notes().arrived.insert((*id, bytes[..bytes.len().min(HEADER)].to_vec()));
        if command == Command::Stall as u8 {
            note();
            while shared.stalling.load(SeqCst) {
                thread::sleep(Duration::from_millis(1));
            }
        } else if command == Command::Answer as u8 {
            let answer = packet(*id, from, Command::Note as u8, HEADER, number);
            self.transport.upgrade().inspect(|transport| send(&**transport, from, &answer, false));
        } else if command == Command::Stop as u8 && !shared.stopped.swap(true, SeqCst) {
            self.transport.upgrade().inspect(|transport| transport.stop());
        }
        note();
        Ok(())
    }
}

impl Receiver for Recorder {
    fn receive(&self, from: NodeId, packets: &mut dyn Iterator<Item = &[u8]>) {
        for fault in packets.filter_map(|bytes| self.record(from, bytes).err()) {
            self.shared.notes().fault.get_or_insert(fault);
        }
    }

    fn admitted(&self, _: NodeId) {
        self.shared.notes().connected.insert(self.id);
    }
}

struct Endpoint {
    id: NodeId,
    transport: Arc<dyn Transport>,
    /// Only the transport's inbox keeps the recorder alive, so this shows when the inbox has been dropped.
    recorder: Weak<Recorder>,
}

struct TransportSuite<'a> {
    run: &'a mut Run,
    make: &'a mut dyn FnMut(NodeId) -> Arc<dyn Transport>,
    nodes: Vec<Endpoint>,
    shared: Arc<Shared>,
}

impl TransportSuite<'_> {
    fn all(&mut self, with_clients: bool) -> Checked {
        self.run.rule(SETUP);
        let transports = NODES.map(&mut *self.make);
        let max = transports[0].max_packet();
        for (id, transport) in NODES.into_iter().zip(&transports) {
            let (mut peers, its_max) = (transport.peers(), transport.max_packet());
            peers.sort();
            let others = NODES.iter().filter(|&&other| other != id);
            self.run.ensure(others.eq(&peers), format_args!("node {id} has the peers {peers:?}"))?;
            self.run.ensure(its_max == max && max >= MIN_PACKET, format_args!("node {id} says {its_max}"))?;
        }

        self.run.rule(START);
        for (id, transport) in NODES.into_iter().zip(transports) {
            let node = self.start(id, transport)?;
            for to in [NodeId(3), NodeId(99)].into_iter().filter(|&to| to != id) {
                send(&*node.transport, to, &packet(id, to, 0, 100, self.shared.number()), false);
            }
            self.nodes.push(node);
        }

        self.run.rule(DELIVERY);
        self.all_pairs()?;
        self.run.rule(SIZES);
        let max = max.min(16 << 20);
        for length in [1, 2, 255, 256, 257, MIN_PACKET - 1, MIN_PACKET, max / 2, max - 1, max] {
            self.deliver(0, 1, Command::Note, length, false)?;
        }
        self.run.rule(ANSWER);
        self.deliver(0, 1, Command::Answer, 100, false)?;
        self.deliver(1, 0, Command::Answer, 100, false)?;
        self.at_once(max)?;
        self.stalled(max)?;

        self.run.rule(STOP);
        self.nodes[1].transport.stop();
        self.restart(1)?;
        self.run.rule(STOP_WITHIN);
        self.deliver(1, 0, Command::Stop, 100, false)?;
        self.restart(0)?;
        if with_clients {
            self.clients()?;
        }
        self.nodes.iter().for_each(|node| node.transport.stop());
        self.no_fault()
    }

    fn clients(&mut self) -> Checked {
        self.run.rule(CLIENT_MEETS);
        for id in [0x1234_5678_9a04, 0xfedc_ba98_7605].map(NodeId::client) {
            let transport = (self.make)(id);
            let client = self.start(id, transport)?;
            let knows =
                || !client.transport.peers().is_empty() || self.shared.notes().connected.contains(&id);
            self.run.until(|| Ok(knows()), format_args!("client {id} knows of no member"))?;
            self.nodes.push(client);
        }
        self.run.rule(CLIENT_ANSWERED);
        for restart in [false, true] {
            if restart {
                self.nodes[1].transport.stop();
                self.restart(1)?;
            }
            for (client, member) in [3, 4].into_iter().flat_map(|client| [0, 1, 2].map(|it| (client, it))) {
                self.deliver(client, member, Command::Answer, 100, false)?;
                self.deliver(member, client, Command::Note, MIN_PACKET, false)?;
            }
        }
        Ok(())
    }

    fn start(&self, id: NodeId, transport: Arc<dyn Transport>) -> Checked<Endpoint> {
        let recorder =
            Arc::new(Recorder { id, transport: Arc::downgrade(&transport), shared: self.shared.clone() });
        let node = Endpoint { id, transport, recorder: Arc::downgrade(&recorder) };
        self.run.ok(node.transport.start(Inbox::new(id, "conformance", recorder))).map(|()| node)
    }

    fn no_fault(&self) -> Checked {
        self.run.ok(self.shared.notes().fault.clone().map_or(Ok(()), Err))
    }

    /// Sends a packet until it has arrived and been obeyed.
    fn deliver(&self, from: usize, to: usize, command: Command, length: usize, urgent: bool) -> Checked {
        let (Endpoint { id, transport, .. }, to, number) =
            (&self.nodes[from], self.nodes[to].id, self.shared.number());
        let bytes = packet(*id, to, command as u8, length, number);
        let (awaited, what) = match command {
            Command::Answer => {
                ((*id, packet(to, *id, Command::Note as u8, HEADER, number)), "was never answered")
            }
            _ => ((to, bytes[..length.min(HEADER)].to_vec()), "never arrived, or its delivery never ended"),
        };
        let arrived = || {
            let arrived = self.shared.notes().arrived.contains(&awaited);
            if !arrived {
                send(&**transport, to, &bytes, urgent);
            }
            self.no_fault().map(|()| arrived)
        };
        self.run.until(arrived, format_args!("a packet of {length} bytes from node {id} to node {to} {what}"))
    }

    fn all_pairs(&self) -> Checked {
        for (from, to) in [(0, 1), (1, 0), (0, 2), (2, 0), (1, 2), (2, 1)] {
            self.deliver(from, to, Command::Note, 100, false)?;
            self.deliver(from, to, Command::Note, 50, true)?;
        }
        Ok(())
    }

    fn at_once(&mut self, max: usize) -> Checked {
        self.run.rule(THREADS);
        let shared = &*self.shared;
        thread::scope(|scope| {
            for (from, to) in [(0, 1), (0, 1), (0, 1), (0, 2), (1, 0), (2, 1)] {
                let (Endpoint { id, transport, .. }, to) = (&self.nodes[from], NODES[to]);
                scope.spawn(move || {
                    for turn in 0..200 {
                        let length = HEADER + turn * 997 % (max.min(20_000) - HEADER);
                        let bytes = packet(*id, to, Command::Answer as u8, length, shared.number());
                        send(&**transport, to, &bytes, turn % 10 == 0 && length < MIN_PACKET);
                    }
                });
            }
        });
        self.all_pairs()
    }

    /// Sends more than any socket holds to a node that has stopped reading, as a paused one does.
    fn stalled(&mut self, max: usize) -> Checked {
        self.shared.stalling.store(true, SeqCst);
        self.deliver(0, 1, Command::Stall, 100, false)?;
        self.run.rule(NO_BLOCKING);
        let bytes = packet(NODES[0], NODES[1], Command::Note as u8, max.min(64 << 10), self.shared.number());
        for _ in 0..(32 << 20) / bytes.len() {
            send(&*self.nodes[0].transport, NODES[1], &bytes, false);
        }
        self.shared.stalling.store(false, SeqCst);
        self.all_pairs()
    }

    /// Replaces a node's transport, which has been stopped, with a new one.
    fn restart(&mut self, index: usize) -> Checked {
        let Endpoint { id, transport, recorder } = self.nodes.remove(index);
        self.run
            .until(|| Ok(recorder.strong_count() == 0), format_args!("node {id} still holds its inbox"))?;
        // A thread of the node may be in the middle of sending.
        send(&*transport, NODES[2], &packet(id, NODES[2], 0, 100, self.shared.number()), false);
        drop(transport);
        let transport = (self.make)(id);
        let node = self.start(id, transport)?;
        self.nodes.insert(index, node);
        self.all_pairs()
    }
}
