//! Three voters and two clients that contend for one name, on the shipped `Views` and `Locks`: every sequence
//! of a few faults, each struck between any two rounds.
//!
//! After the last fault the cluster is left as it is for a while. If a majority is sound, a client with nothing
//! wrong must be served, whatever has become of the other. Then everything is mended, and both must be.

use std::time::Duration;

use entente_core::internal::Input;
use entente_core::{NodeId, Time};
use entente_election::views::{self, Change, Config};
use entente_mutex_algos::algorithms::Centralized;
use entente_mutex_algos::locks::{self, Acquire, Request, Ticket};
use entente_mutex_algos::{Locks, Name};
use entente_sim::{Happening, Violation, demand};

use super::cluster::{self, BEAT, Fault, LEASE, Subject, next_beat, true_time};
use super::explore::{NODES, World, explore, refute};

type Cluster = cluster::Cluster<Locks<Centralized>>;

const CLIENTS: [usize; 2] = [3, 4];
/// The most time from one fault to the next. An expiry fits in it, and so do a new leader's view and reports.
const WINDOW: Duration = Duration::from_millis(1500);

impl Subject for Locks<Centralized> {
    fn new() -> Self {
        Self::new(Centralized::new(), locks::Config::default())
    }

    /// A session that has ended never revives: no later lease carries any of its holds.
    fn judge(cluster: &Cluster, node: usize) -> Result<(), Violation> {
        let (it, now) = (&cluster.nodes[node], true_time(cluster.now));
        for claim in it.views().service().claims().filter(|_| cluster.leases.contains_key(&it.me())) {
            let guard = cluster.checker.token(it.me().id, claim.ticket, now);
            demand!(claim.token == guard, "node {node} has {claim:?}, and its user has {guard:?}");
        }
        Ok(())
    }
}

