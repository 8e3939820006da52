//! This node's store as a participant: it carries out the protocol's [`Job`]s, and reports what came of them.
//! It never blocks, and has no thread or clock of its own.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker, ready};

use entente_core::NodeId;

use super::message::{Operation, Reply, Then, Work, sendable};
use super::protocol::{Job, Report};
use super::{Nesting, Outcome};
use crate::kv::key::Key;
use crate::kv::operations::PollOperations;
use crate::store::branch::Branch;
use crate::store::branches::StoreSteps;
use crate::store::log::Durable;
use crate::{Error, Rows, Store, TransactionId, Vote};

/// A reply takes no more rows once it has this many bytes.
const FULL_REPLY: usize = 512 << 10;
/// A branch of more steps than this may keep the store busy for longer than a moment.
const MANY_STEPS: usize = 1024;

#[derive(Debug)]
pub(super) enum Input {
    Job(Job),
    /// The branch with this id can make progress. With no id, the log has been synced.
    Woken(Option<TransactionId>),
    /// The protocol has stopped.
    Stop,
}

/// A function that queues an input for the participant, and has that handled.
pub(super) type Notify = Arc<dyn Fn(Input) + Send + Sync>;

/// A waker that gives the participant an [`Input::Woken`].
struct Notifier(Notify, Option<TransactionId>);

impl Wake for Notifier {
    fn wake(self: Arc<Self>) {
        self.0(Input::Woken(self.1));
    }
}

pub(super) struct StoreParticipant {
    store: Store,
    node: NodeId,
    notify: Notify,
    branches: BTreeMap<TransactionId, OpenBranch>,
    /// The branches that wait for the log, in its order. One sync serves many, and their votes leave
    /// together.
    syncing: VecDeque<TransactionId>,
    /// The decisions that aren't durable yet, each with the node to which it is to be acknowledged.
    unsynced: VecDeque<(TransactionId, Option<NodeId>, Durable)>,
    /// The branches, open or prepared, that have scanned or have taken many steps. Even ending one may take
    /// long.
    large: BTreeSet<TransactionId>,
}

/// A branch that has not yet voted, committed or aborted.
struct OpenBranch {
    branch: Branch,
    waker: Waker,
    steps: VecDeque<Operation>,
    /// How many steps it has been sent in all.
    taken: usize,
    /// The number of the call that it is working on, and what it does after that call's steps.
    call: Option<(u32, Then)>,
    /// Whether its coordinator has asked how it ended, while its commit was waiting for the log.
    recalled: bool,
}

/// The branches that `store` has in doubt, each with the stores that take part.
pub(super) fn prepared_branches(store: &Store) -> Vec<(TransactionId, Vec<NodeId>)> {
    let stores = |note: &[u8]| postcard::from_bytes::<(u8, _)>(note).ok().filter(|note| note.0 == NOTE);
    let ours = |it: crate::Prepared| Some((it.attempt.id, stores(&it.note)?.1));
    store.prepared().into_iter().filter_map(ours).collect()
}

/// A prepared branch's note is this version byte, and then the ids of the stores.
const NOTE: u8 = 1;

impl StoreParticipant {
    pub(super) fn new(store: Store, node: NodeId, notify: Notify) -> Self {
        let large = store.prepared().into_iter().map(|prepared| prepared.attempt.id).collect();
        Self {
            store,
            node,
            notify,
            branches: BTreeMap::new(),
            syncing: VecDeque::new(),
            unsynced: VecDeque::new(),
            large,
        }
    }

    /// Whether `input` may run a user's code, or take long.
    pub(super) fn is_slow(&self, input: &Input) -> bool {
        let id = match input {
            Input::Job(Job::Work(Work { steps, .. }))
                if steps.len() > MANY_STEPS || matches!(steps.last(), Some(Operation::Scan(..))) =>
            {
                return true;
            }
            Input::Job(Job::Work(work)) => work.attempt.id,
            Input::Job(Job::Commit(id, _) | Job::Abort(id) | Job::Recall(id)) | Input::Woken(Some(id)) => *id,
            Input::Job(Job::Victim(..) | Job::Flush | Job::Forget) | Input::Woken(None) | Input::Stop => {
                return false;
            }
        };
        !self.store.constraints().is_empty() || self.large.contains(&id)
    }

