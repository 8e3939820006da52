//! The storage of a node that has stopped: looking at it, and founding a cluster on it.
//!
//! A cluster that is founded here has one voter, which serves at once. Others join it with empty storage.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::time::SystemTime;

use entente_core::internal::StoredJournal;
use entente_core::{FencingToken, NodeId, Settings, Storage};
use entente_election::views::HardState;
use entente_io::{FileStorage, MemoryStorage};
use entente_replica::internal::StoredCopy;
use entente_replica::{Backup, StoredCopySummary};
use serde::Serialize;

use super::replica::{floor_above, raised_by_the_clock};
use crate::cluster::settings::ClusterSettings;
use crate::error::Error;
use crate::node::start::{MAX_TOKEN_FLOOR, RESTORING_LOG, VIEWS_LOG, check_cluster_name, check_member_id};
use crate::node::status::list;

/// What a node's storage says of the node and its cluster.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct StoredNode {
    /// The node's id.
    pub id: NodeId,
    /// The name of its cluster.
    pub cluster_name: String,
    /// The id of its cluster. Storage of version 0.1 has none, and nor has a node that was never in a view.
    pub cluster: Option<String>,
    /// The highest epoch that it has accepted.
    pub epoch: u64,
    /// A number above every token of those epochs. The highest among a stopped cluster's voters is above all its
    /// tokens.
    pub token_floor: u64,
    /// The voters that it last knew of.
    pub voters: Vec<NodeId>,
    /// The ids that it knew to be removed.
    pub removed: Vec<NodeId>,
    /// The cluster's settings, unless it was restored and hasn't started since.
    pub settings: Option<ClusterSettings>,
    /// Its copy of the replicated store, if it has one.
    pub replica: Option<StoredCopySummary>,
}

/// A node's views log and its copy of the replicated store, as they have been read.
struct Logs {
    node: StoredNode,
    views: StoredJournal<HardState>,
    state: HardState,
    copy: Option<StoredCopy>,
}

impl Logs {
    fn read(storage: &dyn Storage) -> Result<Self, Error> {
        let (names, no_node) =
            (storage.list()?, || Error::Invalid("no node has stored anything there".into()));
        let has = |log| names.iter().any(|name| name == log);
        let mut views = StoredJournal::<HardState>::open(
            has(VIEWS_LOG).then_some(storage).ok_or_else(no_node)?,
            VIEWS_LOG,
        )?;
        let state = views.records.pop().ok_or_else(no_node)?;
        let (id, settings) = views.written_by().ok_or_else(no_node)?;
        let state = state.written_under(settings);
        let copy = has(StoredCopy::LOG).then(|| StoredCopy::open(storage)).transpose()?;
        let node = StoredNode {
            id,
            cluster_name: settings.cluster().into(),
            cluster: state.cluster().map(|id| id.to_string()),
            epoch: state.epoch(),
            token_floor: FencingToken::new(state.epoch().saturating_add(1), 0)
                .map_or(u64::MAX, FencingToken::get),
            voters: state.roster().voters().into_iter().collect(),
            removed: state.roster().removed().iter().copied().collect(),
            settings: state.settings().map(|it| ClusterSettings::of(it)),
            replica: copy.as_ref().and_then(StoredCopy::summary),
        };
        Ok(Self { node, views, state, copy })
    }
}

impl StoredNode {
    /// Reads a data directory, and changes nothing in it. Its node may be running.
    pub fn inspect(directory: impl AsRef<Path>) -> Result<Self, Error> {
        Self::inspect_storage(&FileStorage::open_read_only(directory)?)
    }

    /// Like [`inspect`](Self::inspect), for a storage of your own.
    pub fn inspect_storage(storage: &dyn Storage) -> Result<Self, Error> {
        Ok(Logs::read(storage)?.node)
    }
}

