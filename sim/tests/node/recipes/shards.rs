//! Each shard has one holder at a time and rising tokens, and those of two counts are never held together. In the end
//! they are spread evenly and stay put, though some holders never hand one over.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};
use std::time::Duration;

use entente::mutex_algos::Mode;
use entente::{Error, FencingToken, Node, NodeId, Shard};
use entente_sim::{Violation, demand, now, rng, sleep, timeout};

use super::unless_faulty;
use crate::plan::LEASE;
use crate::scenario::Scenario;
use crate::workload::Held;

const COUNT: u32 = 13;

#[derive(Default)]
pub(super) struct Shards {
    /// Each shard that a task has, with its node and the count that it was asked for under.
    held: RefCell<Vec<(NodeId, u32, Weak<Shard>)>>,
}

impl Shards {
    pub(super) async fn take_part(&self, scenario: &Rc<Scenario>, node: &Node) {
        loop {
            let (count, stay) = match rng().number(0..=5) {
                _ if now() > scenario.heals_at.get() => (COUNT, Duration::MAX),
                0 => (COUNT + 1, LEASE),
                1 => (COUNT, rng().span(Duration::ZERO..=5 * LEASE)),
                _ => (COUNT, Duration::MAX),
            };
            let mut shards = node.shards("jobs", count).unwrap().hand_over_within(LEASE / 2);
            let work = async {
                loop {
                    match shards.wait_async().await {
                        Ok(shard) => self.work_on(scenario, node, count, Rc::new(shard)),
                        Err(error) => break error,
                    }
                }
            };
            match timeout(stay, work).await {
                Err(_) => shards.leave_async().await,
                Ok(Error::ShardCount { .. }) => sleep(rng().span(LEASE / 10..=LEASE)).await,
                Ok(error) => return unless_faulty(scenario, node, Err(error)).unwrap_or(()),
            }
        }
    }

    fn work_on(&self, scenario: &Rc<Scenario>, node: &Node, count: u32, shard: Rc<Shard>) {
        if let Some((other, theirs, _)) =
            self.valid().into_iter().find(|(_, theirs, _)| *theirs != count && shard.is_valid())
        {
            let clash =
                format!("node {} has one of {count} shards, and node {other} one of {theirs}", node.id());
            scenario.cluster.fail(Violation::new(clash));
        }
        self.held.borrow_mut().push((node.id(), count, Rc::downgrade(&shard)));
        let shared = scenario.clone();
        scenario.cluster.spawn(node.id(), async move |node| {
            let (asked, lost) = (shard.wait_for_hand_over_async(), shard.lost());
            let what = (&*format!("shard {}", shard.index()), Mode::EXCLUSIVE, shard.token());
            let _held = Held::new(&shared, &node, what, move || shard.remaining());
            asked.await;
            match rng().number(0..=3) {
                0 => lost.await,
                _ => sleep(rng().span(Duration::ZERO..=LEASE / 10)).await,
            }
        });
    }

    fn valid(&self) -> Vec<(NodeId, u32, Rc<Shard>)> {
        self.held.borrow_mut().retain(|(.., shard)| shard.upgrade().is_some_and(|shard| shard.is_valid()));
        self.held
            .borrow()
            .iter()
            .filter_map(|(node, count, it)| Some((*node, *count, it.upgrade()?)))
            .collect()
    }

    fn tokens(&self) -> BTreeMap<u32, FencingToken> {
        self.valid().iter().map(|(.., shard)| (shard.index(), shard.token())).collect()
    }

    pub(super) async fn demand_an_even_spread(&self, scenario: &Scenario) -> Result<(), Violation> {
        // A process that took part for only a while may have just begun that.
        sleep(10 * LEASE).await;
        let unevenness = || {
            let (valid, lockers) = (self.valid(), scenario.lockers());
            let of =
                |id| valid.iter().filter(|(node, ..)| scenario.cluster.machine_of(*node) == Some(id)).count();
            let (sizes, least) =
                (Vec::from_iter(lockers.into_iter().map(of)), COUNT as usize / scenario.lockers().len());
            let is_even = sizes.iter().all(|size| (least..=least + 1).contains(size));
            (!is_even || !self.tokens().into_keys().eq(0..COUNT))
                .then(|| format!("the nodes have {sizes:?} shards"))
        };
        scenario.until(unevenness).await?;
        let settled = self.tokens();
        sleep(3 * LEASE).await;
        demand!(
            self.tokens() == settled,
            "shards moved for no reason, from {settled:?} to {:?}",
            self.tokens()
        );
        Ok(())
    }
}