/// What the clients do when the first fault strikes.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
enum Scene {
    /// Both have just asked, and are opening their sessions. The one that gets the name keeps it.
    Opening,
    /// Client 3 holds the name, and keeps it. Client 4 waits.
    Holding,
    /// At each heartbeat client 3 releases the name and asks again, which its cache serves. Client 4 asks once
    /// in each lease, and releases at the next heartbeat.
    Turns,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
enum Kinds {
    /// Restarts, and partitions that isolate a machine or part a client from the leader.
    Few,
    All,
}

#[derive(Clone, Debug, PartialEq, Hash)]
struct Bounds {
    scene: Scene,
    faults: u8,
    kinds: Kinds,
    /// How many voters found the cluster, and the change that node 0 asks for just before the first fault.
    change: Option<(u64, Change)>,
    /// The flaw that a client says goodbye while its guard is in use, as if a closed socket counted as one.
    hasty_goodbyes: bool,
}

impl Bounds {
    fn new(scene: Scene, faults: u8, kinds: Kinds) -> Self {
        Self { scene, faults, kinds, change: None, hasty_goodbyes: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Move {
    /// On to the next moment at which a fault can make a difference.
    Run,
    Strike(Fault),
    /// The client hears only this voter, and the two others hear only each other and the other client.
    Minority {
        client: usize,
        voter: usize,
    },
    /// The client has no link to any voter but this one.
    HearOnly {
        client: usize,
        voter: usize,
    },
}

#[derive(Clone, Debug, PartialEq, Hash)]
struct Run {
    /// What is left of them.
    bounds: Bounds,
    /// `None` once it has recovered from the last fault.
    cluster: Option<Cluster>,
    /// The next fault comes by then, or not at all.
    window: Time,
}

/// Lets each client's user take its next step.
fn act(cluster: &mut Cluster, scene: Scene) -> Result<(), Violation> {
    let (name, beats) = (Name::new("x").unwrap(), true_time(cluster.now).as_millis() / BEAT.as_millis());
    for client in CLIENTS {
        let it = &cluster.nodes[client];
        if it.paused || it.has_left {
            continue;
        }
        let claim = it.views().service().claims().next().map(|claim| (claim.ticket, claim.token.is_some()));
        let released = claim.filter(|(_, holds)| *holds && scene == Scene::Turns);
        let is_due = scene != Scene::Turns || client == CLIENTS[0] || beats % 4 == 0;
        let asks = is_due && claim == released;
        let (id, acquire) = (it.me().id, Acquire::new(name.clone(), Ticket(it.grants + 1)));
        let release = released.map(|(ticket, _)| Request::Release(name.clone(), ticket));
        for request in release.into_iter().chain(asks.then_some(Request::Acquire(acquire))) {
            cluster.checker.request(id, &request);
            cluster.step(client, Input::Request(views::Request::Service(request)))?;
        }
    }
    Ok(())
}

/// Plays one round, or else moves the time on. The users act at each heartbeat, and it returns false then.
fn advance(cluster: &mut Cluster, scene: Scene) -> Result<bool, Violation> {
    Ok(cluster.advance(next_beat(cluster.now))? || act(cluster, scene).map(|()| false)?)
}

/// Has the clients take turns until each of `clients` has been granted the name anew.
fn serve(cluster: &mut Cluster, clients: &[usize], leases: u32) -> Result<(), Violation> {
    let before: Vec<_> = clients.iter().map(|client| (*client, cluster.nodes[*client].grants)).collect();
    let limit = cluster.now + leases * LEASE;
    while let Some((client, _)) = before.iter().find(|(it, grants)| cluster.nodes[*it].grants == *grants) {
        demand!(cluster.now < limit, "client {client} isn't served within {leases} leases");
        advance(cluster, Scene::Turns)?;
    }
    Ok(())
}

impl Run {
    fn new(bounds: Bounds) -> Self {
        let founders = bounds.change.as_ref().map_or(3, |(founders, _)| *founders);
        let config = |node| match node < founders {
            true => Config::new((0..founders).map(NodeId)),
            false => Config::joining([NodeId(0)]),
        };
        let configs: Vec<_> = (0..5).map(|node| config(node).heartbeats_per_lease(4)).collect();
        let mut cluster = Cluster::start(&configs, "bully").unwrap();
        while cluster.advance(Time::ZERO + 2 * LEASE).unwrap() {}
        act(&mut cluster, bounds.scene).unwrap();
        while bounds.scene != Scene::Opening && cluster.now < Time::ZERO + 3 * LEASE {
            advance(&mut cluster, bounds.scene).unwrap();
        }
        let span = match (&bounds.change, bounds.scene) {
            (Some((_, change)), _) => {
                cluster.step(0, Input::Request(views::Request::Change(0, change.clone().into()))).unwrap();
                // Each step waits for the leases that clients were given before it.
                2 * LEASE + BEAT
            }
            (None, Scene::Opening) => BEAT,
            // One heartbeat is like the next.
            (None, Scene::Holding) => Duration::ZERO,
            (None, Scene::Turns) => LEASE,
        };
        Self { bounds, window: cluster.now + span, cluster: Some(cluster) }
    }

    fn recover(&self, mut cluster: Cluster) -> Result<(), Violation> {
        if self.bounds.change.is_none() && cluster.has_sound_majority() {
            let is_sound = |client: &usize| {
                let it = &cluster.nodes[*client];
                !it.paused
                    && !it.has_left
                    && NODES.into_iter().all(|voter| cluster.are_linked(*client, voter))
            };
            let sound: Vec<_> = CLIENTS.into_iter().filter(is_sound).collect();
            serve(&mut cluster, &sound, 4)?;
        }
        cluster.strike(Fault::Mend)?;
        serve(&mut cluster, &CLIENTS, 4)
    }

    fn voter_faults(&self, cluster: &Cluster, voter: usize) -> Vec<Fault> {
        let mut faults = vec![Fault::Isolate(voter), Fault::Restart(voter)];
        if self.bounds.kinds == Kinds::All {
            let next = (voter + 1) % 3;
            faults.extend([Fault::Sever(voter, next), Fault::StallDisk(voter)]);
            faults.extend(
                (self.bounds.change.is_none() && cluster.may_wipe(voter)).then_some(Fault::Wipe(voter)),
            );
            if !cluster.nodes[voter].paused {
                faults.extend([Fault::Pause(voter), Fault::Leave(voter)]);
                faults.extend([next, (voter + 2) % 3].map(|to| Fault::Gap(voter, to)));
            }
        }
        faults
    }

    fn client_faults(&self, cluster: &Cluster, client: usize, leader: Option<usize>) -> Vec<Fault> {
        let mut faults = vec![Fault::Isolate(client), Fault::Restart(client)];
        faults.extend(leader.map(|leader| Fault::Sever(client, leader)));
        if self.bounds.kinds == Kinds::All {
            let is_awake = |node: usize| !cluster.nodes[node].paused;
            faults.extend(
                [Fault::Pause(client), Fault::Leave(client)].into_iter().filter(|_| is_awake(client)),
            );
            for (from, to) in leader.into_iter().flat_map(|leader| [(client, leader), (leader, client)]) {
                faults.push(Fault::Hold(from, to));
                faults.extend(is_awake(from).then_some(Fault::Gap(from, to)));
            }
        }
        faults
    }

    fn strike(&self, cluster: &mut Cluster, step: Move) -> Result<(), Violation> {
        match step {
            Move::Strike(Fault::Leave(client)) if self.bounds.hasty_goodbyes && CLIENTS.contains(&client) => {
                cluster.observe(client, &Happening::Crashed)?;
                cluster.strike(Fault::Leave(client))
            }
            Move::Strike(fault) => cluster.strike(fault),
            Move::HearOnly { client, voter } => {
                let mut others = NODES.into_iter().filter(|other| *other != voter);
                others.try_for_each(|other| cluster.strike(Fault::Sever(client, other)))
            }
            Move::Minority { client, voter } => {
                self.strike(cluster, Move::HearOnly { client, voter })?;
                let mut others = NODES.into_iter().chain(CLIENTS).filter(|other| *other != client);
                others.try_for_each(|other| cluster.strike(Fault::Sever(voter, other)))
            }
            Move::Run => unreachable!("that is no fault"),
        }
    }
}

impl World for Run {
    type Move = Move;

    fn moves(&self) -> Vec<Move> {
        let Some(cluster) = &self.cluster else { return Vec::new() };
        let mut moves = vec![Move::Run];
        if self.bounds.faults == 0 {
            return moves;
        }
        // It is the leader of the newest view that any voter serves in.
        let views = NODES.into_iter().filter_map(|voter| cluster.nodes[voter].views().serving());
        let leader = views.max_by_key(|view| view.epoch()).map(|view| view.leader().0 as usize);
        let faults = NODES.into_iter().flat_map(|voter| self.voter_faults(cluster, voter));
        let faults = faults.chain(CLIENTS.into_iter().flat_map(|it| self.client_faults(cluster, it, leader)));
        moves.extend(faults.chain([Fault::Mend]).map(Move::Strike));
        let client = CLIENTS[0];
        for voter in NODES {
            let (is_all, changes) = (self.bounds.kinds == Kinds::All, self.bounds.change.is_some());
            moves.extend(is_all.then_some(Move::Minority { client, voter }));
            moves.extend((is_all || changes).then_some(Move::HearOnly { client, voter }));
        }
        moves
    }

    fn play(&mut self, step: &Move) -> Result<(), Violation> {
        let mut cluster = self.cluster.take().expect("there are no moves after the end");
        if *step != Move::Run {
            self.strike(&mut cluster, *step)?;
            (self.bounds.faults, self.window) = (self.bounds.faults - 1, next_beat(cluster.now) + WINDOW);
        } else if cluster.now >= self.window {
            self.recover(cluster)?;
            (self.bounds.faults, self.window) = (0, Time::ZERO);
            return Ok(());
        } else if self.bounds.faults == 0 {
            while cluster.now < self.window {
                advance(&mut cluster, self.bounds.scene)?;
            }
        } else {
            while advance(&mut cluster, self.bounds.scene)? && !cluster.is_busy() {}
        }
        self.cluster = Some(cluster);
        Ok(())
    }

    fn is_complete(&self) -> bool {
        self.cluster.is_none()
    }
}

fn check(bounds: Bounds) {
    explore(bounds.clone(), Run::new(bounds)).unwrap();
}

/// From one voter to three and back, so that the old and the new majority can miss each other.
fn check_changes(bounds: Bounds) {
    check(Bounds { change: Some((1, Change::new().promote(1).promote(2))), ..bounds.clone() });
    check(Bounds { change: Some((3, Change::new().remove(1).remove(2))), ..bounds });
}

#[test]
fn one_fault_in_each_scene() {
    for scene in [Scene::Opening, Scene::Holding, Scene::Turns] {
        check(Bounds::new(scene, 1, Kinds::All));
    }
}

#[test]
fn one_fault_while_the_voters_change() {
    check_changes(Bounds::new(Scene::Holding, 1, Kinds::All));
}

#[test]
fn two_partitions_or_restarts_while_a_client_holds() {
    check(Bounds::new(Scene::Holding, 2, Kinds::Few));
}

#[test]
#[ignore = "takes minutes"]
fn two_faults_while_a_client_holds() {
    check(Bounds::new(Scene::Holding, 2, Kinds::All));
}

#[test]
#[ignore = "takes minutes"]
fn two_partitions_or_restarts_while_sessions_open_or_clients_take_turns() {
    check(Bounds::new(Scene::Opening, 2, Kinds::Few));
    check(Bounds::new(Scene::Turns, 2, Kinds::Few));
}

#[test]
#[ignore = "takes minutes"]
fn two_partitions_or_restarts_while_the_voters_change() {
    check_changes(Bounds::new(Scene::Holding, 2, Kinds::Few));
}

#[test]
fn the_model_fails_when_a_client_says_goodbye_before_its_guard_has_ended() {
    let bounds = Bounds { hasty_goodbyes: true, ..Bounds::new(Scene::Holding, 1, Kinds::All) };
    refute("hasty goodbye", Run::new(bounds), "two holders at once");
}
