//! A range of a typed table, kept in memory.
//!
//! A task reads the range, and then applies each change that a watch from that revision gives. Whenever the watch can't
//! go on, the task reads the range again. Readers get a persistent map, so a change costs no copy of the rest.

use std::borrow::Borrow;
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::Stream;
use rpds::RedBlackTreeMapSync;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{no_task, unless};
use crate::protocol::runtime::TaskKind;
use crate::protocol::wait::{After, Reply, Watch, Watcher, oneshot};
use crate::replica::WatchError;
use crate::txn::{self, KeyBounds, KeyRange, OrderedKey};
use crate::{Error, Node, Operations, Table, block_on};

/// The rows of a range as they were at one revision. Clones are cheap, and it never changes.
pub struct Snapshot<K, V> {
    revision: u64,
    rows: RedBlackTreeMapSync<K, V>,
}

/// A range of the replicated store, read from memory. Clones are cheap and share it.
///
/// It always shows a state that the store has had, and an older one than before only after a restore. It lags by
/// about a round trip, or for as long as its node is cut off. Each clone is also a [`Stream`] of its
/// [changes](Self::changed).
///
/// ```
/// # let cluster = entente::Node::local_cluster_with(2, entente::Builder::replicated)?;
/// const LIMITS: entente::Table<String, u32> = entente::Table::new("limits");
///
/// let mut limits = cluster[0].mirror(LIMITS, ..)?;
/// cluster[1].replica()?.transact(|txn| LIMITS.put(txn, "uploads", &8))?;
/// while limits.changed()?.is_empty() {}
/// assert_eq!(limits.snapshot()?.get("uploads"), Some(&8));
/// # Ok::<(), entente::Error>(())
/// ```
pub struct Mirror<K, V> {
    shared: Arc<Shared<K, V>>,
    changes: Watcher<State<K, V>>,
    /// The number of the update that [`changed`](Self::changed) last returned.
    seen: u64,
    has_ended: bool,
}

struct Shared<K, V> {
    table: String,
    state: Arc<Watch<State<K, V>>>,
    /// The task ends when this is dropped.
    _alive: Reply<()>,
    _running: Node,
}

/// The task that keeps a mirror up to date.
struct Follower<K, V> {
    table: String,
    range: KeyRange,
    state: Arc<Watch<State<K, V>>>,
}

type Shown<K, V> = Result<Snapshot<K, V>, Error>;

struct State<K, V> {
    reconnect: Option<Arc<dyn Fn() -> Result<Node, Error> + Send + Sync>>,
    /// Whether the task has ended, which makes `latest` the error that says why.
    has_ended: bool,
    updates: u64,
    latest: Option<Shown<K, V>>,
}

impl Node {
    /// Keeps a range of a table of the [replicated store](Self::replica) in memory. It blocks until it has read the
    /// range once, and fails if that does.
    pub fn mirror<K, V, Q>(
        &self,
        table: Table<'_, K, V>,
        range: impl KeyBounds<K, Q>,
    ) -> Result<Mirror<K, V>, Error>
    where
        K: OrderedKey + Ord + Send + Sync + 'static,
        V: Serialize + DeserializeOwned + Send + Sync + 'static,
    {
        block_on(self.mirror_async(table, range))
    }

    /// [`mirror`](Self::mirror) as a future.
    pub async fn mirror_async<K, V, Q>(
        &self,
        table: Table<'_, K, V>,
        range: impl KeyBounds<K, Q>,
    ) -> Result<Mirror<K, V>, Error>
    where
        K: OrderedKey + Ord + Send + Sync + 'static,
        V: Serialize + DeserializeOwned + Send + Sync + 'static,
    {
        let state =
            Arc::new(Watch::new(State { reconnect: None, has_ended: false, updates: 0, latest: None }));
        let (table, (alive, dropped), node) = (String::from(table.name()), oneshot(), self.weak_clone());
        let follower = Follower { table: table.clone(), range: range.key_range(), state: state.clone() };
        // It runs the user's `Deserialize`, and may have a large range to read.
        let follow = async move { _ = unless(dropped, follower.follow(node)).await };
        self.runtime().spawn(TaskKind::Blocking, follow).map_err(no_task)?;
        let shared = Arc::new(Shared { table, state: state.clone(), _alive: alive, _running: self.clone() });
        let mirror = Mirror { shared, changes: Watcher::new(state.clone()), seen: 0, has_ended: false };
        state.until(|state| state.latest.clone()).await.map(|_| mirror)
    }
}

impl<K, V> Mirror<K, V>
where
    K: OrderedKey + Ord + Send + Sync + 'static,
    V: Serialize + DeserializeOwned + Send + Sync + 'static,
{
    /// Has it go on through a node from `start` whenever the one in use stops, other than by a shutdown. It calls `start` once
    /// in a lease until that succeeds, and shows its last state meanwhile.
    ///
    /// A client stops when its cluster is restored from a backup. With this the mirror then shows the restored rows.
    #[must_use]
    pub fn reconnect_with(self, start: impl Fn() -> Result<Node, Error> + Send + Sync + 'static) -> Self {
        drop(self.shared.state.update(&mut After::new(), |state| state.reconnect.replace(Arc::new(start))));
        self
    }

    /// The latest state. It doesn't wait.
    ///
    /// It fails if the node has stopped, and for as long as a row of the range doesn't fit the table's types.
    pub fn snapshot(&self) -> Result<Snapshot<K, V>, Error> {
        self.shared.state.read(|state| state.latest.clone()).expect("a mirror is returned once it has read")
    }

    /// Blocks until there is a later state than this last returned, and returns it. The first call returns at once. One
    /// that falls behind skips to the present.
    pub fn changed(&mut self) -> Result<Snapshot<K, V>, Error> {
        block_on(self.changed_async())
    }

    /// [`changed`](Self::changed) as a future. Dropping it loses nothing.
    pub async fn changed_async(&mut self) -> Result<Snapshot<K, V>, Error> {
        poll_fn(|cx| self.poll_changed(cx)).await.0
    }

    /// Gives the next state, and whether it is the last.
    fn poll_changed(&mut self, cx: &Context<'_>) -> Poll<(Shown<K, V>, bool)> {
        let news = |state: &State<K, V>| {
            let latest = state.latest.clone().filter(|_| state.updates > self.seen || state.has_ended);
            latest.map(|latest| (state.updates, latest, state.has_ended))
        };
        let (updates, latest, is_last) = ready!(self.changes.poll(cx, news));
        self.seen = updates;
        Poll::Ready((latest, is_last))
    }
}