    pub(super) fn handle(&mut self, input: Input, out: &mut Vec<Report>) {
        match input {
            Input::Job(Job::Work(work)) => self.take(work, out),
            Input::Job(Job::Commit(id, to)) => {
                self.large.remove(&id);
                self.unsynced.push_back((id, to, self.store.commit_prepared(id)));
            }
            Input::Job(Job::Abort(id)) => {
                self.large.remove(&id);
                if self.branches.remove(&id).is_none() {
                    self.unsynced.push_back((id, None, self.store.abort_prepared(id)));
                }
            }
            Input::Job(Job::Recall(id)) => self.recall(id, out),
            Input::Job(Job::Victim(wait, why)) => {
                self.store.with(|engine| engine.abort_waiter(wait, why.into()));
            }
            Input::Job(Job::Flush) => {
                if let Some((.., durable)) = self.unsynced.back_mut() {
                    let waker = Arc::new(Notifier(self.notify.clone(), None)).into();
                    if let Poll::Ready(Err(_)) = Pin::new(durable).poll(&mut Context::from_waker(&waker)) {
                        self.unsynced.clear();
                    }
                }
            }
            Input::Job(Job::Forget) => self.store.with(|engine| engine.receipts.rotate()),
            Input::Woken(Some(id)) => match self.branches.get(&id).map(|open| open.branch.is_open()) {
                Some(true) => self.poll(id, out),
                Some(false) => {
                    self.poll(id, out);
                    self.poll_syncing(out);
                }
                None => {}
            },
            Input::Woken(None) => {}
            Input::Stop => self.branches.clear(),
        }
        while let Some((id, to, _)) = self.unsynced.pop_front_if(|(.., durable)| durable.is_done()) {
            out.extend(to.map(|to| Report::Applied(id, to)));
        }
    }

    fn take(&mut self, work: Work, out: &mut Vec<Report>) {
        let Work { attempt, call, steps, then, has_other_sites, holds_up_caller, .. } = work;
        let id = attempt.id;
        if call == 0 {
            let begun = self.store.with(|engine| engine.begin_fresh(attempt));
            let (mut branch, waker) =
                (Branch::new(&self.store, attempt, begun), Notifier(self.notify.clone(), Some(id)));
            branch.receipt = true;
            let (waker, steps) = (Arc::new(waker).into(), VecDeque::new());
            self.branches
                .insert(id, OpenBranch { branch, waker, steps, taken: 0, call: None, recalled: false });
        }
        // A branch that is gone has failed, and that report is already on its way.
        let Some(open) = self.branches.get_mut(&id) else { return };
        if has_other_sites || holds_up_caller {
            open.branch.note_holds_elsewhere(holds_up_caller);
        }
        let unwanted =
            open.steps.pop_back_if(|step| matches!(step, Operation::Get { .. } | Operation::Scan(..)));
        if unwanted.is_some() && open.steps.is_empty() {
            open.branch.cancel();
        }
        open.taken += steps.len();
        if open.taken > MANY_STEPS || matches!(steps.last(), Some(Operation::Scan(..))) {
            self.large.insert(id);
        }
        open.steps.extend(steps);
        open.call = Some((call, then));
        self.poll(id, out);
    }

    fn poll(&mut self, id: TransactionId, out: &mut Vec<Report>) {
        let Some(open) = self.branches.get_mut(&id) else { return };
        let (Some((call, _)), was_open) = (&open.call, open.branch.is_open()) else { return };
        let (call, panicked) = (*call, |_| Poll::Ready(Err(Error::invalid("a constraint panicked"))));
        let reply = match catch_unwind(AssertUnwindSafe(|| open.poll())).unwrap_or_else(panicked) {
            Poll::Ready(reply) => reply.unwrap_or_else(|error| Reply::of(self.node, error)),
            Poll::Pending if open.branch.is_open() => return out.push(Report::Blocked),
            Poll::Pending => return self.syncing.extend(was_open.then_some(id)),
        };
        open.call = None;
        let recalled = open.recalled;
        if !matches!(reply, Reply::Value(_) | Reply::Rows(..) | Reply::Done) {
            self.branches.remove(&id);
            if reply != Reply::Prepared {
                self.large.remove(&id);
            }
        }
        out.push(Report::Reply { id, call, time: self.store.time(), reply });
        if recalled {
            self.recall(id, out);
        }
    }

