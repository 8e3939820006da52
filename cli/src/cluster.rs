//! `status` and `members`.

use std::time::{Duration, Instant};

use entente::{ClusterStatus, Declined, Error, MemberStatus, Node, NodeId};
use indicatif::HumanBytes;
use serde_json::{Value, json};

use crate::connection::{Connection, unreachable, wait_for};
use crate::failure::{Done, Exit, Failure};
use crate::output::{Output, line, list, or_dash, print, progress, span, table, text, yes_or_no};

/// How long to wait for more voters to connect, once one has.
const CONNECT_TIME: Duration = Duration::from_millis(1500);

/// Connects to as many voters as answer, even if they have no leader.
fn connect_to_all(connection: &Connection) -> Done<Node> {
    let node = connection.builder()?.start()?;
    if !connection.wait_for(|| !node.members().voters.is_empty()) {
        return Err(unreachable(&node));
    }
    wait_for(CONNECT_TIME.min(connection.timeout), || node.is_ready() && node.status().missing.is_empty());
    Ok(node)
}

/// What each member says, and a client from which to ask more.
pub(crate) fn survey(connection: &Connection) -> Done<(Node, ClusterStatus)> {
    let node = connect_to_all(connection)?;
    let status = node.cluster_status().map_err(|_| unreachable(&node))?;
    Ok((node, status))
}

fn role(member: &MemberStatus) -> &'static str {
    match member.leader == Some(member.id) {
        true => "leader",
        false if member.votes => "voter",
        false => "no vote",
    }
}

fn member_json(member: &MemberStatus) -> Value {
    let replica = member.replica.as_ref().map(|it| {
        json!({ "leader": it.leader, "votes": it.votes, "revision": it.revision.to_string(), "size": it.size })
    });
    json!({
        "id": member.id,
        "role": role(member),
        "ready": member.ready,
        "process": member.process,
        "address": member.address,
        "version": member.version,
        "cluster": member.cluster,
        "epoch": member.epoch,
        "view": member.view,
        "sessions": member.sessions,
        "replica": replica,
        "in_doubt": member.in_doubt.len(),
        "heuristic_outcomes": member.heuristic_outcomes.len(),
        "summary": member.summary,
    })
}

fn member_row(member: &MemberStatus) -> [String; 9] {
    [
        member.id.to_string(),
        role(member).into(),
        yes_or_no(member.ready),
        or_dash(member.address.as_ref()),
        text(&member.version),
        member.sessions.to_string(),
        or_dash(member.replica.as_ref().map(|it| it.revision)),
        or_dash(member.replica.as_ref().map(|it| HumanBytes(it.size))),
        text(&member.process),
    ]
}

/// Whether a member has something to tell that its row doesn't show.
fn needs_attention(member: &MemberStatus) -> bool {
    !member.ready
        || !member.in_doubt.is_empty()
        || !member.heuristic_outcomes.is_empty()
        || member.replica.as_ref().is_some_and(|copy| member.votes && !copy.votes)
}

