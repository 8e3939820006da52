use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use entente_core::internal::{Input, Machine, Output};
use entente_core::{Incarnation, Member, NodeId, PeerEvent, Protocol, Time};

use crate::Script;

pub const NODES: [NodeId; 3] = [NodeId(1), NodeId(2), NodeId(3)];
pub const CLIENT: NodeId = NodeId::client(1);
/// Nodes that never run.
const STRANGERS: [NodeId; 2] = [NodeId(4), NodeId::client(2)];

/// How many messages are delivered in a row. Forged ones may well start an exchange that never ends.
const BURST: usize = 200;

#[derive(Clone)]
struct Letter {
    from: NodeId,
    to: NodeId,
    bytes: Vec<u8>,
}

/// Three nodes, and perhaps a client, that run a real protocol, among whose messages a script mixes senseless ones.
///
/// Peers that lie can break any promise, so all that is demanded is no panic, no hang and no great
/// allocation, and that a node can read back what it wrote.
pub struct Cluster<P: Protocol> {
    make: Rc<dyn Fn(NodeId) -> P>,
    ids: &'static [NodeId],
    machines: Vec<Machine<P>>,
    records: [Vec<Vec<u8>>; 4],
    flight: VecDeque<Letter>,
    /// The last few messages of each length, which keeps rare kinds among the heartbeats.
    seen: Vec<Letter>,
    incarnations: u64,
    now: Time,
}

fn place(id: NodeId) -> usize {
    if id == CLIENT { NODES.len() } else { id.0 as usize - 1 }
}

impl<P: Protocol<Message: Clone, Event: Clone> + Clone> Clone for Cluster<P> {
    fn clone(&self) -> Self {
        Self {
            make: self.make.clone(),
            machines: self.machines.clone(),
            records: self.records.clone(),
            flight: self.flight.clone(),
            seen: self.seen.clone(),
            ..*self
        }
    }
}

impl<P: Protocol> Cluster<P> {
    /// `make` is called for each incarnation of each node.
    pub fn new(make: impl Fn(NodeId) -> P + 'static) -> Self {
        Self::of(&NODES, Rc::new(make))
    }

    /// The same with [`CLIENT`] as well.
    pub fn with_client(make: impl Fn(NodeId) -> P + 'static) -> Self {
        Self::of(&[NODES[0], NODES[1], NODES[2], CLIENT], Rc::new(make))
    }

    fn of(ids: &'static [NodeId], make: Rc<dyn Fn(NodeId) -> P>) -> Self {
        let (machines, records, flight, seen) = Default::default();
        let mut cluster =
            Self { make, ids, machines, records, flight, seen, incarnations: 0, now: Time::ZERO };
        cluster.machines = cluster.ids().map(|id| cluster.recover(id)).collect();
        cluster.ids().for_each(|id| cluster.step(id, Input::Start));
        cluster.ids().for_each(|id| cluster.meet_others(id));
        cluster
    }

    fn ids(&self) -> impl Iterator<Item = NodeId> + use<P> {
        self.ids.iter().copied()
    }

    fn recover(&mut self, id: NodeId) -> Machine<P> {
        let mut protocol = (self.make)(id);
        for record in &self.records[place(id)] {
            protocol.recover(postcard::from_bytes(record).expect("a node can read what it wrote"));
        }
        self.incarnations += 1;
        Machine::new(Member { id, incarnation: Incarnation(self.incarnations) }, protocol)
    }

    fn meet_others(&mut self, id: NodeId) {
        self.ids().filter(|other| *other != id).for_each(|other| self.meet(id, other));
    }

    fn meet(&mut self, id: NodeId, other: NodeId) {
        let incarnation = self.machines[place(other)].me().incarnation;
        self.step(id, Input::Peer(other, PeerEvent::Met(incarnation)));
    }

    fn restart(&mut self, id: NodeId) {
        self.machines[place(id)] = self.recover(id);
        self.step(id, Input::Start);
        self.meet_others(id);
        self.ids().filter(|other| *other != id).for_each(|other| self.meet(other, id));
    }

    pub fn protocol(&self, id: NodeId) -> &P {
        self.machines[place(id)].protocol()
    }

    pub fn request(&mut self, id: NodeId, request: P::Request) {
        self.step(id, Input::Request(request));
    }

