//! Shards, spread evenly over whoever takes part.
//!
//! Each shard is a lock. Each process shows which it holds in a topic (`claim.rs`), works out from the others' claims
//! which it should hold (`plan.rs`), and has a task that takes and hands over locks until it does (`task.rs`).

mod claim;
mod plan;
mod task;

use std::collections::BTreeMap;
use std::fmt;
use std::future::poll_fn;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::Stream;

use self::claim::Claim;
use super::{check_name, no_task, unless};
use crate::protocol::runtime::TaskKind;
use crate::protocol::wait::{After, Watch, Watcher};
use crate::{Error, Guard, Holder, Node, NodeId, block_on};

/// This process's part in a set of shards. [`wait`](Self::wait) gives each shard that it is to work on, and so does
/// the [`Stream`], which ends after an error.
///
/// Dropping it leaves: each shard that it holds is asked to be handed over.
///
/// ```no_run
/// # let cluster = entente::Node::local_cluster(1)?;
/// # let (node, work) = (&cluster[0], |_: u32, _: entente::FencingToken| std::thread::yield_now());
/// let mut shards = node.shards("mailboxes", 16)?;
/// while let Ok(shard) = shards.wait() {
///     std::thread::spawn(move || {
///         while !shard.should_hand_over() {
///             work(shard.index(), shard.token());
///         }
///     });
/// }
/// # Ok::<(), entente::Error>(())
/// ```
#[must_use = "dropping it leaves"]
pub struct Shards {
    node: Node,
    state: Arc<Watch<State>>,
    changes: Watcher<State>,
    has_failed: bool,
}

/// What a [`Shards`] shares with its task.
struct State {
    hand_over_time: Duration,
    /// The shards that the user is yet to be given.
    granted: BTreeMap<u32, Held>,
    /// Those who take part, when the task last looked.
    takers: Vec<Holder>,
    is_leaving: bool,
    /// Why the task has ended, if it has.
    ended: Option<Error>,
}

/// A shard's guard, and whether it has been asked to be handed over.
type Held = (Arc<Guard>, Arc<Watch<bool>>);

/// One shard. It is a [`Guard`], and dropping it hands it over.
///
/// If it is dropped unasked, it is dealt out again with a higher token, usually to this process.
#[derive(Debug)]
#[must_use = "dropping a shard gives it up"]
pub struct Shard {
    index: u32,
    guard: Arc<Guard>,
    is_asked_for: Arc<Watch<bool>>,
    /// It keeps the node running. It is taken only by `drop`.
    node: Option<Node>,
}

impl Node {
    /// Takes part in the `count` shards called `name`, from now on. It doesn't wait, and needs no store.
    pub fn shards(&self, name: &str, count: u32) -> Result<Shards, Error> {
        check_name(name)?;
        if !(1..=Shards::MAX_COUNT).contains(&count) {
            let why = format!("there must be from 1 to {} shards, and not {count}", Shards::MAX_COUNT);
            return Err(Error::Invalid(why));
        }
        let (hand_over_time, granted, takers) = (Shards::DEFAULT_HAND_OVER_TIME, BTreeMap::new(), Vec::new());
        let state =
            Arc::new(Watch::new(State { hand_over_time, granted, takers, is_leaving: false, ended: None }));
        let task = task::Task::new(self.weak_clone(), name, count, state.clone());
        self.runtime().spawn(TaskKind::Quick, task.run()).map_err(no_task)?;
        Ok(Shards { node: self.clone(), changes: Watcher::new(state.clone()), state, has_failed: false })
    }
}

impl Shards {
    /// The most shards that one set may have.
    pub const MAX_COUNT: u32 = 8192;
    /// The time to [hand a shard over](Self::hand_over_within), unless another is set.
    pub const DEFAULT_HAND_OVER_TIME: Duration = Duration::from_secs(10);

