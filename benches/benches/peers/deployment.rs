//! One system, up and running: its servers if it has any, and the workers that use it.

use std::cell::RefCell;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use tempfile::TempDir;

use crate::contest::{Contender, Role};
use crate::load::{Plan, Tally, Until, now};
use crate::process::Process;
use crate::systems::Spec;
use crate::worker::{Order, Task, Worker};

pub(crate) struct Deployment {
    pub(crate) name: &'static str,
    /// Of our nodes, the leader is the last.
    pub(crate) workers: RefCell<Vec<Worker>>,
    pub(crate) servers: Vec<Server>,
    pub(crate) directory: TempDir,
}

pub(crate) struct Server {
    pub(crate) process: Process,
    pub(crate) port: u16,
    /// It starts the server again.
    pub(crate) command: Command,
}

impl Deployment {
    pub(crate) fn new(
        name: &'static str,
        directory: TempDir,
        servers: Vec<Server>,
        specs: impl IntoIterator<Item = Spec>,
    ) -> Result<Self> {
        let workers = specs.into_iter().map(Worker::start).collect::<Result<Vec<_>>>()?.into();
        Ok(Self { name, workers, servers, directory })
    }

    /// Runs `clients[n]` clients in worker `n`, all at once.
    pub(crate) fn run(&self, task: &Task, clients: &[usize], plan: Plan) -> Result<Tally> {
        let mut workers = self.workers.borrow_mut();
        let mut busy = Vec::from_iter(workers.iter_mut().zip(clients).filter(|(_, count)| **count > 0));
        for (worker, count) in &mut busy {
            worker.call::<()>(&Order::Load(task.clone(), **count, plan))?;
        }
        // A time ahead, or on one core the first to be told would run alone before the next is.
        let start = now() + 2_000_000;
        busy.iter_mut().try_for_each(|(worker, _)| worker.send(&start))?;
        busy.iter_mut().try_fold(Tally::default(), |all, (worker, _)| Ok(all.merge(worker.receive()?)))
    }

    pub(crate) fn contender<'a>(&'a self, task: Task, clients: &'a [usize]) -> Contender<'a> {
        let role = if self.servers.is_empty() { Role::Ours } else { Role::Peer };
        self.contender_as(self.name, role, task, clients)
    }

    pub(crate) fn contender_as<'a>(
        &'a self,
        name: &str,
        role: Role,
        task: Task,
        clients: &'a [usize],
    ) -> Contender<'a> {
        Contender::new(name, role, move |plan| self.run(&task, clients, plan))
    }

    /// The task of contending for one lock, and holding it for `stay`.
    pub(crate) fn contend(&self, stay: Duration) -> Task {
        Task::Contend(self.directory.path().join("witness"), stay)
    }

    /// Checks that three workers exclude each other, with holds that are long enough to overlap.
    pub(crate) fn check_exclusion(&self) -> Result<()> {
        let plan = Plan { until: Until::Steps(5), stride: 1 };
        self.run(&self.contend(Duration::from_millis(1)), &[1, 1, 1], plan).map(drop)
    }
}
