//! The task that takes part in a set of shards for one process.

use std::collections::{BTreeMap, BTreeSet};
use std::future::{pending, poll_fn};
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::task::Poll;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};

use super::State;
use super::claim::{Claim, Stage};
use super::plan::plan;
use crate::protocol::runtime::Sleep;
use crate::protocol::wait::{After, Watch};
use crate::recipes::unless;
use crate::{Error, Guard, Holder, Node, Topic, TopicObserver};

/// A newcomer takes no shards from others until it has lived for this many leases. So one that crashes again and again
/// moves none, and one that has restarted waits until its last run is gone.
const WARM_UP: u32 = 2;
/// After each round the task rests this long for each process that takes part. Everyone hears of every change, so
/// without this the work of all together would grow with the cube of their number.
const REST: Duration = Duration::from_micros(400);

pub(super) struct Task {
    node: Node,
    topic: Topic,
    name: String,
    count: u32,
    state: Arc<Watch<State>>,
}

/// What has become of one shard.
enum Event {
    /// Its lock was granted, or with `None` is no longer asked for.
    Granted(Option<Result<Guard, Error>>),
    Released,
}

/// Takes a shard from the user when it is dropped, so that none outlasts this process's place in the topic.
struct Lent<'a>(&'a Task, u32, Weak<Guard>);

impl Drop for Lent<'_> {
    fn drop(&mut self) {
        self.2.upgrade().inspect(|guard| guard.end());
        drop(self.0.state.update(&mut After::new(), |state| state.granted.remove(&self.1)));
    }
}

impl Task {
    pub(super) fn new(node: Node, name: &str, count: u32, state: Arc<Watch<State>>) -> Self {
        Self { topic: node.topic(&format!("entente/shards/{name}")), node, name: name.into(), count, state }
    }

    pub(super) async fn run(self) {
        let mut has_disagreed = false;
        let ended = loop {
            let outcome = match unless(self.leaving(), self.enter()).await {
                None => break Error::ShutDown,
                Some(Ok((place, observer, takers))) => {
                    has_disagreed = false;
                    self.take_part(&place, observer, takers).await
                }
                Some(Err(error)) => Err(error),
            };
            match outcome {
                // It has left, or its lease has ended and with it every shard.
                Ok(()) | Err(Error::Lost { .. }) => {}
                Err(Error::TooManyClients) => self.node.runtime().sleep(self.node.lease()).await,
                // The other may have died just before this process began. It waits for that with no place in the topic,
                // where it would hold up those whose count has won.
                Err(Error::ShardCount { .. }) if !has_disagreed => {
                    has_disagreed = true;
                    unless(self.leaving(), self.node.runtime().sleep(WARM_UP * self.node.lease())).await;
                }
                Err(error) => break error,
            }
        };
        self.state.update(&mut After::new(), |state| (state.ended, state.takers) = (Some(ended), Vec::new()));
    }

    fn leaving(&self) -> impl Future<Output = ()> + use<> {
        self.state.until(|state| state.is_leaving.then_some(()))
    }

    fn claim(&self, stage: Stage, held: &BTreeSet<u32>) -> Claim {
        Claim { count: self.count, stage, held: held.iter().copied().collect() }
    }

    /// Takes a place in the topic, and waits until this process may have shards.
    ///
    /// Shards of two counts cover the same work, and must never be held together. Each process shows its count before
    /// it looks at the others', so of any two at least one sees the other.
    async fn enter(&self) -> Result<(Guard, TopicObserver, Vec<Holder>), Error> {
        let (runtime, mut observer) = (self.node.runtime(), self.topic.observe()?);
        let claim = self.claim(Stage::Entering, &BTreeSet::new()).to_string();
        let place = self.topic.hold_async(&format!("{:016x}", runtime.random()), &claim).await?;
        let (warm_at, mut takers) = (runtime.now() + WARM_UP * self.node.lease(), Vec::new());
        loop {
            let is_warm = runtime.now() >= warm_at;
            if self.may_begin(&place, &takers, is_warm)? {
                return Ok((place, observer, takers));
            }
            let warm = async { if is_warm { pending().await } else { runtime.sleep_until(warm_at).await } };
            let changed = unless(place.lost(), unless(warm, observer.changed_async())).await;
            if let Some(changed) = changed.ok_or_else(|| Error::Lost { name: place.name().into() })? {
                takers = changed?;
                self.state.update(&mut After::new(), |state| state.takers.clone_from(&takers));
                self.rest(&takers).await;
            }
        }
    }

    fn may_begin(&self, place: &Guard, takers: &[Holder], is_warm: bool) -> Result<bool, Error> {
        if !takers.iter().any(|taker| is_place_of(place, taker)) {
            return Ok(false);
        }
        let claims = Vec::from_iter(takers.iter().filter_map(|it| Some((it, Claim::parse(it.value())?))));
        let is_running =
            claims.iter().any(|(_, claim)| claim.count == self.count && claim.stage == Stage::Active);
        let mut rivals = claims.iter().filter(|(_, claim)| claim.count != self.count).peekable();
        // If all are entering, the first one's count wins, and those who have it wait for the others to give up.
        let first = claims.iter().find(|(_, claim)| claim.stage == Stage::Entering).filter(|_| !is_running);
        match rivals.clone().find(|rival| rival.1.stage != Stage::Entering || Some(*rival) == first) {
            Some((taker, claim)) => Err(Error::ShardCount {
                name: self.name.clone(),
                ours: self.count,
                theirs: claim.count,
                node: taker.node(),
            }),
            None if is_running => Ok(is_warm),
            None => Ok(rivals.peek().is_none()),
        }
    }

