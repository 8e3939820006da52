//! Seeing what a node knows.

use std::collections::BTreeMap;
use std::fmt;

use entente_core::{FencingToken, NodeId, View};
use entente_election::views;
use entente_txn::commit::{HeuristicOutcome, InDoubt};
use serde::Serialize;

use super::Node;
use super::host::recall_loans;
use super::parts::Parts;
use crate::error::Error;
use crate::locks::kind::LockKind;

/// The most holders, and the most waiters, that a status lists.
const MAX_LISTED: usize = 1000;
/// The most refusals that its one line gives. Strangers can cause any number.
const MAX_EXPLAINED: usize = 3;

/// A snapshot of what one node knows. It displays as one line, which says why if the node is stuck.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// The node.
    pub id: NodeId,
    /// The random id of the cluster that its storage belongs to, once it has been in a view.
    pub cluster: Option<String>,
    /// Whether it is [ready](Node::readiness).
    pub ready: bool,
    /// The view that it is running in. A client is in none.
    pub view: Option<View>,
    /// The cluster's leader, as far as it knows.
    pub leader: Option<NodeId>,
    /// The nodes that have a vote.
    pub voters: Vec<NodeId>,
    /// The voters with which it has no contact in both directions.
    pub missing: Vec<NodeId>,
    /// For itself and each node that it hears, the nodes that that one hears.
    pub hears: BTreeMap<NodeId, Vec<NodeId>>,
    /// The peers that it can't work with for a known reason, such as storage of another cluster. A client has what
    /// is wrong at the addresses that it was given under [`NodeId::UNKNOWN`].
    pub refused: BTreeMap<NodeId, String>,
    /// At a voter, how many clients' sessions it backs. At a client, 1 while it has a session.
    pub sessions: usize,
    /// What is held at this node: the first 1,000.
    pub holders: Vec<Claim>,
    /// What is waited for at this node: the first 1,000.
    pub waiters: Vec<Claim>,
    /// The branches of transactions that are overdue for a decision: the first 1,000.
    pub in_doubt: Vec<InDoubt>,
    /// The transactions that it has found to be half done, and that need repair: the first 1,000.
    pub heuristic_outcomes: Vec<HeuristicOutcome>,
    /// What it knows of the replicated store, if it has a copy that is running or has used a voter's.
    #[cfg(feature = "replica")]
    pub replica: Option<entente_replica::Status>,
    /// What it displays as.
    pub summary: String,
}

/// A lock that is held or waited for.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Claim {
    /// `lock`, `semaphore`, `election`, `candidate` (a campaign with a priority) or `topic` (a place in a group).
    pub kind: &'static str,
    /// Its name.
    pub name: String,
    /// Whether it keeps all others out.
    pub exclusive: bool,
    /// The [id](crate::Owner::id) of its owner, if it was given one.
    pub owner: Option<u64>,
    /// Its token, if it is held.
    pub token: Option<FencingToken>,
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.summary)
    }
}

/// The ids, with commas between them.
pub(crate) fn list<'a>(ids: impl IntoIterator<Item = &'a NodeId>) -> String {
    ids.into_iter().map(NodeId::to_string).collect::<Vec<_>>().join(", ")
}

/// What a node knows of the cluster, as opposed to its own locks.
struct Cluster {
    id: NodeId,
    views: views::Status,
    refused: BTreeMap<NodeId, String>,
    leader: Option<NodeId>,
    stopped: Option<Error>,
}

impl Cluster {
    fn of(parts: &Parts) -> Self {
        parts.views.turn(|turn| {
            turn.tick();
            let mut views = turn.protocol().status(parts.id);
            let mut refused = std::mem::take(&mut views.refused);
            refused.extend(turn.refusals().map(|(peer, reason)| (peer, reason.to_owned())));
            let host = turn.host();
            Self { id: parts.id, views, refused, leader: host.locks.leader(), stopped: host.stopped.clone() }
        })
    }

    fn summary(&self) -> String {
        let Self { id, views, .. } = self;
        let present = views.voters.len().saturating_sub(views.missing.len());
        let mut line = match (&self.stopped, &views.view) {
            (Some(error), _) => return format!("node {id} has stopped: {error}"),
            _ if id.is_client() => self.client_summary(),
            _ if views.has_quorum && views.view.is_none() => {
                format!("node {id} is waiting for the next view")
            }
            (None, Some(view)) if views.has_quorum => {
                let members = list(view.members().iter().map(|member| &member.id));
                format!(
                    "node {id} is in view {} of nodes {members}, led by node {}",
                    view.epoch(),
                    view.leader()
                )
            }
            _ if views.voters.is_empty() => format!("node {id} has yet to reach a member of the cluster"),
            _ if 2 * present <= views.voters.len() => {
                format!("node {id} has no majority of nodes {}", list(&views.voters))
            }
            _ if views.blank.len() == present => {
                format!(
                    "node {id} has no majority: a new cluster needs all of nodes {} once",
                    list(&views.voters)
                )
            }
            _ => format!(
                "node {id} has no majority that has its storage (nodes with none: {})",
                list(&views.blank)
            ),
        };
        if views.sessions > 0 && !id.is_client() {
            line += &format!("; it backs the sessions of {} clients", views.sessions);
        }
        match views.missing[..] {
            [] => {}
            [one] => line += &format!("; node {one} is missing"),
            _ => line += &format!("; nodes {} are missing", list(&views.missing)),
        }
        for id in &views.stalled {
            line += &format!("; the disk of node {id} doesn't answer");
        }
        line.extend(self.refusals().map(|refusals| format!("; {refusals}")));
        line
    }

