//! Runs every task of a simulation on one thread, in an order that the seed picks.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use parking_lot::Mutex;

use super::trace;
use super::world::{ProcessId, Scheduled, Work, World};

/// The chance that a process's task waits for a processor, so that packets and other tasks overtake it.
const CHANCE_OF_DELAY: f64 = 0.03;
/// The longest that it then waits.
const LONGEST_DELAY: Duration = Duration::from_millis(1);

pub(super) type TaskId = u64;
pub(super) type LocalTask = Pin<Box<dyn Future<Output = ()>>>;

/// Whose task it is, which decides when it pauses and when it is dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Owner {
    /// The test's. It runs on no machine.
    Test,
    /// The user's code in this process.
    User(ProcessId),
    /// The node in this process.
    Node(ProcessId),
}

impl Owner {
    fn process(self) -> Option<ProcessId> {
        match self {
            Self::Test => None,
            Self::User(process) | Self::Node(process) => Some(process),
        }
    }
}

pub(super) struct Executor {
    world: Arc<World>,
    tasks: RefCell<BTreeMap<TaskId, Entry>>,
    /// The same tasks by their owners, so that ending a process costs no more in a large cluster.
    owned: RefCell<BTreeSet<(Owner, TaskId)>>,
    ready: Arc<Mutex<Vec<TaskId>>>,
}

struct Entry {
    owner: Owner,
    /// It is taken out while it is being polled.
    future: Option<LocalTask>,
    waker: Arc<TaskWaker>,
}

struct TaskWaker {
    task: TaskId,
    is_woken: AtomicBool,
    ready: Arc<Mutex<Vec<TaskId>>>,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.is_woken.swap(true, Ordering::Relaxed) {
            self.ready.lock().push(self.task);
        }
    }
}

impl Executor {
    pub(super) fn new(world: Arc<World>) -> Self {
        Self { world, tasks: RefCell::default(), owned: RefCell::default(), ready: Arc::default() }
    }

    pub(super) fn spawn(&self, owner: Owner, future: LocalTask) {
        let task = self.world.lock().next_number();
        let waker = Arc::new(TaskWaker { task, is_woken: AtomicBool::new(false), ready: self.ready.clone() });
        waker.wake_by_ref();
        self.owned.borrow_mut().insert((owner, task));
        self.tasks.borrow_mut().insert(task, Entry { owner, future: Some(future), waker });
    }

    /// Drops the tasks of an owner, and those that dropping them spawns. A task that is being polled is
    /// dropped when that poll returns.
    pub(super) fn cancel(&self, owner: Owner) {
        loop {
            self.take_over_spawned();
            let all = (owner, 0)..=(owner, TaskId::MAX);
            let owned: Vec<_> = self.owned.borrow_mut().extract_if(all, |_| true).collect();
            let cancelled: Vec<_> =
                owned.iter().map(|(_, task)| self.tasks.borrow_mut().remove(task)).collect();
            if cancelled.is_empty() {
                return;
            }
        }
    }

    /// Drops every task.
    pub(super) fn cancel_all(&self) {
        let any_owner = || {
            self.take_over_spawned();
            self.owned.borrow().first().map(|(owner, _)| *owner)
        };
        while let Some(owner) = any_owner() {
            self.cancel(owner);
        }
    }

    fn take_over_spawned(&self) {
        let spawned = mem::take(&mut self.world.lock().spawned);
        spawned.into_iter().for_each(|(process, task)| self.spawn(Owner::Node(process), task));
    }

    /// Polls one task that is ready, or else moves the time on to the next event. It returns false if there is
    /// nothing to do by the true time `limit`.
    pub(super) fn step(&self, limit: Duration) -> bool {
        self.take_over_spawned();
        if let Some((task, delay)) = self.pick_ready() {
            self.run(task, delay);
            return true;
        }
        match self.world.advance(limit) {
            Some(Work::Deliver(inbox, machine, packet)) => {
                trace::on_node(Some(machine), || inbox.deliver(packet.from, &packet.bytes));
            }
            Some(Work::Wake(waker)) => waker.wake(),
            Some(Work::Poll(task)) => self.run(task, None),
            None => return false,
        }
        true
    }

    /// Any task that is ready, and how long it is to wait for a processor.
    fn pick_ready(&self) -> Option<(TaskId, Option<Duration>)> {
        let mut ready = self.ready.lock();
        let (last, rng) = (ready.len().checked_sub(1)?, &mut self.world.lock().rng);
        let task = ready.swap_remove(rng.number(0..=last as u64) as usize);
        Some((task, rng.chance(CHANCE_OF_DELAY).then(|| rng.span(Duration::ZERO..=LONGEST_DELAY))))
    }

    /// Polls a task now, or after `delay`, or once its process is resumed.
    fn run(&self, task: TaskId, delay: Option<Duration>) {
        let Some(owner) = self.tasks.borrow().get(&task).map(|entry| entry.owner) else { return };
        if let Some(process) = owner.process() {
            let mut state = self.world.lock();
            if let Some(waiting) = state.process(process).and_then(|process| process.paused.as_mut()) {
                return waiting.push(Scheduled::Poll(task));
            } else if let Some(delay) = delay {
                return state.agenda.add(self.world.now() + delay, Scheduled::Poll(task));
            }
        }
        self.poll(task);
    }

    /// Polls a task, whether or not it was woken and its process is paused.
    pub(super) fn poll(&self, task: TaskId) {
        let taken = self.tasks.borrow_mut().get_mut(&task).and_then(|entry| {
            entry.waker.is_woken.store(false, Ordering::Relaxed);
            Some((entry.future.take()?, Waker::from(entry.waker.clone()), entry.owner))
        });
        let Some((mut future, waker, owner)) = taken else { return };
        self.world.lock().polling = task;
        let node = owner.process().map(|process| process.machine);
        let poll = trace::on_node(node, || future.as_mut().poll(&mut Context::from_waker(&waker)));
        // The borrow ends before the future is dropped.
        let mut tasks = self.tasks.borrow_mut();
        match tasks.get_mut(&task) {
            Some(entry) if poll.is_pending() => entry.future = Some(future),
            _ => {
                tasks.remove(&task);
                self.owned.borrow_mut().remove(&(owner, task));
            }
        }
    }
}
