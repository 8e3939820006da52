//! The commands of a caller's one transaction.

use std::collections::HashSet;
use std::time::Duration;

use entente::txn::{Error, TransactionId};
use entente::{Node, NodeId, Operations, Outcome, Owner, Transaction};

const TABLE: &str = "keys";
/// The longest that a command waits for other transactions, or for one that is in doubt.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Default)]
pub(crate) struct Session {
    open: Option<Transaction>,
    /// The places that have been found to be nodes of the cluster.
    known: HashSet<NodeId>,
    /// Whether the cluster has been found to have the place `*`.
    #[cfg(feature = "replica")]
    has_store: bool,
}

fn found(value: Option<Vec<u8>>) -> String {
    value.map_or("none".into(), |it| format!("ok {}", String::from_utf8_lossy(&it)))
}

impl Session {
    /// The reply to a command, if it is one of these.
    pub(crate) fn run(
        &mut self,
        node: &Node,
        owner: &Owner,
        verb: &str,
        arguments: &[&str],
    ) -> Result<Option<String>, String> {
        let none_open = "no transaction is open; `begin` one";
        let done = match (verb, arguments) {
            ("begin", []) if self.open.is_some() => return Err("a transaction is open already".into()),
            ("begin", []) => {
                self.open.insert(owner.begin()).set_timeout(Some(TIMEOUT));
                Ok("ok".into())
            }
            #[cfg(feature = "replica")]
            ("get", ["*", key]) => {
                let replica = self.replica(node)?;
                replica.on(self.open.as_mut().ok_or(none_open)?).and_then(|it| it.get(TABLE, key)).map(found)
            }
            #[cfg(feature = "replica")]
            ("put", ["*", key, value]) => {
                let part = self.replica(node)?.on(self.open.as_mut().ok_or(none_open)?);
                part.and_then(|it| it.put(TABLE, key, value)).map(|()| "ok".into())
            }
            #[cfg(feature = "replica")]
            ("backup", [path]) => {
                let saved = node.backup().and_then(|backup| Ok(backup.save(path)?));
                Ok(saved.map(|()| "ok".into()).map_err(|error| error.to_string())?)
            }
            #[cfg(not(feature = "replica"))]
            ("get" | "put", ["*", ..]) if arguments.len() == 2 + usize::from(verb == "put") => {
                return Err(
                    "the place `*` needs the feature `replica`, and --replicated on the voters".into()
                );
            }
            ("get", [place, key]) => {
                let place = self.place(node, place)?;
                self.open.as_mut().ok_or(none_open)?.on(place).get(TABLE, key).map(found)
            }
            ("put", [place, key, value]) => {
                let place = self.place(node, place)?;
                self.open.as_mut().ok_or(none_open)?.on(place).put(TABLE, key, value).map(|()| "ok".into())
            }
            ("commit", []) => self.open.take().ok_or(none_open)?.commit().map(|()| "committed".into()),
            ("abort", []) => {
                self.open = None;
                Ok("ok".into())
            }
            ("outcome", [id]) => {
                let id: TransactionId = id.parse().map_err(|error: Error| error.to_string())?;
                Ok(match node.outcome(id) {
                    Outcome::Committed => "committed".into(),
                    Outcome::Aborted => "aborted it did not commit".into(),
                    Outcome::Unknown => format!("unknown {id}"),
                })
            }
            _ => return Ok(None),
        };
        Ok(Some(match done {
            Ok(reply) => reply,
            Err(Error::Unknown { id, cause }) => {
                tracing::warn!(%id, "the outcome is unknown: {cause}");
                format!("unknown {id}")
            }
            // It refuses the one command, and the transaction goes on.
            Err(error @ Error::TooLarge { .. }) => return Err(error.to_string()),
            Err(error) => {
                self.open = None;
                format!("aborted {error}")
            }
        }))
    }

    /// The place `*`. A node with no copy has to ask whether there is one, and waits briefly for the answer.
    #[cfg(feature = "replica")]
    fn replica<'a>(&mut self, node: &'a Node) -> Result<&'a entente::Replica, String> {
        let replica = node.replica().map_err(|error| error.to_string())?;
        let asked = std::time::Instant::now();
        while !self.has_store && asked.elapsed() < TIMEOUT / 4 {
            let status =
                replica.status().map_err(|error| format!("the place `*` needs --replicated: {error}"))?;
            self.has_store = status.has_copy || status.through.is_some();
            if !self.has_store {
                std::thread::sleep(Duration::from_millis(2));
            }
        }
        Ok(replica)
    }

    fn place(&mut self, node: &Node, word: &str) -> Result<NodeId, String> {
        let unknown = || format!("`{}` is not a node of this cluster", word.escape_debug());
        let id = word.parse().map_err(|_| unknown())?;
        if !self.known.contains(&id) {
            let members = node.members();
            // A client that has just started doesn't know the voters yet, so only the transaction can tell.
            if members.voters.is_empty() {
                return Ok(id);
            }
            self.known = members.voters.into_iter().chain(members.non_voters).chain([node.id()]).collect();
        }
        self.known.contains(&id).then_some(id).ok_or_else(unknown)
    }
}
