//! A cluster that goes from three voters to five, and to three others, under load and faults.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use entente_core::NodeId;
use entente_election::Bully;
use entente_election::views::{self, Change, Config, Declined, Views};
use entente_mutex_algos::algorithms::Centralized;
use entente_mutex_algos::locks::Ticket;
use entente_mutex_algos::{Locks, locks};
use entente_sim::locks::{Clients, Event, Stack};
use entente_sim::{Faults, Happening, Rng, Sim, Violation, Workload, demand, seeds, torture};

const LEASE: Duration = Config::DEFAULT_LEASE;
const LAST_VOTERS: [NodeId; 3] = [NodeId(6), NodeId(7), NodeId(8)];

/// The nodes to promote and to remove, and a voter that outlasts the step.
type Step = (&'static [u64], &'static [u64], u64);
const ONE_BY_ONE: &[Step] = &[
    (&[4], &[], 4),
    (&[5], &[], 5),
    (&[6], &[1], 6),
    (&[], &[2], 6),
    (&[], &[3], 6),
    (&[7], &[4], 7),
    (&[8], &[5], 8),
];
/// No majority before the second step meets any majority after it.
const ALL_AT_ONCE: &[Step] = &[(&[4, 5], &[], 4), (&[6, 7, 8], &[1, 2, 3, 4, 5], 6)];

type Cluster = Sim<Stack<Bully, Centralized>>;

/// Asks any node for the next step until one confirms it, while clients lock.
struct Operator {
    clients: Clients,
    plan: &'static [Step],
    done: usize,
    /// The step that each request was for. Each also sets an address of its own, its number, by which
    /// it can be seen to take effect.
    asked: Vec<usize>,
    declined: BTreeMap<String, Declined>,
    seen: BTreeSet<String>,
    asks_at: Duration,
    last_to_serve: Option<Ticket>,
}

impl Workload<Stack<Bully, Centralized>> for Operator {
    fn act(&mut self, sim: &mut Cluster) -> Duration {
        let node = sim.rng().number(1..=8);
        if let Some(&(add, remove, voter)) = self.plan.get(self.done)
            && self.asks_at <= sim.now()
            && sim.is_awake(node)
        {
            let number = self.asked.len();
            self.asked.push(self.done);
            let change = Change::new().address(voter, &number.to_string());
            let change = add.iter().fold(change, |change, id| change.promote(*id));
            let change = remove.iter().fold(change, |change, id| change.remove(*id));
            sim.trace(format_args!("{node} is asked for change {number}: {change:?}"));
            sim.request(node, views::Request::Change(number as u64, Box::new(change)));
            self.asks_at = sim.now() + sim.rng().span(Duration::ZERO..=LEASE);
        }
        self.clients.act(sim)
    }

    fn observe(&mut self, sim: &mut Cluster, node: NodeId, what: Happening<Event>) -> Result<(), Violation> {
        match &what {
            Happening::Event(Event::Changed(number, Ok(()))) => {
                self.done = self.done.max(self.asked[*number as usize] + 1);
            }
            Happening::Event(Event::Changed(number, Err(why))) if *why != Declined::Unconfirmed => {
                self.declined.insert(number.to_string(), why.clone());
            }
            Happening::Event(Event::Address(_, Some(address))) => drop(self.seen.insert(address.to_string())),
            Happening::Event(Event::Removed) => demand!(!LAST_VOTERS.contains(&node), "{node} was removed"),
            _ => {}
        }
        self.clients.observe(sim, node, what)
    }

    fn may_wipe(&self, _: NodeId) -> bool {
        self.clients.checker().blank().is_empty()
    }

    fn healed(&mut self, sim: &mut Cluster) {
        self.clients.healed(sim);
    }

