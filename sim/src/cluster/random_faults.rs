//! Faults at random.
//!
//! One nemesis strikes the members, and a second the clients and their links. So the members meet as many faults
//! beside a thousand clients as beside none.

use std::collections::BTreeMap;
use std::time::Duration;

use entente_core::NodeId;

use super::{Cluster, now, rng, sleep};
use crate::nemesis::{Action, Nemesis, ProcessAction, Target};
use crate::network::Link;
use crate::{Faults, Rng};

/// The most clients that one fault of the second nemesis strikes.
const CLIENTS_PER_FAULT: usize = 8;

/// Faults at random.
impl Cluster {
    /// Strikes with random faults for `faults.span`, and then ends each of them. No disk is wiped.
    ///
    /// A node that it stops it also starts again, even if a script has stopped that node too.
    pub async fn inject(&self, faults: &Faults) {
        assert!(!faults.scale.is_zero(), "the scale of the faults must be more than zero");
        let (mut nemeses, end) = (vec![Victims::Members.nemesis(self, faults)], now() + faults.span);
        loop {
            if nemeses.len() == 1 && !self.clients().is_empty() {
                nemeses.push(Victims::Clients.nemesis(self, faults));
            }
            let next = nemeses.iter_mut().min_by_key(|(nemesis, _)| nemesis.due());
            let Some((nemesis, target)) = next.filter(|(nemesis, _)| nemesis.due() < end) else { break };
            sleep(nemesis.due().saturating_sub(now())).await;
            if target.rng.chance(0.5) {
                self.until_a_write(faults.scale / 20).await;
            }
            target.choose_clients();
            nemesis.act(target, |_| false);
        }
        sleep(end.saturating_sub(now())).await;
        self.trace(format_args!("the random faults end"));
        nemeses.iter_mut().for_each(|(nemesis, target)| nemesis.repair(target, Duration::MAX));
        self.ids().into_iter().for_each(|id| self.stall_disk(id, Duration::ZERO));
    }

    /// Waits until a write is under way, when a node is usually between two states, or for `longest`.
    async fn until_a_write(&self, longest: Duration) {
        let (end, members) = (now() + longest, self.members());
        let writes = |id| self.0.world.lock().processes.get(id).is_some_and(|it| !it.writers.is_empty());
        while now() < end && !members.iter().any(writes) {
            sleep(longest / 100).await;
        }
    }
}

/// Whom a nemesis strikes.
#[derive(Clone, Copy, PartialEq)]
enum Victims {
    Members,
    Clients,
}

impl Victims {
    fn nemesis<'a>(self, cluster: &'a Cluster, faults: &Faults) -> (Nemesis, Machines<'a>) {
        let (clients, shared) = Default::default();
        let rng = rng();
        let zones = rng.clone().number(0..=u64::MAX);
        let mut target = Machines { cluster, victims: self, rng, zones, clients, shared };
        (Nemesis::new(faults, &mut target), target)
    }
}

/// A cluster as the target of one nemesis.
struct Machines<'a> {
    cluster: &'a Cluster,
    victims: Victims,
    rng: Rng,
    /// Decides which member each client sits beside.
    zones: u64,
    /// The clients that the next fault may strike.
    clients: Vec<NodeId>,
    /// For each obstructed link between members, the links of clients that are obstructed with it.
    shared: BTreeMap<Link, Vec<Link>>,
}

impl Machines<'_> {
    fn choose_clients(&mut self) {
        if self.victims == Victims::Clients {
            self.clients = self.cluster.clients();
            self.rng.shuffle(&mut self.clients);
            self.clients.truncate(CLIENTS_PER_FAULT);
        }
    }

    /// Whether an action is this nemesis's to take. A script may have removed the machine since the fault began.
    fn concerns(&self, action: &Action) -> bool {
        let clients_among = |ids: &[NodeId]| ids.iter().filter(|id| !self.cluster.is_member(**id)).count();
        let clients = usize::from(self.victims == Victims::Clients);
        match *action {
            Action::Start(id)
            | Action::Crash(id)
            | Action::Wipe(id)
            | Action::Pause(id)
            | Action::Resume(id)
            | Action::StallDisk(id, _)
            | Action::Process(id, _) => self.cluster.has(id) && clients_among(&[id]) == clients,
            Action::Obstruct((from, to), _) => clients_among(&[from, to]) == clients,
            Action::Release(link) => self.shared.contains_key(&link),
            Action::SetWeather(_) => self.victims == Victims::Members,
        }
    }

    /// Two clients in three sit beside a member, as in its zone, and share the fate of its links to other members.
    fn links_beside(&self, (from, to): Link) -> Vec<Link> {
        let members = self.cluster.members();
        let beside = |client: NodeId| {
            let mut rng = Rng::new(client.0 ^ self.zones);
            let member = rng.chance(2.0 / 3.0).then(|| rng.pick(&members))?;
            (member == from).then_some((client, to)).or((member == to).then_some((from, client)))
        };
        match self.victims {
            Victims::Members => self.cluster.clients().into_iter().filter_map(beside).collect(),
            Victims::Clients => Vec::new(),
        }
    }
}

impl Target for Machines<'_> {
    const WHOLE_NODES: bool = true;

    fn ids(&self) -> Vec<NodeId> {
        [self.cluster.members(), self.clients.clone()].concat()
    }

    fn now(&self) -> Duration {
        now()
    }

    fn rng(&mut self) -> &mut Rng {
        &mut self.rng
    }

    /// Whole nodes write too often to strike at a share of all writes, so `inject` waits for one instead.
    fn writes(&self) -> u64 {
        0
    }

    fn apply(&mut self, action: Action) {
        let cluster = self.cluster;
        match action {
            _ if !self.concerns(&action) => {}
            // If it fails to start, `Cluster::stopped` says why.
            Action::Start(id) => drop(cluster.start(id)),
            Action::Crash(id) => cluster.crash(id),
            Action::Wipe(id) => cluster.wipe(id),
            Action::Pause(id) => cluster.pause(id),
            Action::Resume(id) => cluster.resume(id),
            Action::Obstruct(link, obstacle) => {
                let beside = self.links_beside(link);
                [link].iter().chain(&beside).for_each(|link| cluster.obstruct(*link, obstacle));
                self.shared.entry(link).or_default().extend(beside);
            }
            Action::Release(link) => {
                let beside = self.shared.remove(&link).unwrap_or_default();
                [link].into_iter().chain(beside).for_each(|link| cluster.clear(link));
            }
            Action::StallDisk(id, span) => cluster.stall_disk(id, span),
            Action::SetWeather(weather) => cluster.set_weather(weather),
            Action::Process(id, ProcessAction::Kill) => cluster.kill(id),
            Action::Process(id, ProcessAction::Shutdown) => drop(cluster.shutdown(id)),
            Action::Process(id, ProcessAction::FillDisk) => cluster.fill_disk(id, self.rng.number(0..=4096)),
            Action::Process(id, ProcessAction::FreeDisk) => {
                cluster.kill(id);
                cluster.mend_disk(id);
                drop(cluster.start(id));
            }
        }
    }
}