    /// Sets how long this process may keep a shard once it has been asked to hand it over. Then its guard is lost.
    pub fn hand_over_within(self, time: Duration) -> Self {
        self.state.update(&mut After::new(), |state| state.hand_over_time = time);
        self
    }

    /// Blocks until this process has been given another shard. A shard is held from before it is returned, so keep
    /// calling this.
    ///
    /// It waits through any fault. It fails with [`Error::ShardCount`] if the others have another count, after two
    /// leases.
    pub fn wait(&mut self) -> Result<Shard, Error> {
        block_on(self.wait_async())
    }

    /// [`wait`](Self::wait) as a future. Dropping it loses nothing.
    pub async fn wait_async(&mut self) -> Result<Shard, Error> {
        poll_fn(|cx| self.poll(cx)).await
    }

    fn poll(&mut self, cx: &Context<'_>) -> Poll<Result<Shard, Error>> {
        loop {
            let news = |state: &State| {
                state.ended.clone().map(Err).or((!state.granted.is_empty()).then_some(Ok(())))
            };
            ready!(self.changes.poll(cx, news))?;
            let granted = self.state.update(&mut After::new(), |state| state.granted.pop_first());
            if let Some((index, (guard, is_asked_for))) = granted.filter(|(_, (guard, _))| guard.is_valid()) {
                return Poll::Ready(Ok(Shard { index, guard, is_asked_for, node: Some(self.node.clone()) }));
            }
        }
    }

    /// The shards that each node holds, as far as this one has heard.
    pub fn holders(&self) -> BTreeMap<NodeId, Vec<u32>> {
        let mut holders = BTreeMap::<_, Vec<_>>::new();
        for taker in self.state.read(|state| state.takers.clone()) {
            holders
                .entry(taker.node())
                .or_default()
                .extend(Claim::parse(taker.value()).into_iter().flat_map(|it| it.held));
        }
        holders
    }

    /// Leaves, as dropping does, and blocks until every shard has been handed over or its time for that is up.
    pub fn leave(self) {
        block_on(self.leave_async());
    }

    /// [`leave`](Self::leave) as a future.
    pub async fn leave_async(self) {
        self.state.update(&mut After::new(), |state| state.is_leaving = true);
        self.state.until(|state| state.ended.as_ref().map(drop)).await;
    }
}

impl Stream for Shards {
    type Item = Result<Shard, Error>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.has_failed {
            return Poll::Ready(None);
        }
        self.poll(cx).map(|item| Some(item.inspect_err(|_| self.has_failed = true)))
    }
}

impl Drop for Shards {
    fn drop(&mut self) {
        self.state.update(&mut After::new(), |state| state.is_leaving = true);
    }
}

impl fmt::Debug for Shards {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Shards").finish_non_exhaustive()
    }
}

impl Shard {
    /// Which shard it is, counted from 0.
    pub fn index(&self) -> u32 {
        self.index
    }

    /// Whether it is time to finish the work in hand and drop it: it has been asked for, or it is lost.
    pub fn should_hand_over(&self) -> bool {
        self.is_asked_for.get() || !self.guard.is_valid()
    }

    /// Blocks until it [should be handed over](Self::should_hand_over).
    pub fn wait_for_hand_over(&self) {
        block_on(self.wait_for_hand_over_async());
    }

    /// [`wait_for_hand_over`](Self::wait_for_hand_over) as a future. It doesn't borrow the shard.
    pub fn wait_for_hand_over_async(&self) -> impl Future<Output = ()> + Send + use<> {
        let asked = unless(self.guard.lost(), self.is_asked_for.until(|is_asked| is_asked.then_some(())));
        async { _ = asked.await }
    }
}

impl Drop for Shard {
    fn drop(&mut self) {
        self.guard.end();
        self.node.take().into_iter().for_each(Node::drop_without_waiting);
    }
}

impl Deref for Shard {
    type Target = Guard;

    fn deref(&self) -> &Guard {
        &self.guard
    }
}