    /// Holds what the plan says, until this process has left or its place is lost.
    async fn take_part(
        &self,
        place: &Guard,
        mut observer: TopicObserver,
        mut takers: Vec<Holder>,
    ) -> Result<(), Error> {
        // Each shard that is held or asked for, with the flag that asks for it to be given up.
        let mut unwanted = BTreeMap::<u32, Arc<Watch<bool>>>::new();
        let mut events = FuturesUnordered::<BoxFuture<'_, (u32, Event)>>::new();
        let (mut held, mut shown, mut lost) = (BTreeSet::new(), None, place.lost());
        let (mut leaving, mut stage) = (pin!(self.leaving()), Stage::Active);
        while stage == Stage::Active || !unwanted.is_empty() {
            let claim = self.claim(stage, &held);
            let share = self.share(place, &claim, &takers);
            if shown.as_ref() != Some(&claim) {
                self.topic.announce(place, &shown.insert(claim).to_string())?;
            }
            for (_, flag) in unwanted.iter().filter(|(shard, flag)| !share.contains(shard) && !flag.get()) {
                flag.set(true, &mut After::new());
            }
            for shard in share {
                unwanted.entry(shard).or_insert_with(|| {
                    let flag = Arc::new(Watch::new(false));
                    events.push(self.acquire(shard, &flag));
                    flag
                });
            }
            let mut rest = self.rest(&takers).fuse();
            let (mut is_rested, mut has_news) = (false, false);
            poll_fn(|cx| {
                if lost.poll_unpin(cx).is_ready() {
                    return Poll::Ready(Err(Error::Lost { name: place.name().into() }));
                }
                while let Poll::Ready(Some((shard, event))) = events.poll_next_unpin(cx) {
                    has_news = true;
                    match event {
                        // A request outlasts a lease, and so may be granted to a process that has no place.
                        Event::Granted(Some(guard)) if place.is_valid() => {
                            held.insert(shard);
                            events.push(self.lend(shard, guard?, unwanted[&shard].clone()).boxed());
                        }
                        Event::Granted(_) | Event::Released => {
                            _ = (held.remove(&shard), unwanted.remove(&shard))
                        }
                    }
                }
                is_rested |= rest.poll_unpin(cx).is_ready();
                if stage == Stage::Active && leaving.poll_unpin(cx).is_ready() {
                    (stage, has_news) = (Stage::Leaving, true);
                }
                if is_rested && let Poll::Ready(Some(changed)) = observer.poll_next_unpin(cx) {
                    (takers, has_news) = (changed?, true);
                    self.state.update(&mut After::new(), |state| state.takers.clone_from(&takers));
                }
                if is_rested && has_news { Poll::Ready(Ok(())) } else { Poll::Pending }
            })
            .await?;
        }
        Ok(())
    }

    fn rest(&self, takers: &[Holder]) -> Sleep {
        self.node.runtime().sleep(REST * takers.len() as u32)
    }

    /// The shards that this process should hold. It knows its own claim sooner than the topic does.
    fn share(&self, place: &Guard, own: &Claim, takers: &[Holder]) -> BTreeSet<u32> {
        let claim_of = |taker: &Holder| match is_place_of(place, taker) {
            true => Some((true, own.clone())),
            false => Claim::parse(taker.value()).map(|claim| (false, claim)),
        };
        let is_active =
            |(_, claim): &(bool, Claim)| claim.count == self.count && claim.stage == Stage::Active;
        let active = Vec::from_iter(takers.iter().filter_map(claim_of).filter(is_active));
        let plan = plan(self.count, &Vec::from_iter(active.iter().map(|(_, claim)| &claim.held[..])));
        active.iter().zip(plan).filter(|((is_own, _), _)| *is_own).flat_map(|(_, shards)| shards).collect()
    }

    fn acquire(&self, shard: u32, unwanted: &Arc<Watch<bool>>) -> BoxFuture<'static, (u32, Event)> {
        let lock = self.node.lock_async(&format!("{}/{shard}", self.topic.name()));
        unless(unwanted.until(|it| it.then_some(())), lock)
            .map(move |guard| (shard, Event::Granted(guard)))
            .boxed()
    }

    /// Gives a shard to the user, and ends once that has dropped it, has lost it, or has kept it too long.
    async fn lend(&self, shard: u32, guard: Guard, unwanted: Arc<Watch<bool>>) -> (u32, Event) {
        let (mut released, guard) = (guard.lost(), Arc::new(guard));
        let _lent = Lent(self, shard, Arc::downgrade(&guard));
        drop(
            self.state
                .update(&mut After::new(), |state| state.granted.insert(shard, (guard, unwanted.clone()))),
        );
        if unless(&mut released, unwanted.until(|it| it.then_some(()))).await.is_some() {
            let (untaken, time) = self
                .state
                .update(&mut After::new(), |state| (state.granted.remove(&shard), state.hand_over_time));
            drop(untaken);
            if self.node.runtime().timeout(time, released).await.is_none() {
                tracing::warn!(name = ?self.name, shard, "a shard is lost, since it was not handed over in {time:?}");
            }
        }
        (shard, Event::Released)
    }
}

fn is_place_of(place: &Guard, taker: &Holder) -> bool {
    place.name().ends_with(taker.key()) && place.token() == taker.token()
}
