//! Random transactions over up to three stores, with checkpoints and power cuts, judged by the history
//! checker. One thread interleaves them, and polls a client only once it has been woken, so a lost
//! wake-up shows as a hang.

mod client;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::task::Poll;

use entente_io::MemoryStorage;
use entente_sim::history::{Anomaly, AnomalyKind, History, Outcome};
use entente_txn::internal::{StoreSteps, with_origin};
use entente_txn::{Concurrency, Conflict, Error, Operations, Policy, Reason};
use fastrand::Rng;

use self::client::{Client, Part};
use crate::support::{Flag, PumpedStore, SCHEDULERS, builder, member, seeds, setups};

/// A store and a key in it.
type Place = (usize, u8);

/// Ways to break the rules, which the checker must notice.
#[derive(Clone, Copy, PartialEq)]
enum Weakness {
    None,
    /// The scheduler doesn't hear of reads, as under read committed.
    UnguardedReads,
    /// It hears of the rows that a scan found but not of its range, as under repeatable read.
    UnguardedRanges,
    /// A branch that only read lets go without waiting for the writers' votes.
    EarlyReadOnlyVote,
}

struct Site {
    storage: MemoryStorage,
    store: PumpedStore,
}

struct World {
    rng: Rng,
    setup: (Concurrency, Policy),
    weakness: Weakness,
    sites: Vec<Site>,
    clients: Vec<Client>,
    history: History<Place>,
    /// How many increments of each key are known to have committed, and how many may have.
    counts: BTreeMap<Place, (u64, u64)>,
    values: u64,
    commits: u64,
}

fn number(bytes: Vec<u8>) -> u64 {
    u64::from_le_bytes(bytes.try_into().unwrap())
}

impl World {
    fn open(&mut self, node: usize, storage: MemoryStorage) -> Site {
        let builder = with_origin(
            builder(self.setup.0).deadlock_policy(self.setup.1),
            member(node as u64, self.rng.u64(..)),
        );
        let store =
            PumpedStore::open(builder.escalate_after(5).checkpoint_slack(200), storage.clone()).unwrap();
        Site { storage, store }
    }

    fn end(&mut self, client: Client, outcome: Outcome) {
        for place in client.counted.into_iter().filter(|_| outcome != Outcome::Aborted) {
            let count = self.counts.entry(place).or_default();
            *count = (count.0 + u64::from(outcome == Outcome::Committed), count.1 + 1);
        }
        for &site in client.parts.keys() {
            self.sites[site].store.abort_prepared(client.attempt.id);
        }
        self.history.add(client.record, outcome);
        self.commits += u64::from(outcome == Outcome::Committed);
        if self.commits < 60 {
            let next = self.client((outcome == Outcome::Aborted).then_some(client.attempt));
            self.clients.push(next);
        }
    }

    fn advance(&mut self, at: usize) {
        let mut client = self.clients.swap_remove(at);
        match client.flag.clone().poll(|cx| self.step(cx, &mut client)) {
            Poll::Ready(Ok(true)) => self.end(client, Outcome::Committed),
            Poll::Ready(Err(Error::Conflict(conflict))) => {
                if let Conflict::TooOld { time } = *conflict {
                    self.sites.iter().for_each(|site| site.store.observe(time));
                }
                self.end(client, Outcome::Aborted);
            }
            Poll::Ready(Err(error)) => panic!("{error}"),
            _ => self.clients.push(client),
        }
    }

    fn cut_power(&mut self, site: usize) {
        self.sites[site].storage.power_cut();
        self.sites[site] = self.open(site, self.sites[site].storage.clone());
        let store = self.sites[site].store.deref().clone();
        let mut in_doubt: BTreeSet<_> = store.prepared().iter().map(|prepared| prepared.attempt.id).collect();
        for mut client in std::mem::take(&mut self.clients) {
            let id = client.attempt.id;
            match client.parts.get_mut(&site) {
                Some(Part::Open(_)) => {
                    let outcome =
                        if client.one_phase == Some(true) { Outcome::Unknown } else { Outcome::Aborted };
                    self.end(client, outcome);
                    continue;
                }
                Some(Part::Prepared) => assert!(in_doubt.remove(&id), "{id} voted, and is gone"),
                Some(part @ Part::Committing(_)) => {
                    *part = if in_doubt.remove(&id) { Part::Prepared } else { Part::Committed };
                    client.flag = Flag::new();
                }
                Some(Part::Committed) => assert!(!in_doubt.contains(&id), "{id} is in doubt again"),
                None => {}
            }
            self.clients.push(client);
        }
        in_doubt.into_iter().for_each(|id| drop(store.abort_prepared(id)));
    }

