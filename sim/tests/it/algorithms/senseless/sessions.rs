//! Senseless messages among three voters and two clients, each of which runs `Views` and `Locks`.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use entente_core::internal::{Input, Machine, Output};
use entente_core::{Incarnation, Member, NodeId, PeerEvent, Protocol, Time};
use entente_election::AnyElection;
use entente_election::views::{self, Config, Message, Views};
use entente_mutex_algos::algorithms::Centralized;
use entente_mutex_algos::algorithms::centralized::Message as Textbook;
use entente_mutex_algos::locks::{self, Acquire, Request, Ticket};
use entente_mutex_algos::{Locks, Mode};
use entente_sim::{Rng, demand, seeds};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::super::name;
use super::nonsense::Forge;

type Stack = Views<AnyElection, Locks<Centralized>>;
type Wire = <Stack as Protocol>::Message;

const LEASE: Duration = Config::DEFAULT_LEASE;
const VOTERS: [NodeId; 3] = [NodeId(1), NodeId(2), NodeId(3)];
const CLIENTS: [NodeId; 2] = [NodeId::client(1), NodeId::client(2)];
const NODES: [NodeId; 5] = [VOTERS[0], VOTERS[1], VOTERS[2], CLIENTS[0], CLIENTS[1]];
const LEADER: NodeId = VOTERS[2];
/// The first tenure, which is also its first epoch.
const TENURE: u64 = 1;

/// Reads one type's encoding as another's.
fn cast<T: DeserializeOwned>(value: impl Serialize) -> postcard::Result<T> {
    postcard::from_bytes(&postcard::to_stdvec(&value)?)
}

struct Cluster {
    machines: [Machine<Stack>; 5],
    flying: VecDeque<(NodeId, NodeId, Wire)>,
    now: Time,
    /// The node that hears nothing and isn't heard.
    isolated: Option<NodeId>,
    tickets: u64,
}

impl Cluster {
    /// The voters are in their first view. The clients have met nobody yet.
    fn founded() -> Self {
        let machines = NODES.map(|id| {
            let config = if id.is_client() { Config::joining(VOTERS) } else { Config::new(VOTERS) };
            let locks = Locks::new(Centralized::new(), locks::Config::default());
            let views = Views::new(config, "bully".parse().unwrap(), locks);
            Machine::new(Member { id, incarnation: Incarnation(0) }, views)
        });
        let mut cluster =
            Self { machines, flying: VecDeque::new(), now: Time::ZERO, isolated: None, tickets: 0 };
        NODES.into_iter().for_each(|id| cluster.step(id, Input::Start));
        [(0, 1), (0, 2), (1, 2)].into_iter().for_each(|(a, b)| cluster.meet(VOTERS[a], VOTERS[b]));
        cluster.flying.retain(|(from, ..)| !from.is_client());
        cluster.run_for(LEASE / 2);
        let view = cluster.views(LEADER).view().expect("a view has started");
        assert_eq!((view.epoch(), view.leader()), (TENURE, LEADER));
        cluster
    }

    /// Each client has a session, and observes "a".
    fn with_sessions() -> Self {
        let mut cluster = Self::founded();
        for client in CLIENTS {
            VOTERS.into_iter().for_each(|voter| cluster.meet(client, voter));
            cluster.request(client, Request::Observe(name("a"), Ticket(0)));
        }
        cluster.run_for(LEASE / 2);
        assert!(NODES.iter().all(|id| cluster.views(*id).service().is_running()));
        cluster
    }

    fn views(&self, id: NodeId) -> &Stack {
        self.machines.iter().find(|it| it.me().id == id).expect("it is a node").protocol()
    }

    fn meet(&mut self, a: NodeId, b: NodeId) {
        self.step(a, Input::Peer(b, PeerEvent::Met(Incarnation(0))));
        self.step(b, Input::Peer(a, PeerEvent::Met(Incarnation(0))));
    }