    fn poll_syncing(&mut self, out: &mut Vec<Report>) {
        while let Some(&id) = self.syncing.front() {
            self.poll(id, out);
            if self.branches.contains_key(&id) {
                return;
            }
            self.syncing.pop_front();
        }
    }

    /// Calls off a commit in one phase if that is still possible, and reports whether it took effect.
    fn recall(&mut self, id: TransactionId, out: &mut Vec<Report>) {
        if let Some(open) =
            self.branches.get_mut(&id).filter(|open| matches!(open.call, Some((_, Then::Commit))))
        {
            if !open.branch.is_open() {
                open.recalled = true;
                return;
            }
            self.branches.remove(&id);
            self.large.remove(&id);
            return out.push(Report::Recalled(id, Outcome::Aborted));
        }
        // If the log has failed, a receipt in memory may never reach the disk, so the answer is unknown.
        let receipt = self.store.with(|engine| engine.receipts.look_up(id));
        out.push(Report::Recalled(id, receipt.filter(|_| self.store.check().is_ok()).into()));
    }
}

impl OpenBranch {
    fn poll(&mut self) -> Poll<Result<Reply, Error>> {
        let (branch, cx, mut reply) = (&mut self.branch, &mut Context::from_waker(&self.waker), Reply::Done);
        while let Some(step) = self.steps.front() {
            reply = ready!(poll_step(branch, cx, step))?;
            self.steps.pop_front();
        }
        match &self.call {
            Some((_, Then::Prepare(stores))) => {
                let note = postcard::to_stdvec(&(NOTE, stores)).expect("ids can be written to memory");
                let voted = |vote| if vote == Vote::Prepared { Reply::Prepared } else { Reply::ReadOnly };
                branch.poll_prepare(cx, &note).map_ok(voted)
            }
            Some((_, Then::Release)) if branch.is_open() && branch.has_writes() => {
                Poll::Ready(Err(Error::invalid("a branch that has written was taken for read-only")))
            }
            Some((_, Then::Release)) => branch.poll_commit(cx).map_ok(|()| Reply::ReadOnly),
            Some((_, Then::Commit)) => branch.poll_commit(cx).map_ok(|()| Reply::Committed),
            Some((_, Then::Reply)) | None => Poll::Ready(Ok(reply)),
        }
    }
}

fn poll_step(branch: &mut Branch, cx: &mut Context<'_>, step: &Operation) -> Poll<Result<Reply, Error>> {
    match step {
        Operation::Get { key, claim } => {
            let value = ready!(match claim {
                true => branch.poll_get_for_update(cx, table(key)?, key.own()),
                false => branch.poll_get(cx, table(key)?, key.own()),
            })?;
            return Poll::Ready(Ok(Reply::Value(value.as_deref().map(sendable).transpose()?)));
        }
        Operation::Scan(table, range) => {
            return Poll::Ready(page(ready!(branch.poll_scan(cx, table, range))?));
        }
        Operation::Write(key, value) => {
            ready!(branch.poll_write(cx, table(key)?, key.own(), value.as_deref()))
        }
        Operation::Fence(name, token) => ready!(branch.poll_fence(cx, name, *token)),
        Operation::Nest(Nesting::Begin) => branch.begin_nested(),
        Operation::Nest(Nesting::Commit) => branch.commit_nested(),
        Operation::Nest(Nesting::Abort) => branch.abort_nested(),
    }?;
    Poll::Ready(Ok(Reply::Done))
}

fn table(key: &Key) -> Result<&str, Error> {
    str::from_utf8(key.table()).map_err(|_| Error::invalid("a table's name must be UTF-8"))
}

fn page(rows: Rows) -> Result<Reply, Error> {
    let (mut page, mut size) = (Vec::new(), 0);
    for (key, value) in &rows {
        if size >= FULL_REPLY {
            break;
        }
        size += key.len() + value.len() + 8;
        page.push((key[..].into(), sendable(value)?));
    }
    let more = page.len() < rows.len();
    Ok(Reply::Rows(page, more))
}
