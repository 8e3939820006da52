//! Users that read, write, transact and watch on every node, and an operator who changes the voters.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::time::Duration;

use entente_core::NodeId;
use entente_sim::history::{Outcome, Record};
use entente_sim::{Happening, Rng, Violation, Workload, demand};
use entente_txn::{Error, KeyRange, Operations};

use super::judge::{Judge, Moment, Op, Ret, Write, number};
use super::world::{Net, Users, running};
use crate::Replica;
use crate::protocol::{Event, Replication};

const TABLE: &str = "t";
/// The linearizability checker's time grows steeply with this.
const OPS_PER_KEY: u64 = 10;

type Shared = Rc<RefCell<Judge>>;

#[derive(Default)]
pub(super) struct Load {
    pub(super) users: Users,
    pub(super) judge: Shared,
    /// The voters that the operator asks for, one after the other, and how many of those are done.
    pub(super) rosters: Vec<RangeInclusive<u64>>,
    followed: Rc<Cell<usize>>,
    /// The last revision that each node's watch has seen, through restarts.
    watched: BTreeMap<NodeId, Rc<Cell<u64>>>,
    /// The nodes that may be missed as voters: wiped, or yet to be taken in.
    unsure: BTreeSet<NodeId>,
    values: u64,
    register_ops: u64,
    /// Once all is healed: for each node, the revision that it read after a write of its own.
    finals: Option<Rc<RefCell<BTreeMap<NodeId, u64>>>>,
}

fn outcome_of<T>(result: &Result<T, Error>) -> Outcome {
    match result {
        Ok(_) => Outcome::Committed,
        Err(Error::Unknown { .. }) => Outcome::Unknown,
        Err(_) => Outcome::Aborted,
    }
}

async fn single_key(replica: Replica, judge: Shared, key: String, value: u64, op: Op) {
    let note = |moment| judge.borrow_mut().registers.entry(key.clone()).or_default().push(moment);
    let mark = |id, outcome| judge.borrow_mut().writes.insert(value, Write { id, outcome, record: None });
    let (mut txn, text) = (replica.begin(), value.to_string());
    note(Moment::Call(value, op));
    let result = match op {
        Op::Get => txn.get_async(TABLE, &key).await.map(|found| Ret::Value(found.as_deref().map(number))),
        Op::Put(_) => {
            let id = Some(txn.id());
            mark(id, Outcome::Unknown);
            txn.put(TABLE, &key, text).unwrap();
            let result = txn.commit_async().await;
            mark(id, outcome_of(&result));
            result.map(|()| Ret::Set(true))
        }
        Op::CompareAndSet(expected, _) => {
            mark(None, Outcome::Unknown);
            let expected = expected.map(|expected| expected.to_string().into_bytes());
            let result =
                replica.compare_and_set_async(TABLE, &key, expected.as_deref(), Some(text.as_bytes())).await;
            mark(None, if matches!(result, Ok(false)) { Outcome::Aborted } else { outcome_of(&result) });
            result.map(Ret::Set)
        }
    };
    result.into_iter().for_each(|returned| note(Moment::Return(value, returned)));
}

/// Scans a few keys, reads one more, and perhaps writes that.
async fn transaction(replica: Replica, judge: Shared, value: u64, mut rng: Rng) -> Result<(), Error> {
    let (mut txn, mut record) = (replica.begin(), Record::new(value));
    // The keys move on, so that there are always some absent.
    let [low, high] = [0, 2].map(|step| format!("x{:03}{}", value / 16, step * 4));
    let key = format!("x{:03}{}", value / 16, rng.number(0..=8));
    let rows = txn.scan_async(TABLE, KeyRange::from(&low..&high)).await?;
    record
        .scan(low..high, rows.into_iter().map(|(key, row)| (String::from_utf8(key).unwrap(), number(&row))));
    record.read(key.clone(), txn.get_async(TABLE, &key).await?.as_deref().map(number));
    if rng.chance(0.2) {
        judge.borrow_mut().readers.push(record);
        return Ok(());
    }
    txn.put(TABLE, &key, value.to_string())?;
    record.write(key, Some(value));
    let write = Write { id: Some(txn.id()), outcome: Outcome::Unknown, record: Some(record) };
    judge.borrow_mut().writes.insert(value, write);
    let outcome = outcome_of(&txn.commit_async().await);
    judge.borrow_mut().writes.get_mut(&value).unwrap().outcome = outcome;
    Ok(())
}

/// Settles what is unknown, writes, and reads the revision.
async fn finale(replica: Replica, judge: Shared, value: u64) -> Result<u64, Error> {
    let unknown = |write: &Write| write.id.filter(|_| write.outcome == Outcome::Unknown);
    let open: Vec<_> =
        judge.borrow().writes.iter().filter_map(|(value, it)| Some((*value, unknown(it)?))).collect();
    for (value, id) in open {
        let outcome =
            if replica.has_committed_async(id).await? { Outcome::Committed } else { Outcome::Aborted };
        judge.borrow_mut().writes.get_mut(&value).unwrap().outcome = outcome;
    }
    let mut txn = replica.begin();
    txn.put(TABLE, "last", value.to_string())?;
    txn.commit_async().await?;
    replica.begin().revision_async().await
}