    fn unfinished(&mut self, sim: &Cluster) -> Option<String> {
        let is_last = |it: &Stack<_, _>| {
            it.view().is_some_and(|view| view.ids().eq(LAST_VOTERS))
                && it.roster().voters() == LAST_VOTERS.into()
        };
        if self.done < self.plan.len() || !LAST_VOTERS.iter().all(|id| sim.protocol(*id).is_some_and(is_last))
        {
            return Some(format!("only {} steps are made; {:?}", self.done, self.declined.values().last()));
        }
        let waiting = self.clients.checker().waiting().filter(|(node, ..)| LAST_VOTERS.contains(node));
        let tickets: Vec<Ticket> = waiting.map(|(_, ticket, _)| ticket).collect();
        let last = *self.last_to_serve.get_or_insert(tickets.iter().copied().max().unwrap_or(Ticket(0)));
        tickets.iter().find(|ticket| **ticket <= last).map(|ticket| format!("{ticket:?} is not served"))
    }
}

/// Nodes 1 to 3 are the founders, and the others join through `contacts`.
fn spawn(id: NodeId, contacts: [NodeId; 2]) -> Stack<Bully, Centralized> {
    let config = if id.0 <= 3 { Config::new([1, 2, 3].map(NodeId)) } else { Config::joining(contacts) };
    Views::new(config, Bully::new(), Locks::new(Centralized::new(), locks::Config::default()))
}

fn run(seed: u64) -> Result<(), Violation> {
    let mut rng = Rng::new(!seed);
    let plan = rng.pick(&[ONE_BY_ONE, ALL_AT_ONCE]);
    // One founder, for the start, and one node that stays, in case of a late wipe.
    let mut contacts = move |id: NodeId| [rng.number(1..=3), if id.0 == 6 { 7 } else { 6 }].map(NodeId);
    let mut sim = Sim::new(seed, 1..=8, move |id| spawn(id, contacts(id)));
    let mut operator = Operator {
        clients: Clients::new(8, LEASE),
        plan,
        done: 0,
        asked: Vec::new(),
        declined: BTreeMap::new(),
        seen: BTreeSet::new(),
        asks_at: Duration::ZERO,
        last_to_serve: None,
    };
    let mut faults = Faults::all(LEASE);
    faults.patience = 40 * LEASE;
    torture(&mut sim, &mut operator, &faults)?;
    let untrue = operator.declined.iter().find(|(number, _)| operator.seen.contains(*number));
    demand!(untrue.is_none(), "a change was declined and yet made: {untrue:?}");
    Ok(())
}

#[test]
fn three_voters_become_five_and_then_three_others() {
    seeds(10, run);
}

/// Node 4 is promoted and then removed again before the node that asked has seen a settled view.
#[test]
fn a_change_that_was_made_and_undone_is_not_said_to_be_declined() {
    let mut sim = Sim::new(1, 1..=4, |id| spawn(id, [NodeId(1); 2]));
    let change = |number, change| views::Request::Change(number, Box::new(change));
    let voters_at =
        |sim: &Cluster, id: u64| sim.protocol(id).unwrap().roster().settled_voters().map(BTreeSet::len);
    sim.start_all();
    sim.run_for(3 * LEASE);
    sim.request(1, change(1, Change::new().promote(4)));
    while voters_at(&sim, 1) != Some(4) {
        assert!(sim.step(10 * LEASE));
    }
    sim.partition([1]);
    sim.run_for(3 * LEASE);
    sim.request(2, change(2, Change::new().remove(4)));
    sim.run_for(2 * LEASE);
    assert_eq!(voters_at(&sim, 2), Some(3));
    sim.heal();
    sim.run_for(3 * LEASE);
    let outcomes = std::iter::from_fn(|| sim.next_happening()).filter_map(|(_, it)| match it {
        Happening::Event(Event::Changed(number, outcome)) => Some((number, outcome)),
        _ => None,
    });
    assert_eq!(outcomes.collect::<Vec<_>>(), [(2, Ok(())), (1, Err(Declined::Unconfirmed))]);
}