    fn step(&mut self, id: NodeId, input: Input<Stack>) {
        let Some(machine) = self.machines.iter_mut().find(|it| it.me().id == id) else { return };
        let (mut syncs, mut outputs) = (0, 0);
        machine.step(self.now, input, &mut |output| {
            outputs += 1;
            assert!(outputs < 1000, "a step of {id} never ends");
            match output {
                Output::Send(to, message) | Output::Signal(to, message) => {
                    self.flying.push_back((id, to, message))
                }
                Output::Compact(_) => syncs += 1,
                _ => {}
            }
        });
        if syncs > 0 {
            self.step(id, Input::Synced(syncs));
        }
    }

    fn request(&mut self, id: NodeId, request: Request) {
        self.step(id, Input::Request(views::Request::Service(request)));
    }

    /// Asks for a name, which the holder then announces.
    fn ask(&mut self, id: NodeId, text: &str) -> Ticket {
        self.tickets += 1;
        let mut acquire = Acquire::new(name(text), Ticket(self.tickets));
        acquire.announce = Some(text.into());
        self.request(id, Request::Acquire(acquire));
        Ticket(self.tickets)
    }

    fn holds(&self, id: NodeId, ticket: Ticket) -> bool {
        self.views(id).service().claims().any(|claim| claim.ticket == ticket && claim.token.is_some())
    }

    fn release_all(&mut self, id: NodeId) {
        let claims = self.views(id).service().claims();
        let releases: Vec<_> = claims.map(|it| Request::Release(it.name.clone(), it.ticket)).collect();
        releases.into_iter().for_each(|release| self.request(id, release));
    }

    fn forge(&mut self, from: NodeId, to: NodeId, message: locks::Message<Textbook>) {
        self.step(to, Input::Message(from, Message::Service(TENURE, message)));
    }

    /// Forged messages may well start an exchange that never ends, so only so many are delivered at a time.
    fn deliver(&mut self) {
        for _ in 0..300 {
            let Some((from, to, message)) = self.flying.pop_front() else { return };
            if ![Some(from), Some(to)].contains(&self.isolated) {
                self.step(to, Input::Message(from, message));
            }
        }
    }

    fn run_for(&mut self, span: Duration) {
        let end = self.now + span;
        while self.now < end {
            self.deliver();
            self.now += LEASE / 50;
            NODES.into_iter().for_each(|id| self.step(id, Input::Tick));
        }
    }

    /// Has nodes use their locks for a while, with messages forged in between in the name of any of `liars`.
    fn bombard(&mut self, seed: u64, liars: &[NodeId]) {
        let cluster = cast(self.views(LEADER).status(LEADER).cluster.unwrap()).unwrap();
        let forge = Forge { rng: RefCell::new(Rng::new(seed)), nodes: NODES.into(), cluster };
        for _ in 0..200 {
            let (from, to) = (forge.pick(liars), forge.pick(&NODES));
            let message = match forge.below(16) {
                0 => Message::Ping(forge.any()),
                1 => Message::Pong(forge.any()),
                2 => Message::Welcome(Arc::new(forge.any())),
                3 => Message::Sessions(TENURE, forge.any()),
                4 => Message::Relay(TENURE, forge.any(), forge.any()),
                5 => Message::Relayed(TENURE, forge.any(), forge.any()),
                6..=9 => Message::Service(TENURE, forge.any()),
                10 => {
                    Message::Service(TENURE, locks::Message::Algorithm(name("a"), forge.any(), forge.any()))
                }
                11 => Message::Service(TENURE, locks::Message::Answer(name("a"), forge.any(), forge.any())),
                _ => {
                    match forge.below(3) {
                        0 => drop(self.ask(to, forge.pick(&["a", "b"]))),
                        1 => self.release_all(to),
                        _ => self.run_for(LEASE / 50),
                    }
                    continue;
                }
            };
            if from != to && !(from.is_client() && to.is_client()) {
                self.step(to, Input::Message(from, message));
            }
        }
    }
}

#[test]
fn no_message_makes_a_leader_a_follower_or_a_client_panic_or_hang() {
    seeds(100, |seed| {
        let mut cluster = Cluster::with_sessions();
        cluster.bombard(seed, &NODES);
        // Another node leads, with all that it has been told.
        cluster.isolated = Some(LEADER);
        cluster.run_for(2 * LEASE);
        Ok(())
    });
}

