//! Asking the cluster who holds a name and who waits for it.

use std::fmt;
use std::time::Duration;

use entente_core::wait::block_on;
use entente_core::{FencingToken, NodeId};
use entente_mutex_algos::Name;
use serde::{Deserialize, Serialize};

use super::kind::{LockKind, LockName};
use super::survey::{Found, Page, Selection};
use crate::cluster::calls::Call;
use crate::error::Error;
use crate::node::Node;

/// Who holds a name and who waits for it, on any node.
///
/// Each node answers for itself, at a moment of its own. Whoever holds or waits throughout the call is in it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LockState {
    /// What the name stands for.
    pub kind: LockKind,
    /// The name.
    pub name: String,
    /// Those who hold it, in the order of their tokens.
    pub holders: Vec<Claimant>,
    /// Those who wait for it, the longest first.
    pub waiters: Vec<Claimant>,
    /// How many more hold it.
    pub unlisted_holders: usize,
    /// How many more wait for it. A node in the queue that didn't answer counts as one.
    pub unlisted_waiters: usize,
    /// The nodes that may hold it, and didn't answer within a second. One that stays silent loses it with its lease.
    pub silent: Vec<NodeId>,
}

impl LockState {
    /// The most holders, and the most waiters, that are listed. A page of many names may list fewer.
    pub const MAX_LISTED: usize = 1000;

    /// Whether it is known that nobody held it throughout the call. A lock that a node only keeps in its cache is free.
    pub fn is_free(&self) -> bool {
        self.holders.is_empty() && self.unlisted_holders == 0 && self.silent.is_empty()
    }
}

/// One hold of a name, or one wait for it. It displays as who that is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Claimant {
    /// Its node.
    pub node: NodeId,
    /// That node's [process](crate::Builder::process_name).
    pub process: String,
    /// The [id](crate::Owner::id) of its owner, if it was given one.
    pub owner: Option<u64>,
    /// That owner's [name](crate::Owner::named), if it has one.
    pub owner_name: Option<String>,
    /// Whether it keeps all others out.
    pub exclusive: bool,
    /// How many of a semaphore's permits it is for. For a lock it is 1.
    pub permits: u32,
    /// Its token, if it is a hold.
    pub token: Option<FencingToken>,
    /// For how long it has held the name, or has waited.
    pub duration: Duration,
}

impl fmt::Display for Claimant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.owner_name, self.owner) {
            (Some(name), _) => write!(f, "`{}` in ", name.escape_debug())?,
            (None, Some(id)) => write!(f, "owner {id} in ")?,
            (None, None) => {}
        }
        let role = if self.node.is_client() { "client" } else { "node" };
        write!(f, "{} ({role} {})", self.process.escape_debug(), self.node)
    }
}

/// Some of the names that are in use. See [`Node::list_locks`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LockPage {
    /// The names. Only the last page can be empty.
    pub locks: Vec<LockState>,
    /// Where the next page begins, unless this is the last.
    pub next: Option<LockCursor>,
}

/// A place in the list of names. It stays good whatever is locked or released, and at any node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LockCursor(Name);

/// # Who holds what
///
/// Any member or client can ask, under any algorithm. A call fails like a lock if the cluster has had no leader for ten
/// seconds, or five leases if that is longer.
///
/// ```
/// let cluster = entente::Node::local_cluster(3)?;
/// let guard = cluster[0].owner().named("nightly").lock("reports/sales")?;
///
/// let state = cluster[1].lock_state("reports/sales")?;
/// assert_eq!(state.holders[0].token, Some(guard.token()));
/// assert_eq!(state.holders[0].owner_name.as_deref(), Some("nightly"));
/// assert_eq!(cluster[1].list_locks("reports/", None)?.locks.len(), 1);
/// # Ok::<(), entente::Error>(())
/// ```
impl Node {
    /// Asks the cluster who holds a lock and who waits for it. For a name of another [kind](LockKind), pass a pair
    /// such as `(LockKind::Election, "scheduler")`.
    pub fn lock_state<'a>(&self, name: impl Into<LockName<'a>>) -> Result<LockState, Error> {
        block_on(self.lock_state_async(name))
    }

    /// Lists the names of every kind that begin with `prefix` and are held or waited for, about 500 to a page. Pass
    /// each page's `next` to get the one after it.
    ///
    /// The order is fixed, but isn't alphabetical. A name that is in use throughout is on exactly one page.
    pub fn list_locks(&self, prefix: &str, after: Option<LockCursor>) -> Result<LockPage, Error> {
        block_on(self.list_locks_async(prefix, after))
    }

    /// [`lock_state`](Self::lock_state) as a future.
    pub async fn lock_state_async<'a>(&self, name: impl Into<LockName<'a>>) -> Result<LockState, Error> {
        Ok(self.find(&name.into().parse()?).await?.state)
    }

    /// [`list_locks`](Self::list_locks) as a future.
    pub async fn list_locks_async(&self, prefix: &str, after: Option<LockCursor>) -> Result<LockPage, Error> {
        if prefix.len() > Name::MAX_LEN + 1 + Name::MAX_KEY {
            return Ok(LockPage { locks: Vec::new(), next: None });
        }
        let mut after = after.map(|cursor| cursor.0);
        loop {
            let Page { names, next } = self.survey(Selection::Page(prefix.into(), after)).await?;
            if !names.is_empty() || next.is_none() {
                let locks = names.into_iter().map(|found| found.state).collect();
                return Ok(LockPage { locks, next: next.map(LockCursor) });
            }
            after = next;
        }
    }

    pub(super) async fn find(&self, name: &Name) -> Result<Found, Error> {
        Ok(self
            .survey(Selection::One(name.clone()))
            .await?
            .names
            .pop()
            .unwrap_or_else(|| Found::nothing(name)))
    }

    async fn survey(&self, selection: Selection) -> Result<Page<Found>, Error> {
        self.call_leader(|_| Call::Survey(selection.clone())).await
    }
}
