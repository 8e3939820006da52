//! A worker: a process that holds one of our nodes, or a peer's clients, and takes orders on a pipe.

use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::Signal;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::load::{self, Client, Plan, now};
use crate::process::Process;
use crate::systems::{Name, Question, Session, Spec, System, Verdict};
use crate::witness::Witness;
use crate::workloads::bank::Pairs;
use crate::workloads::hot_key::Counting;

/// What each client of a load does, over and over.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Task {
    /// Locks and unlocks a new name.
    NewNames,
    /// The same with no thread for each client, in the system's own way. hiqlite's clients put instead.
    Multiplexed,
    /// Locks and unlocks the [`COMMON`] name, with nobody else at it.
    Alone,
    /// Locks and unlocks the [`COMMON`] name, and is in the witness's critical section for this long.
    /// Only a grant that changes the owner counts.
    Contend(PathBuf, Duration),
    /// Moves money between two places.
    Transfer,
    /// Writes one key.
    Put,
    /// Writes this many bytes to the [`COMMON`] key.
    Overwrite(usize),
    /// Adds one to a counter.
    Count(Counting),
}

/// What counting has cost a worker's clients.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Effort {
    pub(crate) tries: u64,
    pub(crate) slowest: Duration,
}

impl Effort {
    pub(crate) fn and(self, other: Self) -> Self {
        Self { tries: self.tries + other.tries, slowest: self.slowest.max(other.slowest) }
    }
}

static TRIES: AtomicU64 = AtomicU64::new(0);
static SLOWEST_NANOS: AtomicU64 = AtomicU64::new(0);

const COMMON: &str = "common";

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Order {
    /// Answered with `()` once the clients are ready, and, after the time to start at, with a tally.
    Load(Task, usize, Plan),
    /// Takes a lock as one owner, who keeps it. Answered with [`Taken`].
    Lock(String),
    /// Lets go of what that owner holds.
    Unlock,
    /// Takes and releases a new name, however long that takes. Answered with the time of the grant.
    Probe,
    /// Locks a new name every millisecond or so, for this long. Answered with the p99 of the waits.
    Sample(Duration),
    /// Answered with a number.
    Ask(Question),
    /// Answered with the [`Effort`] since it was last taken.
    TakeEffort,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Taken {
    pub(crate) began: u64,
    pub(crate) ended: u64,
    /// It was the victim of a deadlock, and has let go of all that it held.
    pub(crate) deadlocked: bool,
}

fn write(pipe: &mut impl Write, message: &impl Serialize) -> Result<()> {
    let bytes = postcard::to_stdvec(message)?;
    pipe.write_all(&[&bytes.len().to_le_bytes()[..], &bytes].concat())?;
    Ok(pipe.flush()?)
}

fn read<T: DeserializeOwned>(pipe: &mut impl Read) -> Result<T> {
    let mut length = [0; size_of::<usize>()];
    pipe.read_exact(&mut length)?;
    let mut bytes = vec![0; usize::from_le_bytes(length)];
    pipe.read_exact(&mut bytes)?;
    Ok(postcard::from_bytes(&bytes)?)
}

/// The benchmark's end of a worker.
pub(crate) struct Worker {
    pub(crate) process: Process,
    pub(crate) spec: Spec,
}

impl Worker {
    pub(crate) fn start(spec: Spec) -> Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        command.arg("--worker").stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut worker = Self { process: Process::start(&mut command, Signal::KILL)?, spec: spec.clone() };
        worker.send(&spec)?;
        worker.receive::<()>()?;
        Ok(worker)
    }

    pub(crate) fn send(&mut self, message: &impl Serialize) -> Result<()> {
        write(self.process.child.stdin.as_mut().context("the worker has been stopped")?, message)
    }

    pub(crate) fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        read(self.process.child.stdout.as_mut().expect("it is piped")).context("a worker has failed")
    }

    pub(crate) fn call<T: DeserializeOwned>(&mut self, order: &Order) -> Result<T> {
        self.send(order)?;
        self.receive()
    }

    pub(crate) fn ask(&mut self, question: Question) -> Result<i64> {
        self.call(&Order::Ask(question))
    }
}

fn reply(message: &impl Serialize) -> Result<()> {
    write(&mut io::stdout(), message)
}