    /// Nobody can move. Only locking with detection can come to that, and the waits must show why.
    fn break_deadlock(&mut self) {
        let mut waits = BTreeMap::new();
        for (at, site) in self.sites.iter().enumerate() {
            waits.extend(site.store.waits().into_iter().map(|wait| (wait.waiter, (at, wait))));
        }
        assert!(
            matches!(self.setup, (Concurrency::Locking, Policy::Detect(_))) && self.sites.len() > 1,
            "{waits:#?}"
        );
        let mut waiter = *waits.keys().next().expect("somebody waits");
        for _ in 0..waits.len() {
            waiter = *waits[&waiter]
                .1
                .blockers
                .iter()
                .find(|blocker| waits.contains_key(blocker))
                .expect("a cycle");
        }
        let (site, wait) = &waits[&waiter];
        let reason = Reason::Busy { behind: wait.blockers[0].to_string(), resource: wait.resource.clone() };
        assert!(self.sites[*site].store.abort_waiter(wait.number, reason));
    }
}

fn run(seed: u64, setup: (Concurrency, Policy), weakness: Weakness) -> Result<(), Anomaly> {
    println!("ENTENTE_SEED={seed} under {setup:?}");
    let (sites, clients, history, counts) = Default::default();
    let mut world = World {
        rng: Rng::with_seed(seed),
        setup,
        weakness,
        sites,
        clients,
        history,
        counts,
        values: 0,
        commits: 0,
    };
    world.sites = (0..=seed as usize % 3).map(|node| world.open(node, MemoryStorage::new())).collect();
    world.clients = (0..world.rng.usize(2..8)).map(|_| world.client(None)).collect();
    for steps in 0.. {
        assert!(steps < 1_000_000, "no progress");
        let woken: Vec<usize> =
            (0..world.clients.len()).filter(|&at| world.clients[at].flag.is_woken()).collect();
        let site = world.rng.usize(..world.sites.len());
        match world.rng.u32(..300) {
            _ if world.clients.is_empty() => break,
            0 => world.cut_power(site),
            1 => world.sites[site].store.begin_checkpoint(),
            40.. if !woken.is_empty() => {
                let at = woken[world.rng.usize(..woken.len())];
                world.advance(at);
            }
            _ if woken.is_empty() && !world.sites.iter().any(|site| site.store.needs_pump()) => {
                world.break_deadlock()
            }
            _ => world.sites[site].store.pump().unwrap(),
        }
    }
    world.history.check()?;
    for (&(site, key), &(least, most)) in world.counts.iter().filter(|_| weakness == Weakness::None) {
        let count = world.sites[site]
            .store
            .read(|txn| txn.get("t", [key]))
            .unwrap()
            .map_or(0, |value| number(value) & 0xFFFF);
        assert!(
            (least..=most).contains(&count),
            "{key} on {site} was counted to {count}, not {least}..={most}"
        );
    }
    Ok(())
}

#[test]
fn random_histories_are_serializable() {
    seeds(100, |seed| {
        for setup in setups() {
            run(seed, setup, Weakness::None).unwrap_or_else(|anomaly| panic!("{anomaly}"));
        }
    });
}

/// The anomalies found on the first store alone, or on two.
fn found(concurrency: Concurrency, weakness: Weakness, stores: u64) -> BTreeSet<AnomalyKind> {
    let runs = (0..40).map(|seed| run(3 * seed + stores - 1, (concurrency, Policy::default()), weakness));
    runs.filter_map(|result| Some(result.err()?.kind)).collect()
}

#[test]
fn the_checker_catches_weakened_schedulers() {
    for concurrency in &SCHEDULERS[..2] {
        assert!(found(*concurrency, Weakness::UnguardedReads, 1).contains(&AnomalyKind::P4));
        assert!(found(*concurrency, Weakness::UnguardedRanges, 1).contains(&AnomalyKind::G2));
    }
    assert!(!found(Concurrency::Timestamp, Weakness::UnguardedReads, 1).is_empty());
    assert!(found(Concurrency::Optimistic, Weakness::EarlyReadOnlyVote, 2).contains(&AnomalyKind::G2Item));
}