impl<K, V> Follower<K, V> {
    /// Updates the mirror, unless it has ended.
    fn show(&self, latest: Shown<K, V>, is_last: bool) {
        let replaced = self.state.update(&mut After::new(), |state| {
            (!state.has_ended).then(|| {
                (state.updates, state.has_ended) = (state.updates + 1, is_last);
                state.latest.replace(latest)
            })
        });
        drop(replaced);
    }
}

impl<K, V> Drop for Follower<K, V> {
    fn drop(&mut self) {
        self.show(
            Err(Error::Failed("the task that keeps a mirror has panicked, or never started".into())),
            true,
        );
    }
}

impl<K: OrderedKey + Ord, V: Serialize + DeserializeOwned> Follower<K, V> {
    async fn follow(&self, mut node: Node) {
        loop {
            let ended = self.read_and_watch(&node).await;
            let (has_read, reconnect) =
                self.state.read(|state| (state.latest.is_some(), state.reconnect.clone()));
            match (ended, reconnect) {
                (Ok(()) | Err(WatchError::Compacted { .. }), _) => {}
                (Err(WatchError::Stopped(txn::Error::Unavailable(_) | txn::Error::TimedOut)), _)
                    if has_read => {}
                (Err(error), Some(start)) if !matches!(node.readiness(), Err(Error::ShutDown)) => {
                    tracing::warn!(table = ?self.table, "a mirror needs another node: {error}");
                    node.runtime().sleep(node.lease()).await;
                    match start() {
                        Ok(new) => std::mem::replace(&mut node, new).drop_without_waiting(),
                        Err(error) => tracing::warn!(table = ?self.table, "that node didn't start: {error}"),
                    }
                    continue;
                }
                (Err(error), _) => return self.show(Err(error.into()), true),
            }
            node.runtime().sleep(node.lease() / 10).await;
        }
    }

    /// Reads the range, and follows it until it has to be read again.
    async fn read_and_watch(&self, node: &Node) -> Result<(), WatchError> {
        let Self { table: name, range, .. } = self;
        let (store, table) = (node.replica()?, Table::<K, V>::new(name));
        let read = store.read_async(async |txn| {
            Ok::<_, txn::Error>((txn.scan_async(name, range.clone()).await?, txn.revision_async().await?))
        });
        let (rows, mut revision) = read.await?;
        let mut watch = store.watch(name, range.clone(), revision)?;
        let mut writes = Vec::from_iter(rows.into_iter().map(|(key, value)| (key, Some(value))));
        let mut rows = RedBlackTreeMapSync::new_sync();
        loop {
            let typed = match table.decode_writes(&writes) {
                Ok(typed) => typed,
                Err(unreadable) => {
                    self.show(Err(unreadable.into()), false);
                    return watch.wait_async().await.map(drop);
                }
            };
            for (key, value) in typed {
                match value {
                    Some(value) => rows.insert_mut(key, value),
                    None => _ = rows.remove_mut(&key),
                }
            }
            writes.clear();
            self.show(Ok(Snapshot { revision, rows: rows.clone() }), false);
            let change = watch.wait_async().await?;
            (revision, writes) = (change.revision, change.writes);
        }
    }
}

impl<K, V> Stream for Mirror<K, V>
where
    K: OrderedKey + Ord + Send + Sync + 'static,
    V: Serialize + DeserializeOwned + Send + Sync + 'static,
{
    type Item = Result<Snapshot<K, V>, Error>;

    /// It ends once it has given the error of a node that has stopped.
    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.has_ended {
            return Poll::Ready(None);
        }
        let (latest, is_last) = ready!(self.poll_changed(cx));
        self.has_ended = is_last;
        Poll::Ready(Some(latest))
    }
}

impl<K, V> Clone for Mirror<K, V> {
    fn clone(&self) -> Self {
        let changes = Watcher::new(self.shared.state.clone());
        Self { shared: self.shared.clone(), changes, seen: 0, has_ended: false }
    }
}

impl<K, V> fmt::Debug for Mirror<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Mirror").field(&self.shared.table).finish()
    }
}

impl<K: Ord, V> Snapshot<K, V> {
    /// The store's revision when the range was like this.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// The value of a key.
    pub fn get<Q: Ord + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        self.rows.get(key)
    }

    /// The rows, in the order of their keys.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&K, &V)> + ExactSizeIterator {
        self.rows.iter()
    }

    /// The number of rows.
    pub fn len(&self) -> usize {
        self.rows.size()
    }

    /// Whether there are no rows.
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }
}

impl<K: Ord, V> Clone for Snapshot<K, V> {
    fn clone(&self) -> Self {
        Self { revision: self.revision, rows: self.rows.clone() }
    }
}

impl<K: Ord + fmt::Debug, V: fmt::Debug> fmt::Debug for Snapshot<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}