/// A plan to found a cluster on one node's storage, from what survives there or from a backup. Nothing is written until
/// it is [carried out](Self::carry_out). It displays as what will be done and what may be lost, for a person to
/// confirm.
///
/// The cluster gets a new id, so it refuses all other storage of the old one. Its tokens, and the revisions
/// of its store unless the survivor had no copy, are above the old one's, as after any
/// [restore](crate::Builder::restore). The node is its only voter, and serves once it is started with its id and the
/// cluster's name. Others then [join](crate::Builder::join) it with empty storage.
///
/// ```no_run
/// let recovery = entente::Recovery::from_survivor("state")?;
/// println!("{recovery}");
/// recovery.carry_out()?;
/// # Ok::<(), entente::Error>(())
/// ```
#[must_use = "nothing is done until it is carried out"]
pub struct Recovery {
    id: NodeId,
    cluster_name: String,
    source: Source,
    floor: u64,
    views: StoredJournal<HardState>,
    copy: Option<StoredCopy>,
    /// It keeps a directory locked, so that no node starts on it meanwhile.
    storage: Box<dyn Storage>,
}

enum Source {
    Survivor(Box<(StoredNode, HardState)>),
    /// With its revision.
    Backup(u64),
}

fn random() -> u64 {
    RandomState::new().hash_one(())
}

impl Recovery {
    /// Plans to go on from the data directory of one node, after a majority of its cluster's voters has lost theirs.
    /// Of several survivors, take the one with the highest [revision](StoredNode::inspect). Its node must have stopped.
    pub fn from_survivor(directory: impl AsRef<Path>) -> Result<Self, Error> {
        // Opening it to write would make a directory out of a mistyped path.
        FileStorage::open_read_only(&directory)?;
        Self::from_surviving_storage(FileStorage::open(directory)?, SystemTime::now())
    }

    /// Like [`from_survivor`](Self::from_survivor), for a storage of your own, and as if the wall clock read `time`.
    pub fn from_surviving_storage(storage: impl Storage, time: SystemTime) -> Result<Self, Error> {
        let Logs { node, views, state, mut copy } = Logs::read(&storage)?;
        if !state.is_initialized() {
            let why =
                format!("node {} was never in a view, so it knows nothing of its cluster's tokens", node.id);
            return Err(Error::Invalid(why));
        }
        let minutes = match &mut copy {
            Some(copy) => copy.renumber(None, time, random())?,
            None => StoredCopy::open(&MemoryStorage::new())?.renumber(None, time, random())?,
        };
        let (id, cluster_name) = (node.id, node.cluster_name.clone());
        let floor = check_floor(raised_by_the_clock(floor_above(node.epoch), minutes))?;
        let source = Source::Survivor(Box::new((node, state)));
        Ok(Self { id, cluster_name, source, floor, views, copy, storage: Box::new(storage) })
    }

    /// Plans to put a backup into an empty data directory, for the node with this id in a cluster of this name. The
    /// cluster takes the settings that the node first starts with.
    pub fn from_backup(
        backup: Backup,
        directory: impl AsRef<Path>,
        id: impl Into<NodeId>,
        cluster_name: &str,
    ) -> Result<Self, Error> {
        Self::from_backup_into(backup, FileStorage::open(directory)?, id, cluster_name, SystemTime::now())
    }

    /// Like [`from_backup`](Self::from_backup), for a storage of your own, and as if the wall clock read `time`.
    pub fn from_backup_into(
        backup: Backup,
        storage: impl Storage,
        id: impl Into<NodeId>,
        cluster_name: &str,
        time: SystemTime,
    ) -> Result<Self, Error> {
        let (id, floor, source) = (id.into(), backup.token_floor(), Source::Backup(backup.revision()));
        check_member_id(id).and_then(|()| check_cluster_name(cluster_name)).map_err(Error::Invalid)?;
        if floor == 0 {
            return Err(Error::Invalid(
                "the backup says nothing of tokens: take it with `Node::backup`".into(),
            ));
        }
        let (logs, ours) = (storage.list()?, [VIEWS_LOG, StoredCopy::LOG, RESTORING_LOG]);
        let in_use = || {
            Error::Invalid(
                "a node has stored something there already; restore into an empty directory".into(),
            )
        };
        logs.iter().all(|log| ours.contains(&&**log)).then_some(()).ok_or_else(in_use)?;
        let (views, mut copy) = (StoredJournal::open(&storage, VIEWS_LOG)?, StoredCopy::open(&storage)?);
        let was_cut_short = logs.iter().any(|log| log == RESTORING_LOG);
        (was_cut_short || (views.records.is_empty() && copy.summary().is_none()))
            .then_some(())
            .ok_or_else(in_use)?;
        let floor = check_floor(raised_by_the_clock(floor, copy.renumber(Some(backup), time, random())?))?;
        let (cluster_name, copy) = (cluster_name.into(), Some(copy));
        Ok(Self { id, cluster_name, source, floor, views, copy, storage: Box::new(storage) })
    }

