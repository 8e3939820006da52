//! `transactions`.

use entente::{MemberStatus, NodeId, Outcome, TransactionId};
use serde_json::{Value, json};

use crate::cluster::survey;
use crate::connection::Connection;
use crate::failure::{Done, Exit, Failure};
use crate::output::{Output, line, list, table};

#[derive(clap::Args)]
pub(crate) struct Transactions {
    #[command(subcommand)]
    settle: Option<Settle>,
}

#[derive(clap::Subcommand)]
enum Settle {
    /// Force the outcome of a transaction that is in doubt at a member. A wrong one leaves it half done
    Force {
        /// The member
        node: u64,
        /// The transaction
        id: TransactionId,
        /// What its coordinator decided, or would have
        #[arg(ignore_case = true)]
        outcome: Decision,
    },
    /// Have a member forget a half-done transaction that you have repaired
    Forget {
        /// The member
        node: u64,
        /// The transaction
        id: TransactionId,
    },
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Decision {
    Commit,
    Abort,
}

/// A transaction that needs attention at one member.
struct Row {
    node: NodeId,
    id: TransactionId,
    state: &'static str,
    why: String,
}

impl Row {
    fn json(self) -> Value {
        json!({ "node": self.node, "id": self.id.to_string(), "state": self.state, "why": self.why })
    }

    fn cells(self) -> [String; 4] {
        [self.node.to_string(), self.id.to_string(), self.state.into(), line(&self.why)]
    }
}

fn rows(member: &MemberStatus) -> impl Iterator<Item = Row> {
    let row = move |id, state, why| Row { node: member.id, id, state, why };
    let in_doubt = member.in_doubt.iter().map(move |it| row(it.id, "in doubt", it.to_string()));
    in_doubt.chain(member.heuristic_outcomes.iter().map(move |it| row(it.id, "half done", it.to_string())))
}

impl Transactions {
    pub(crate) fn run(self, connection: &Connection, out: Output) -> Done {
        let (client, status) = survey(connection)?;
        match self.settle {
            Some(Settle::Force { node, id, outcome }) => {
                let outcome =
                    if matches!(outcome, Decision::Commit) { Outcome::Committed } else { Outcome::Aborted };
                return Ok(client.force_outcome_at_dangerously(node, id, outcome)?);
            }
            Some(Settle::Forget { node, id }) => return Ok(client.forget_heuristic_outcome_at(node, id)?),
            None => {}
        }
        let all = || status.members.iter().flat_map(rows);
        let heading = Some(["NODE", "TRANSACTION", "STATE", "WHY"]);
        out.before_verdict(|| all().map(Row::json).collect(), || table(heading, all().map(Row::cells)))?;
        match &status.silent[..] {
            [] if all().next().is_none() => Ok(()),
            [] => Err(Failure::silent(Exit::Degraded as u8)),
            silent => {
                Err(Failure::new(Exit::Degraded, format!("these nodes didn't answer: {}", list(silent))))
            }
        }
    }
}
