//! Callers: each runs one transaction at a time, from a plan.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use entente_core::NodeId;
use entente_sim::Violation;

use super::DATABASE;
use super::world::{Chore, Cluster, Row, World};
use crate::commit::message::{Failure, Reply, Step};
use crate::commit::protocol::{Request, Share};
use crate::commit::{Outcome, Site};
use crate::key::Key;
use crate::{Attempt, TransactionId};

/// A node, and a key on it.
pub(super) type Cell = (u64, u8);

#[derive(Clone, Copy, Debug)]
pub(super) enum Op {
    Read(Cell),
    /// Reads, perhaps with a claim, and then writes.
    Update(Cell, bool),
    Scan(u64),
    /// Writes only its receipt there, so that its branch begins with the request for a vote.
    Sign(u64),
    Database,
    Abort,
}

pub(super) struct Client {
    pub(super) node: NodeId,
    pub(super) timeout: Option<Duration>,
    pub(super) running: Option<Running>,
    /// The last attempt, and how it ended.
    pub(super) last: Option<(Attempt, Reply)>,
    pub(super) commits: u32,
}

pub(super) struct Running {
    attempt: Attempt,
    plan: VecDeque<Op>,
    shares: BTreeMap<Site, Share>,
}

impl Client {
    pub(super) fn crash(&mut self) {
        (self.running, self.last) = (None, None);
    }
}

fn key((_, key): Cell) -> Key {
    Key::new("cells", &[key]).unwrap()
}

fn number(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(bytes.try_into().unwrap())
}

impl Running {
    fn share(&mut self, site: Site) -> &mut Share {
        self.shares.entry(site.clone()).or_insert(Share { site, writes: false, steps: Vec::new() })
    }

    /// Wherever it writes it leaves a receipt, which shows in the end whether it took effect there.
    fn writing(&mut self, node: u64) -> &mut Vec<Step> {
        let receipt = Key::new("receipts", self.attempt.id.to_string().as_bytes()).unwrap();
        let share = self.share(NodeId(node).into());
        if !std::mem::replace(&mut share.writes, true) {
            share.steps.push(Step::Write(receipt, Some([][..].into())));
        }
        &mut share.steps
    }
}

impl World {
    pub(super) fn add_client(&mut self, node: u64) -> usize {
        self.clients.push(Client {
            node: NodeId(node),
            timeout: None,
            running: None,
            last: None,
            commits: 0,
        });
        self.clients.len() - 1
    }

    pub(super) fn begin(&mut self, sim: &mut Cluster, client: usize, plan: &[Op]) -> TransactionId {
        let Client { node, last, .. } = &self.clients[client];
        let last =
            last.as_ref().filter(|last| matches!(last.1, Reply::Failed(Failure::Conflict(_)))).map(|it| it.0);
        let (node, origin) = (*node, sim.member(*node).expect("it is up"));
        let id = TransactionId { origin, ..self.store(node).expect("it is up").attempt(last).id };
        let attempt = last.map_or(Attempt::new(id), |last| last.again(id));
        sim.request(node, Request::Begin(attempt));
        self.judge.begin(id);
        let (plan, shares) = (plan.iter().copied().collect(), BTreeMap::new());
        self.clients[client].running = Some(Running { attempt, plan, shares });
        self.later(sim, Duration::from_millis(1), node, Chore::Client(client));
        id
    }

    /// Goes on with the plan until it has to wait for an answer.
    pub(super) fn step_client(&mut self, sim: &mut Cluster, client: usize) {
        let Client { node: home, timeout, running: Some(running), .. } = &mut self.clients[client] else {
            return;
        };
        let (id, home, timeout) = (running.attempt.id, *home, *timeout);
        let (node, read) = loop {
            match running.plan.front().copied() {
                Some(Op::Read(cell)) => break (cell.0, Step::Get { key: key(cell), claim: false }),
                Some(Op::Update(cell, claim)) => break (cell.0, Step::Get { key: key(cell), claim }),
                Some(Op::Scan(node)) => break (node, Step::Scan("cells".into(), Box::default())),
                Some(Op::Sign(node)) => _ = running.writing(node),
                Some(Op::Database) => {
                    running.share(Site::Outside(DATABASE.into())).writes = true;
                    self.database.insert(id, Row::Open);
                }
                Some(Op::Abort) => return self.end(sim, client, Failure::Closed.into()),
                None => {
                    let shares: Vec<_> = std::mem::take(&mut running.shares).into_values().collect();
                    self.judge
                        .commit(id, shares.iter().filter(|it| it.writes).map(|it| it.site.clone()).collect());
                    return sim.request(home, Request::Commit { id, shares, timeout });
                }
            }
            running.plan.pop_front();
        };
        let mut steps = std::mem::take(&mut running.share(NodeId(node).into()).steps);
        steps.push(read);
        sim.request(home, Request::Call { id, node: NodeId(node), steps, timeout });
    }

    fn end(&mut self, sim: &mut Cluster, client: usize, reply: Reply) {
        let Some(Running { attempt, plan, .. }) = self.clients[client].running.take() else { return };
        if !plan.is_empty() {
            self.database.remove(&attempt.id);
            self.later(sim, Duration::ZERO, attempt.id.origin.id, Chore::Request(Request::Abort(attempt.id)));
        }
        self.clients[client].commits += u32::from(reply == Reply::Committed);
        self.clients[client].last = Some((attempt, reply));
    }

    pub(super) fn told(
        &mut self,
        sim: &mut Cluster,
        id: TransactionId,
        reply: Reply,
    ) -> Result<(), Violation> {
        let mut all = self.clients.iter_mut().enumerate();
        let found =
            all.find_map(|(at, it)| Some((at, it.running.as_mut().filter(|it| it.attempt.id == id)?)));
        let (client, running) =
            found.ok_or_else(|| Violation::new(format!("nobody waits for {reply:?} of {id}")))?;
        match (running.plan.front().copied(), &reply) {
            (Some(op @ (Op::Read(cell) | Op::Update(cell, _))), Reply::Value(value)) => {
                self.judge.read(id, cell, value.as_deref().map(number));
                if let Op::Update(..) = op {
                    let value = self.judge.write(id, cell).to_le_bytes();
                    running.writing(cell.0).push(Step::Write(key(cell), Some(value[..].into())));
                }
            }
            (Some(Op::Scan(node)), Reply::Rows(rows, false)) => {
                self.judge.scan(
                    id,
                    node,
                    rows.iter().map(|(key, value)| ((node, key[0]), number(value))).collect(),
                );
            }
            (_, Reply::Failed(_)) | (None, Reply::Committed | Reply::Unknown(_)) => {
                let outcome = match reply {
                    Reply::Committed => Outcome::Committed,
                    Reply::Failed(_) => Outcome::Aborted,
                    _ => Outcome::Unknown,
                };
                self.end(sim, client, reply);
                return self.judge.told(id, outcome);
            }
            (op, _) => return Err(Violation::new(format!("{id} was told {reply:?} for {op:?}"))),
        }
        running.plan.pop_front();
        self.later(sim, Duration::from_millis(2), id.origin.id, Chore::Client(client));
        Ok(())
    }
}