    /// The node that will be the only voter.
    pub fn id(&self) -> NodeId {
        self.id
    }

    /// What the surviving storage holds, unless this is a restore.
    pub fn survivor(&self) -> Option<&StoredNode> {
        if let Source::Survivor(survivor) = &self.source { Some(&survivor.0) } else { None }
    }

    /// What every token of the new cluster will be above.
    pub fn token_floor(&self) -> u64 {
        self.floor
    }

    /// Writes the new cluster to the storage. If that is cut short, plan it and carry it out again.
    pub fn carry_out(self) -> Result<(), Error> {
        let Self { id, cluster_name, source, floor, mut views, copy, storage } = self;
        let write_copy = || copy.map_or(Ok(()), |copy| copy.found_alone(id, &cluster_name, random()));
        let mut write_views = |former| {
            views.supersede(
                id,
                Settings::new(&cluster_name),
                [HardState::founder(id, floor, random(), former)],
            )
        };
        match source {
            // With only its views written, the store has no leader. With only its copy, it would fork the old
            // cluster's.
            Source::Survivor(survivor) => write_views(Some(survivor.1)).and_then(|()| write_copy()),
            // With only one written it would found an empty store, or begin its tokens again.
            Source::Backup(_) => {
                storage.open(RESTORING_LOG, &mut |_, _| Ok(()))?.sync()?;
                write_copy().and_then(|()| write_views(None)).and_then(|()| storage.remove(RESTORING_LOG))
            }
        }?;
        Ok(())
    }
}

fn check_floor(floor: u64) -> Result<u64, Error> {
    let epochs = FencingToken::MAX_EPOCH.saturating_sub(FencingToken::epoch_above(floor));
    let refusal =
        || Error::Invalid(format!("the new tokens would leave only {epochs} epochs: the limit is 2^62"));
    (floor <= MAX_TOKEN_FLOOR).then_some(floor).ok_or_else(refusal)
}

impl fmt::Display for Recovery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (id, name, floor) = (self.id, self.cluster_name.escape_debug(), self.floor);
        writeln!(
            f,
            "Node {id} becomes the only voter of a new cluster `{name}`, with tokens above {floor}."
        )?;
        writeln!(f, "These are lost:")?;
        match &self.source {
            Source::Backup(revision) => {
                writeln!(f, "- every commit after the backup's revision {revision};")?
            }
            Source::Survivor(survivor) => describe_losses(&survivor.0, f)?,
        }
        writeln!(f, "- every lock, term and session, and all that other nodes have in their own stores.")?;
        f.write_str("Stop every node and client of the old cluster first, or old and new guards may overlap.")
    }
}

fn describe_losses(node: &StoredNode, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    match &node.replica {
        None => writeln!(f, "- the replicated store, if the cluster had one, since this node has no copy;")?,
        Some(StoredCopySummary { revision, confirmed_revision, rows, .. }) => {
            writeln!(
                f,
                "- any commit after revision {revision}, the last that this node has (rows: {rows});"
            )?;
            if confirmed_revision < revision {
                writeln!(
                    f,
                    "  those after {confirmed_revision} are kept, though their callers may have seen them fail;"
                )?;
            }
            writeln!(
                f,
                "- any decision that it never heard of, so that such a transaction is aborted wherever it waits;"
            )?;
        }
    }
    writeln!(
        f,
        "- any change of members or settings after epoch {}, when the voters were {};",
        node.epoch,
        list(&node.voters)
    )
}

impl fmt::Debug for Recovery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recovery").field("id", &self.id).field("floor", &self.floor).finish_non_exhaustive()
    }
}