/// The worker's own end. A failure ends it, with the reason on standard error.
pub(crate) fn serve() -> Result<()> {
    let system = read::<Spec>(&mut io::stdin())?.start()?;
    reply(&())?;
    let (mut current, mut clients) = (None, Vec::new());
    let mut owner: Option<Box<dyn Session>> = None;
    while let Ok(order) = read(&mut io::stdin()) {
        match order {
            Order::Load(task, count, plan) => {
                if current.as_ref() != Some(&(task.clone(), count)) {
                    clients.clear();
                    let threads = if task == Task::Multiplexed { 0 } else { count };
                    clients = (0..threads).map(|_| client(&task, &*system)).collect::<Result<_>>()?;
                    current = Some((task.clone(), count));
                }
                let gate =
                    || reply(&()).and_then(|()| read(&mut io::stdin())).expect("the benchmark is there");
                reply(&match task {
                    Task::Multiplexed => system.multiplex(count, plan, &gate)?,
                    _ => load::run(&mut clients, plan, gate)?,
                })?;
            }
            Order::Ask(question) => reply(&system.answer(question)?)?,
            Order::TakeEffort => reply(&Effort {
                tries: TRIES.swap(0, Relaxed),
                slowest: Duration::from_nanos(SLOWEST_NANOS.swap(0, Relaxed)),
            })?,
            order => {
                let session = owner.take().map_or_else(|| system.owner(), Ok)?;
                obey(order, &mut **owner.insert(session))?;
            }
        }
    }
    Ok(())
}

fn obey(order: Order, owner: &mut dyn Session) -> Result<()> {
    match order {
        Order::Lock(name) => {
            let (began, verdict, ended) = (now(), owner.lock(&name)?, now());
            let deadlocked = matches!(verdict, Verdict::Deadlock);
            if deadlocked {
                owner.unlock()?;
            }
            reply(&Taken { began, ended, deadlocked })
        }
        Order::Unlock => reply(&owner.unlock()?),
        Order::Probe => reply(&owner.probe()?),
        Order::Sample(span) => {
            let (mut name, mut waits, end) = (Name::new(), Vec::new(), now() + span.as_nanos() as u64);
            while now() < end {
                let began = now();
                owner.lock(name.next())?.token()?;
                waits.push(now() - began);
                owner.unlock()?;
                thread::sleep(Duration::from_millis(1));
            }
            waits.sort_unstable();
            reply(&Duration::from_nanos(waits[waits.len() * 99 / 100]))
        }
        _ => bail!("{order:?} is not for an owner"),
    }
}

fn client(task: &Task, system: &dyn System) -> Result<Client<'static>> {
    let (mut session, mut name, mut highest) = (system.session()?, Name::new(), 0);
    Ok(match task {
        Task::NewNames => Box::new(move || {
            session.lock(name.next())?.token()?;
            session.unlock().map(|()| 1)
        }),
        Task::Alone => Box::new(move || {
            let token = session.lock(COMMON)?.token()?;
            ensure!(token.is_none_or(|token| std::mem::replace(&mut highest, token) < token), "a token fell");
            session.unlock().map(|()| 1)
        }),
        Task::Contend(path, stay) => {
            let (witness, me, stay) = (Witness::open(path)?, name.owner(), *stay);
            Box::new(move || {
                let token = session.lock(COMMON)?.token()?;
                let handed_over = witness.visit(me, token, || thread::sleep(stay))?;
                session.unlock().map(|()| handed_over.into())
            })
        }
        Task::Transfer => {
            let mut pairs = Pairs::new(name.owner());
            Box::new(move || {
                let (from, to) = pairs.next();
                // Money goes both ways, so that neither place only pays.
                session.transfer([from, to], if from < to { 1 } else { -1 }).map(|()| 1)
            })
        }
        Task::Put => Box::new(move || session.put(name.next(), &[7; 256]).map(|()| 1)),
        Task::Overwrite(length) => {
            let value = vec![7; *length];
            Box::new(move || session.put(COMMON, &value).map(|()| 1))
        }
        &Task::Count(counting) => Box::new(move || {
            let began = now();
            TRIES.fetch_add(session.count(counting)?, Relaxed);
            SLOWEST_NANOS.fetch_max(now() - began, Relaxed);
            Ok(1)
        }),
        Task::Multiplexed => bail!("multiplexed clients have no threads"),
    })
}