#[test]
fn a_senseless_client_leaves_nothing_behind_and_costs_nobody_a_lease() {
    seeds(100, |seed| {
        let (mut cluster, [liar, bystander]) = (Cluster::with_sessions(), CLIENTS);
        cluster.bombard(seed, &[liar]);
        cluster.isolated = Some(liar);
        cluster.run_for(2 * LEASE);
        // Each node's waiters are served in turn, and with none left it has nothing to release.
        for _ in 0..NODES.len() * 200 {
            let honest = || NODES.into_iter().filter(|id| *id != liar);
            let holds = |id| {
                let held = cluster.views(id).service().claims().find(|claim| claim.token.is_some())?;
                Some((id, Request::Release(held.name.clone(), held.ticket)))
            };
            let Some((id, release)) = honest().find_map(holds) else {
                let stuck = honest().find(|id| cluster.views(*id).service().claims().next().is_some());
                demand!(stuck.is_none(), "{stuck:?} waits for a lock that nobody holds");
                break;
            };
            cluster.request(id, release);
            cluster.deliver();
        }
        for id in VOTERS.into_iter().chain([bystander]) {
            let views = cluster.views(id);
            demand!(views.serving().map(|view| view.epoch()) == Some(TENURE), "{id} is in another view");
            let stale = ["a", "b"].into_iter().find_map(|text| views.service().announcement(&name(text)));
            demand!(stale.is_none(), "{id} is left with {stale:?}");
        }
        Ok(())
    });
}

#[test]
fn an_announcement_ends_with_the_hold_whatever_it_says() {
    let [liar, observer] = CLIENTS;
    for named in [liar, LEADER] {
        let mut cluster = Cluster::with_sessions();
        cluster.ask(liar, "a");
        cluster.deliver();
        let announcement = cast((named, i64::MAX as u64, "for ever")).unwrap();
        cluster.forge(liar, LEADER, locks::Message::Publish(name("a"), announcement));
        cluster.forge(
            liar,
            LEADER,
            locks::Message::Algorithm(name("a"), 0, Textbook::Release(Mode::EXCLUSIVE)),
        );
        cluster.deliver();
        assert_eq!(cluster.views(observer).service().announcement(&name("a")), None);
    }
}

#[test]
fn a_grant_at_the_end_of_time_harms_no_later_tenure() {
    for time in [u64::MAX, i64::MAX as u64 + 1, i64::MAX as u64] {
        let (mut cluster, successor) = (Cluster::with_sessions(), VOTERS[1]);
        cluster.isolated = Some(LEADER);
        let ticket = cluster.ask(successor, "a");
        cluster.forge(LEADER, successor, locks::Message::Answer(name("a"), time, Textbook::Grant));
        cluster.run_for(3 * LEASE);
        assert_eq!(cluster.views(successor).view().map(|view| view.leader()), Some(successor));
        assert!(cluster.holds(successor, ticket));
    }
}

#[test]
fn a_client_takes_no_lease_that_is_too_short_to_time() {
    let (mut cluster, client) = (Cluster::founded(), CLIENTS[0]);
    cluster.meet(client, LEADER);
    let Some((.., Message::Welcome(real))) = cluster.flying.pop_back() else { panic!("it wasn't welcomed") };
    let mut bytes = postcard::to_stdvec(&real).unwrap();
    // The lease, the epoch that set it, and the shortest and the longest that may be running.
    let [real, forged] =
        [LEASE, Duration::from_nanos(3)].map(|it| postcard::to_stdvec(&(it, 0_u64, it, it)).unwrap());
    let at = bytes.windows(real.len()).rposition(|it| it == real).expect("it has the lease");
    bytes.splice(at..at + real.len(), forged);
    cluster.step(client, Input::Message(LEADER, Message::Welcome(postcard::from_bytes(&bytes).unwrap())));
    let ticket = cluster.ask(client, "a");
    cluster.run_for(LEASE);
    assert!(!cluster.holds(client, ticket));
}

#[test]
fn a_mode_that_never_fits_does_not_decode() {
    for (units, limit) in [(2_u32, 1_u32), (0, 1)] {
        assert!(cast::<Mode>((units, limit)).is_err());
    }
    assert_eq!(cast((2_u32, 3_u32)).ok(), Mode::permits(2, 3));
}