impl Load {
    pub(super) fn new(rosters: Vec<RangeInclusive<u64>>) -> Self {
        Self { rosters, ..Self::default() }
    }

    fn work(&mut self, sim: &mut Net, id: NodeId) {
        self.values += 1;
        let (replica, judge, value) = (self.users.replica(id), self.judge.clone(), self.values);
        if let Some(finals) = self.finals.clone() {
            if self.users.tasks(id) == 1 && !finals.borrow().contains_key(&id) {
                let task = finale(replica, judge, value);
                self.users.spawn(sim, id, async move {
                    task.await.into_iter().for_each(|revision| _ = finals.borrow_mut().insert(id, revision));
                });
            }
        } else if sim.rng().chance(0.4) {
            let task = transaction(replica, judge, value, Rng::new(sim.rng().number(0..=u64::MAX)));
            self.users.spawn(sim, id, async { drop(task.await) });
        } else {
            self.register_ops += 1;
            let key = format!("r{}", self.register_ops / OPS_PER_KEY);
            let written = judge.borrow().registers.get(&key).and_then(|moments| {
                moments
                    .iter()
                    .rev()
                    .find_map(|it| if let Moment::Return(op, Ret::Set(true)) = it { Some(*op) } else { None })
            });
            let op = sim.rng().pick(&[Op::Get, Op::Get, Op::Put(value), Op::CompareAndSet(written, value)]);
            self.users.spawn(sim, id, single_key(replica, judge, key, value, op));
        }
    }

    fn operate(&mut self, sim: &mut Net, id: NodeId) {
        let (followed, done) = (self.followed.clone(), self.followed.get());
        let Some(voters) = self.rosters.get(done) else { return };
        let roster =
            crate::state::Roster { version: done as u64 + 1, voters: voters.clone().map(NodeId).collect() };
        drop(self.users.replica(id).instance.request(crate::protocol::Request::SetVoters(roster)));
        self.users.poll(sim, id);
        if self.users.progress(id).follows > Some(done as u64) {
            followed.set(done + 1);
        }
    }
}

fn is_settled(running: &crate::protocol::Running) -> bool {
    let (members, me) = (&running.consensus.applied().membership, running.consensus.me);
    members.get_node(&me).is_some()
        && members.get_joint_config().len() == 1
        && members.voter_ids().all(|voter| voter.node != me.node || voter == me)
}

impl Workload<Replication> for Load {
    fn act(&mut self, sim: &mut Net) -> Duration {
        let ids = sim.ids();
        self.unsure.retain(|id| !running(sim, *id).is_some_and(is_settled));
        ids.iter().for_each(|id| self.users.poll(sim, *id));
        for _ in 0..sim.rng().number(1..=3) {
            let id = sim.rng().pick(&ids);
            if sim.is_awake(id) && self.users.tasks(id) < 5 {
                if sim.rng().chance(0.02) { self.operate(sim, id) } else { self.work(sim, id) }
            }
        }
        let pause = sim.rng().pick(&[2, 10, 300]);
        sim.rng().span(Duration::ZERO..=Duration::from_millis(pause))
    }

    fn observe(&mut self, sim: &mut Net, id: NodeId, happening: Happening<Event>) -> Result<(), Violation> {
        let started = matches!(happening, Happening::Started);
        if matches!(happening, Happening::Wiped) || !self.watched.contains_key(&id) {
            self.unsure.insert(id);
        }
        self.users.observe(sim, id, happening)?;
        if started {
            let (judge, seen) = (self.judge.clone(), self.watched.entry(id).or_default().clone());
            let mut watch = self.users.replica(id).watch(TABLE, .., seen.get()).unwrap();
            self.users.spawn(sim, id, async move {
                let error = loop {
                    match watch.wait_async().await {
                        Ok(change) => judge.borrow_mut().watched(seen.replace(change.revision), change),
                        Err(error) => break error,
                    }
                };
                judge.borrow_mut().complaint = Some(format!("the watch on node {id} failed: {error}"));
            });
        }
        let complaint = self.judge.borrow_mut().complaint.take();
        demand!(complaint.is_none(), "{}", complaint.unwrap());
        Ok(())
    }

    /// One at a time is a minority of any group here.
    fn may_wipe(&self, _: NodeId) -> bool {
        self.unsure.is_empty() && self.watched.len() > 2
    }

    fn healed(&mut self, _: &mut Net) {
        self.finals = Some(Rc::default());
    }

    fn unfinished(&mut self, sim: &Net) -> Option<String> {
        let finals = self.finals.as_ref()?.borrow();
        let statuses =
            || sim.ids().into_iter().map(|id| running(sim, id).unwrap().status()).collect::<Vec<_>>();
        let last = finals.values().max().copied().unwrap_or(0);
        let done = finals.len() == sim.ids().len()
            && self.watched.values().all(|seen| seen.get() >= last)
            && self.followed.get() == self.rosters.len()
            && self.unsure.is_empty();
        (!done).then(|| format!("only {finals:?} are done, {:?} are out: {:#?}", self.unsure, statuses()))
    }
}