    fn client_summary(&self) -> String {
        let (id, voters) = (self.id, list(&self.views.voters));
        match self.leader {
            _ if voters.is_empty() => format!("client {id} has yet to reach a member of the cluster"),
            _ if !self.views.has_quorum => format!("client {id} has no majority of nodes {voters}"),
            None => format!("client {id} is waiting for nodes {voters} to choose a leader"),
            Some(leader) => {
                let session =
                    if self.views.sessions > 0 { "has a session with" } else { "has no session with" };
                format!("client {id} {session} nodes {voters}, led by node {leader}")
            }
        }
    }

    /// Why peers are refused, voters first, if any is.
    fn refusals(&self) -> Option<String> {
        let (voters, strangers) =
            self.refused.iter().partition::<Vec<_>, _>(|it| self.views.voters.contains(it.0));
        let explained = voters.into_iter().chain(strangers).take(MAX_EXPLAINED);
        let explain = |(&peer, why): (&NodeId, &String)| match peer {
            NodeId::UNKNOWN => format!("can't connect: {why}"),
            _ => format!("can't work with node {peer}: {why}"),
        };
        let mut parts: Vec<_> = explained.map(explain).collect();
        if self.refused.len() > MAX_EXPLAINED {
            parts.push(format!("nor with {} more", self.refused.len() - MAX_EXPLAINED));
        }
        (!parts.is_empty()).then(|| parts.join("; "))
    }
}

/// Why the node refuses peers, if it refuses any.
pub(super) fn refusals(parts: &Parts) -> Option<String> {
    Cluster::of(parts).refusals()
}

impl Node {
    /// The error for a wait that ran out while there was no whole view.
    pub(crate) fn why_no_view(&self) -> Error {
        let cluster = Cluster::of(self.parts());
        match cluster.stopped {
            Some(error) => error,
            None if cluster.views.has_quorum => Error::NoLeader,
            None => Error::NoMajority { why: cluster.summary(), missing: cluster.views.missing },
        }
    }

    /// What this node knows of its cluster and its locks.
    pub fn status(&self) -> Status {
        let [holders, waiters] = self.runner().turn(|turn| {
            recall_loans(turn, None);
            [true, false].map(|held| {
                let claims = turn.protocol().service().claims().filter(|it| it.token.is_some() == held);
                let described = claims.take(MAX_LISTED).map(|it| Claim {
                    kind: LockKind::describe(it.name),
                    name: it.name.to_string(),
                    exclusive: it.mode.is_exclusive(),
                    owner: it.owner,
                    token: it.token,
                });
                described.collect()
            })
        });
        Status { holders, waiters, ..self.status_without_claims() }
    }

    pub(crate) fn status_without_claims(&self) -> Status {
        let cluster = Cluster::of(self.parts());
        let (mut summary, Cluster { id, views, refused, leader, .. }) = (cluster.summary(), cluster);
        summary.extend(views.overridden.iter().map(|differences| format!("; {differences}")));
        if let Err(Error::NotReady(why)) = self.disk_readiness() {
            summary += &format!("; {why}");
        }
        let mut heuristic_outcomes = self.coordinator().heuristic_outcomes();
        match &heuristic_outcomes[..] {
            [] => {}
            [one] => summary += &format!("; {one}"),
            [first, others @ ..] => summary += &format!("; {first}; {} more need repair", others.len()),
        }
        heuristic_outcomes.truncate(MAX_LISTED);
        let mut in_doubt = self.coordinator().in_doubt();
        match &in_doubt[..] {
            [] => {}
            [one] => summary += &format!("; {one}"),
            [first, others @ ..] => summary += &format!("; {first}; {} more are in doubt", others.len()),
        }
        in_doubt.truncate(MAX_LISTED);
        #[cfg(feature = "replica")]
        let replica = self.parts().replica.as_ref().and_then(|replica| {
            let status = replica.status()?;
            let line = status.as_ref().map_or_else(ToString::to_string, ToString::to_string);
            summary += &format!("; the replicated store: {line}");
            status.ok()
        });
        let views::Status { cluster, view, voters, missing, hears, sessions, .. } = views;
        let voters = voters.into_iter().collect();
        Status {
            id,
            cluster: cluster.map(|id| id.to_string()),
            ready: self.is_ready(),
            view,
            leader,
            voters,
            missing,
            hears,
            refused,
            sessions,
            holders: Vec::new(),
            waiters: Vec::new(),
            in_doubt,
            heuristic_outcomes,
            #[cfg(feature = "replica")]
            replica,
            summary,
        }
    }
}