pub(crate) fn status(connection: &Connection, out: Output) -> Done {
    let (node, ClusterStatus { members, silent, .. }) = survey(connection)?;
    let leader = members.iter().find(|it| it.leader == Some(it.id) && it.ready);
    let (exit, health) = match leader {
        None => (Exit::Unavailable, "unavailable"),
        Some(_) if !silent.is_empty() || members.iter().any(needs_attention) => (Exit::Degraded, "degraded"),
        Some(_) => (Exit::Success, "healthy"),
    };
    let json = || {
        let members = Vec::from_iter(members.iter().map(member_json));
        json!({ "health": health, "leader": leader.map(|it| it.id), "members": members, "silent": silent })
    };
    out.before_verdict(json, || {
        let (name, settings) = (text(&connection.cluster), node.settings());
        print(match leader {
            Some(leader) => format!(
                "cluster {name} ({}) is {health}: epoch {}, lease {}, {}\n",
                or_dash(leader.cluster.as_ref()),
                leader.epoch,
                span(settings.lease),
                text(settings.mutex),
            ),
            None => format!("cluster {name} is {health}: no leader is ready\n"),
        })?;
        let silent_row =
            |id: &NodeId| (*id, [&id.to_string(), "silent", "no", "", "", "", "", "", ""].map(String::from));
        let mut rows = Vec::from_iter(
            members.iter().map(|it| (it.id, member_row(it))).chain(silent.iter().map(silent_row)),
        );
        rows.sort();
        let heading =
            ["NODE", "ROLE", "READY", "ADDRESS", "VERSION", "SESSIONS", "REVISION", "SIZE", "PROCESS"];
        table(Some(heading), rows.into_iter().map(|(_, row)| row))?;
        // The leader's line says why a silent node is refused, if it is.
        let has_news =
            |it: &&MemberStatus| needs_attention(it) || (it.leader == Some(it.id) && !silent.is_empty());
        members.iter().filter(has_news).try_for_each(|it| print(format_args!("\n{}", line(&it.summary))))
    })?;
    if matches!(exit, Exit::Success) { Ok(()) } else { Err(Failure::silent(exit as u8)) }
}

#[derive(clap::Args)]
pub(crate) struct Members {
    #[command(subcommand)]
    change: Option<Change>,
}

#[derive(clap::Subcommand)]
enum Change {
    /// Give a vote to a node that has joined
    Add {
        /// The node
        id: u64,
    },
    /// Remove a node. It stops by itself
    Remove {
        /// The node
        id: u64,
    },
    /// Remove a voter and give a vote to a node that has joined, as one change
    Replace {
        /// The voter
        old: u64,
        /// The node that has joined
        new: u64,
    },
    /// Let an id that was removed join again, with an empty data directory
    Readmit {
        /// The id
        id: u64,
    },
    /// Have every node look for a voter at an address
    Address {
        /// The voter
        id: u64,
        /// Where it is now
        #[arg(value_name = "HOST:PORT")]
        address: String,
    },
}

/// Makes a change. One that is refused only for the moment is asked for again until the timeout.
pub(crate) fn insist(connection: &Connection, change: impl Fn() -> Result<(), Error>) -> Done {
    let (began, _shown) = (Instant::now(), progress("waiting for the change to be made"));
    loop {
        match change() {
            Err(Error::Change(Declined::InProgress | Declined::NotMember(_)))
                if began.elapsed() < connection.timeout =>
            {
                std::thread::sleep(Duration::from_millis(100));
            }
            outcome => return Ok(outcome?),
        }
    }
}

impl Members {
    pub(crate) fn run(self, connection: &Connection, out: Output) -> Done {
        let (members, others) = match self.change {
            Some(change) => {
                let node = connection.connect()?;
                insist(connection, || change.make(&node))?;
                (node.members(), None)
            }
            None => {
                let (node, status) = survey(connection)?;
                let others = Vec::from_iter(status.members.iter().filter(|it| !it.votes).map(|it| it.id));
                (node.members(), Some(others))
            }
        };
        let entente::Members { voters, removed, changing, .. } = &members;
        out.either(
            || json!({ "voters": voters, "non_voters": others, "removed": removed, "changing": changing }),
            || {
                let rows = [
                    Some(("voters", list(voters))),
                    others.as_ref().map(|others| ("without a vote", list(others))),
                    Some(("removed", list(removed))),
                    changing.then(|| ("changing", "yes".into())),
                ];
                table(None, rows.into_iter().flatten().map(|(name, value)| [name.into(), value]))
            },
        )
    }
}

impl Change {
    fn make(&self, node: &Node) -> Result<(), Error> {
        match *self {
            Self::Add { id } => node.add_voter(id),
            Self::Remove { id } => node.remove_node(id),
            Self::Replace { old, new } => node.replace_voter(old, new),
            Self::Readmit { id } => node.readmit(id),
            Self::Address { id, ref address } => node.set_address(id, address.trim()),
        }
    }
}