    fn step(&mut self, id: NodeId, input: Input<P>) {
        let (machine, records) = (&mut self.machines[place(id)], &mut self.records[place(id)]);
        let encode = |record: &P::Record| postcard::to_stdvec(record).unwrap();
        let mut next = Some(input);
        while let Some(input) = next {
            let mut syncs = 0;
            machine.step(self.now, input, &mut |output| match output {
                Output::Send(to, message) | Output::Signal(to, message) => {
                    self.flight.push_back(Letter {
                        from: id,
                        to,
                        bytes: postcard::to_stdvec(&message).unwrap(),
                    });
                }
                Output::Event(_) | Output::Forget(_) => {}
                Output::PersistLazily(record) => records.push(encode(&record)),
                Output::Persist(record) => {
                    records.push(encode(&record));
                    syncs += 1;
                }
                Output::Compact(all) => {
                    *records = all.iter().map(encode).collect();
                    syncs += 1;
                }
            });
            next = (syncs > 0).then_some(Input::Synced(syncs));
        }
    }

    fn hand_in(&mut self, Letter { from, to, bytes }: &Letter) {
        if self.ids.contains(to)
            && from != to
            && let Ok(message) = postcard::from_bytes(bytes)
        {
            self.step(*to, Input::Message(*from, message));
        }
    }

    fn deliver(&mut self, count: usize) {
        for _ in 0..count {
            let Some(letter) = self.flight.pop_front() else { return };
            self.hand_in(&letter);
            let mut alike =
                (0..self.seen.len()).filter(|&at| self.seen[at].bytes.len() == letter.bytes.len());
            if let (Some(oldest), Some(_)) = (alike.next(), alike.nth(6)) {
                self.seen.remove(oldest);
            }
            self.seen.push(letter);
        }
    }

    fn pass(&mut self, span: Duration) {
        self.now = self.now + span;
        self.ids().for_each(|id| self.step(id, Input::Tick));
    }

    /// Runs with no fault.
    pub fn run_for(&mut self, span: Duration) {
        let stride = Duration::from_millis(50);
        for _ in 0..span.as_millis() / stride.as_millis() {
            self.deliver(BURST);
            self.pass(stride);
        }
    }

    /// Does as the script says. `act` plays the users, at one node.
    pub fn play(&mut self, script: &mut Script, mut act: impl FnMut(&mut Self, NodeId, &mut Script)) {
        while !script.is_over() {
            match script.below(16) {
                0..=2 => act(self, script.pick(self.ids), script),
                3 | 4 => self.deliver(1),
                5 => self.deliver(BURST),
                6 => self.pass(Duration::from_millis(script.pick(&[1, 60, 300, 1100, 20_000]))),
                7 => self.run_for(Duration::from_millis(300)),
                8 => drop(self.flight.pop_front()),
                9 => {
                    let (id, other) = (script.pick(self.ids), script.pick(self.ids));
                    match script.below(6) {
                        0 => self.restart(id),
                        2 => self.spoil_record(id, script),
                        1 => self
                            .step(id, Input::Peer(script.pick(&STRANGERS), PeerEvent::Met(Incarnation(1)))),
                        3 if other == CLIENT && id != other => {
                            self.step(id, Input::Peer(CLIENT, PeerEvent::Gone));
                        }
                        4 if other == CLIENT && id != other => self.meet(id, other),
                        _ if id != other => self.step(id, Input::Peer(other, PeerEvent::Gap)),
                        _ => {}
                    }
                }
                10..=12 => {
                    let at = script.below(self.flight.len());
                    self.flight.get_mut(at).into_iter().for_each(|letter| script.spoil(&mut letter.bytes));
                }
                _ => self.forge(script),
            }
        }
        self.run_for(Duration::from_millis(400));
    }

    /// Changes what a node stored last, unless its journal would refuse the result.
    fn spoil_record(&mut self, id: NodeId, script: &mut Script) {
        let Some(record) = self.records[place(id)].last_mut() else { return };
        let mut spoiled = record.clone();
        script.spoil(&mut spoiled);
        if postcard::from_bytes::<P::Record>(&spoiled).is_ok() {
            *record = spoiled;
            self.restart(id);
        }
    }

    /// Hands in an old message again, perhaps spoiled and perhaps between other nodes.
    fn forge(&mut self, script: &mut Script) {
        let blank = Letter { from: NODES[0], to: NODES[1], bytes: Vec::new() };
        let mut letter = self.seen.get(script.below(self.seen.len())).cloned().unwrap_or(blank);
        if script.flag() {
            (letter.from, letter.to) = (script.pick(&[self.ids, &STRANGERS].concat()), script.pick(self.ids));
        }
        if script.flag() {
            script.spoil(&mut letter.bytes);
        }
        self.hand_in(&letter);
    }
}
