//! `locks` and `revoke`.

mod graph;

use entente::{Claimant, FencingToken, LockKind, LockState, Node};
use serde_json::{Value, json};

use self::graph::Graph;
use crate::connection::Connection;
use crate::failure::{Done, Exit, Failure};
use crate::output::{Output, or_dash, print, progress, span, table, text};

#[derive(clap::Args)]
pub(crate) struct List {
    /// Show only the names that begin with this
    #[arg(default_value = "", hide_default_value = true)]
    prefix: String,
    /// Show only the name that is exactly that, and exit with 4 if nobody holds it
    #[arg(long, requires = "prefix")]
    exact: bool,
    /// Show only this kind: lock, semaphore, election, topic or candidate [default with --exact: lock]
    #[arg(long)]
    kind: Option<LockKind>,
    /// Draw who waits for whom, as a tree or for Graphviz
    #[arg(long, value_name = "FORM", num_args = 0..=1, require_equals = true, default_missing_value = "tree")]
    #[arg(ignore_case = true, conflicts_with = "json")]
    graph: Option<Form>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Form {
    Tree,
    Dot,
}

impl List {
    pub(crate) fn run(self, connection: &Connection, out: Output) -> Done {
        let locks = self.fetch(&connection.connect()?)?;
        out.before_verdict(
            || locks.iter().map(lock_json).collect(),
            || match self.graph {
                Some(Form::Tree) => print(Graph::of(&locks).tree()),
                Some(Form::Dot) => print(Graph::of(&locks).dot()),
                None => print_table(&locks),
            },
        )?;
        match self.exact && locks.iter().all(LockState::is_free) {
            true => Err(Failure::silent(Exit::NotFound as u8)),
            false => Ok(()),
        }
    }

    fn fetch(&self, node: &Node) -> Done<Vec<LockState>> {
        if self.exact {
            return Ok(vec![node.lock_state((self.kind.unwrap_or(LockKind::Lock), &self.prefix))?]);
        }
        let (mut locks, mut after, shown) = (Vec::new(), None, progress("{human_pos} names so far"));
        loop {
            let page = node.list_locks(&self.prefix, after)?;
            locks
                .extend(page.locks.into_iter().filter(|lock| self.kind.is_none_or(|kind| kind == lock.kind)));
            shown.set_position(locks.len() as u64);
            let Some(next) = page.next else { break };
            after = Some(next);
        }
        locks.sort_by(|a, b| (&a.name, a.kind).cmp(&(&b.name, b.kind)));
        Ok(locks)
    }
}

/// Tokens and the ids of clients are texts, since many readers of JSON would round them.
fn lock_json(lock: &LockState) -> Value {
    let claimant = |it: &Claimant| {
        json!({
            "node": it.node.to_string(),
            "process": it.process,
            "owner": it.owner,
            "owner_name": it.owner_name,
            "exclusive": it.exclusive,
            "permits": it.permits,
            "token": it.token.map(|token| token.to_string()),
            "seconds": it.duration.as_secs_f64(),
        })
    };
    json!({
        "name": lock.name,
        "kind": lock.kind,
        "holders": Vec::from_iter(lock.holders.iter().map(claimant)),
        "waiters": Vec::from_iter(lock.waiters.iter().map(claimant)),
        "unlisted_holders": lock.unlisted_holders,
        "unlisted_waiters": lock.unlisted_waiters,
        "silent": Vec::from_iter(lock.silent.iter().map(ToString::to_string)),
    })
}

fn print_table(locks: &[LockState]) -> Done {
    let heading = ["NAME", "KIND", "STATE", "FOR", "TOKEN", "OWNER", "PROCESS", "NODE"];
    table(Some(heading), locks.iter().flat_map(rows))
}

fn rows(lock: &LockState) -> Vec<[String; 8]> {
    let (name, kind) = (text(&lock.name), lock.kind.to_string());
    let claimant = |it: &Claimant| {
        let how = match lock.kind {
            LockKind::Semaphore => format!(" ({})", it.permits),
            _ => if it.exclusive { "" } else { " (shared)" }.into(),
        };
        let state = format!("{}{how}", if it.token.is_some() { "holds" } else { "waits" });
        let owner = or_dash(it.owner_name.clone().or(it.owner.map(|id| id.to_string())));
        let (name, kind, node) = (name.clone(), kind.clone(), it.node.to_string());
        [name, kind, state, span(it.duration), or_dash(it.token), owner, text(&it.process), node]
    };
    let other = |state: &str, node: &str| [&name, &kind, state, "-", "-", "-", "-", node].map(String::from);
    let more = |count: usize, verb| (count > 0).then(|| other(&format!("{count} more {verb}"), "-"));
    (lock.holders.iter().map(claimant).chain(more(lock.unlisted_holders, "hold")))
        .chain(lock.silent.iter().map(|node| other("may hold; silent", &node.to_string())))
        .chain(lock.waiters.iter().map(claimant).chain(more(lock.unlisted_waiters, "wait")))
        .collect()
}

#[derive(clap::Args)]
pub(crate) struct Revoke {
    /// The lock
    name: String,
    /// What the name stands for: lock, semaphore, election, topic or candidate
    #[arg(long, default_value = "lock")]
    kind: LockKind,
    /// Revoke only the hold with this token, and so spare whoever has got the lock since you looked
    #[arg(long, value_parser = parse_token)]
    token: Option<FencingToken>,
}

fn parse_token(text: &str) -> Result<FencingToken, Box<dyn std::error::Error + Send + Sync>> {
    Ok(text.trim().parse::<u64>()?.try_into()?)
}

impl Revoke {
    pub(crate) fn run(self, connection: &Connection, out: Output) -> Done {
        let (node, name) = (connection.connect()?, (self.kind, &self.name));
        let shown = progress("waiting for its guards to end");
        let revoked = self.token.map_or_else(|| node.revoke(name), |token| node.revoke_token(name, token))?;
        drop(shown);
        if revoked.is_free() {
            let with = self.token.map(|token| format!(" with token {token}")).unwrap_or_default();
            return Err(Failure::new(
                Exit::NotFound,
                format!("nobody holds the {} `{}`{with}", self.kind, self.name),
            ));
        }
        out.either(
            || lock_json(&revoked),
            || {
                for holder in &revoked.holders {
                    print(format_args!("revoked token {} of {holder}", or_dash(holder.token)))?;
                }
                if revoked.unlisted_holders > 0 {
                    print(format_args!("revoked {} more", revoked.unlisted_holders))?;
                }
                revoked
                    .silent
                    .iter()
                    .try_for_each(|id| print(format_args!("waited for node {id}, which was silent")))
            },
        )
    }
}
