//! One caller: an owner of locks and of a transaction, and the commands that it can be given.

use std::collections::HashMap;
use std::time::Duration;

use entente::{Error, Guard, Node, Owner, block_on};
use futures_util::future::{BoxFuture, Either, Shared, select};

use crate::recipes::Recipes;
use crate::transactions::Session;

/// Each command with its arguments.
const USAGE: &[&str] = &[
    "lock NAME [TIMEOUT_MS]",
    "check NAME",
    "unlock NAME",
    "leader",
    "begin",
    "get PLACE KEY",
    "put PLACE KEY VALUE",
    "commit",
    "abort",
    "outcome ID",
    "enter GROUP VALUE",
    "leave GROUP",
    "group GROUP",
    "shards NAME COUNT",
    "owned NAME",
    "holder NAME",
    "revoke NAME",
    "lease MS",
    "members",
    "add ID",
    "remove ID",
    "readmit ID",
    "replace OLD NEW",
    "address ID HOST:PORT",
    "status",
    "help",
];

pub(crate) fn milliseconds(word: &str) -> Result<Duration, String> {
    let refusal = |_| format!("`{}` is not a whole number of milliseconds", word.escape_debug());
    word.parse().map(Duration::from_millis).map_err(refusal)
}

/// Ready once the input has ended.
pub(crate) type Closed = Shared<BoxFuture<'static, ()>>;

pub(crate) struct Caller<'a> {
    node: Node,
    recipes: &'a Recipes,
    owner: Owner,
    guards: HashMap<String, Guard>,
    session: Session,
    closed: Closed,
}

impl<'a> Caller<'a> {
    pub(crate) fn new(node: &Node, name: &str, recipes: &'a Recipes, closed: Closed) -> Self {
        Self {
            node: node.clone(),
            recipes,
            owner: if name.is_empty() { node.owner() } else { node.owner().named(name) },
            guards: HashMap::new(),
            session: Session::default(),
            closed,
        }
    }

    /// The reply to a command, or what is wrong with it.
    pub(crate) fn run(&mut self, command: &str) -> Result<String, String> {
        let mut words = command.split_whitespace();
        let verb = words.next().ok_or("a command must follow the caller's name")?.to_lowercase();
        let not_held = |name| format!("this caller doesn't hold `{name}`");
        let arguments: Vec<&str> = words.collect();
        if let Some(reply) = crate::operating::run(&self.node, &verb, &arguments)? {
            return Ok(reply);
        }
        if let Some(reply) = self.recipes.run(&self.node, &verb, &arguments)? {
            return Ok(reply);
        }
        if let Some(reply) = self.session.run(&self.node, &self.owner, &verb, &arguments)? {
            return Ok(reply);
        }
        match (verb.as_str(), &arguments[..]) {
            ("lock", [name]) => self.lock(name, None),
            ("lock", [name, millis]) => self.lock(name, Some(milliseconds(millis)?)),
            ("check", [name]) => {
                let guard = self.guards.get(*name).ok_or_else(|| not_held(name))?;
                Ok(if guard.is_valid() { "held" } else { "lost" }.into())
            }
            ("unlock", [name]) => {
                self.guards.remove(*name).map(|_| "ok".into()).ok_or_else(|| not_held(name))
            }
            ("leader", []) => Ok(match (self.node.leadership(), self.node.leader()) {
                (Some(leadership), _) => format!("self {}", leadership.token()),
                (None, Some(id)) if id != self.node.id() => format!("other {id}"),
                (None, _) => "none".into(),
            }),
            ("status", []) => Ok(self.node.status().to_string()),
            ("help", _) => {
                Ok(format!("commands: {}; put @CALLER first to act as that caller", USAGE.join(", ")))
            }
            _ => Err(match USAGE.iter().find(|usage| usage.split(' ').next() == Some(&verb)) {
                Some(usage) => format!("write it as: {usage}"),
                None => format!("there is no command `{}`; try `help`", verb.escape_debug()),
            }),
        }
    }

    fn lock(&mut self, name: &str, timeout: Option<Duration>) -> Result<String, String> {
        let granted = match timeout {
            Some(timeout) => self.owner.lock_timeout(name, timeout),
            None => match block_on(select(self.owner.lock_async(name), self.closed.clone())) {
                Either::Left((granted, _)) => granted,
                // Nobody can unlock any more, so it is worth waiting only for the cluster to form.
                Either::Right(((), waiting)) => {
                    drop(waiting);
                    self.owner.request(name).unless_busy().wait()
                }
            },
        };
        match granted {
            Ok(guard) => {
                let reply = format!("ok {}", guard.token());
                self.guards.insert(name.into(), guard);
                Ok(reply)
            }
            Err(error @ (Error::Timeout { .. } | Error::NoLeader | Error::NoMajority { .. }))
                if timeout.is_some() =>
            {
                if let Error::NoMajority { why, .. } = error {
                    tracing::warn!("{why}");
                }
                Ok("timeout".into())
            }
            Err(Error::Deadlock(cycle)) => Ok(format!("deadlock {cycle}")),
            Err(error) => Err(error.to_string()),
        }
    }
}
