//! SIGKILL of the coordinator, or of a server, at each step of a commit.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;
use std::{env, thread};

use entente_io::FileStorage;
use entente_txn::commit::postgres::Postgres;
use entente_txn::commit::{Coordinator, Fault, Outcome, Participant};
use entente_txn::{TransactionId, Vote};

use super::servers::{Servers, databases, transfer, until};

const STEPS: [&str; 6] = [
    "the work is done",
    "one has prepared",
    "both have prepared",
    "it is decided",
    "one has committed",
    "both have",
];

/// A database whose calls wait for their turn, and which runs `strike` when a given step has been reached.
struct Staged {
    database: Postgres,
    place: usize,
    /// How many of the four calls have been made.
    calls: Arc<AtomicUsize>,
    strike: Arc<dyn Fn(usize) + Send + Sync>,
}

impl Staged {
    async fn staged<T>(&self, phase: usize, call: impl Future<Output = T>) -> T {
        let turn = 2 * phase + self.place;
        until(|| self.calls.load(SeqCst) >= turn);
        if self.calls.load(SeqCst) > turn {
            return call.await;
        } else if self.place == 0 {
            (self.strike)(3 * phase);
        }
        let result = call.await;
        (self.strike)(3 * phase + self.place + 1);
        self.calls.fetch_add(1, SeqCst);
        result
    }
}

impl Participant for Staged {
    fn name(&self) -> &str {
        self.database.name()
    }

    async fn prepare(&self, id: TransactionId) -> Result<Vote, Fault> {
        self.staged(0, self.database.prepare(id)).await
    }

    async fn commit(&self, id: TransactionId) -> Result<(), Fault> {
        self.staged(1, self.database.commit(id)).await
    }

    fn local_id(&self, id: TransactionId) -> Option<String> {
        self.database.local_id(id)
    }

    async fn commit_checked(&self, id: TransactionId, local_id: &str) -> Result<(), Fault> {
        self.staged(1, self.database.commit_checked(id, local_id)).await
    }

    async fn abort(&self, id: TransactionId) -> Result<(), Fault> {
        self.database.abort(id).await
    }

    async fn prepared(&self) -> Result<Vec<TransactionId>, Fault> {
        self.database.prepared().await
    }
}

fn open(
    state: &Path,
    databases: &[Postgres; 2],
    strike: impl Fn(usize) + Send + Sync + 'static,
) -> Coordinator {
    let (calls, strike) = (Arc::<AtomicUsize>::default(), Arc::new(strike));
    let staged = |place: usize| Staged {
        database: databases[place].clone(),
        place,
        calls: calls.clone(),
        strike: strike.clone(),
    };
    let builder = Coordinator::builder().patience(Duration::from_millis(200));
    builder.participant(staged(0)).participant(staged(1)).open(FileStorage::open(state).unwrap()).unwrap()
}

#[test]
#[ignore = "it is the process that another test kills"]
fn doomed_coordinator() {
    let (Some(state), Ok(last)) = (env::var_os("ENTENTE_DOOMED_STATE"), env::var("ENTENTE_DOOMED_STEP"))
    else {
        return;
    };
    let databases = databases();
    let coordinator = open(state.as_ref(), &databases, move |step| {
        if STEPS[step] == last {
            eprintln!("reached");
            thread::sleep(Duration::from_secs(600));
        }
    });
    let mut txn = coordinator.begin();
    eprintln!("{}", txn.id());
    transfer(&databases, &mut txn).and_then(|()| Ok(txn.commit()?)).unwrap();
    thread::sleep(Duration::from_secs(600));
}

#[test]
fn a_coordinator_killed_at_any_step_conserves_the_money_and_leaves_nothing_prepared() {
    let Some(servers) = Servers::get() else { return };
    let (state, mut moved) = (tempfile::tempdir().unwrap(), 0);
    for (step, name) in STEPS.into_iter().enumerate() {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", "postgres::kills::doomed_coordinator", "--ignored", "--nocapture"]);
        command.env("ENTENTE_DOOMED_STATE", state.path()).env("ENTENTE_DOOMED_STEP", name);
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let lines: Vec<_> =
            BufReader::new(child.stderr.take().unwrap()).lines().take(2).map(Result::unwrap).collect();
        child.kill().and_then(|()| child.wait()).unwrap();
        assert_eq!(lines[1], "reached", "{lines:?}");
        let left = [0, 1].map(|server| servers.prepared(server).len());
        assert_eq!(left, [[0, 0], [1, 0], [1, 1], [1, 1], [0, 1], [0, 0]][step], "{name}");

        let builder =
            databases().into_iter().fold(Coordinator::builder(), |builder, it| builder.participant(it));
        let coordinator = builder.open(FileStorage::open(state.path()).unwrap()).unwrap();
        servers.until_nothing_is_prepared();
        moved += if step >= 3 { 10 } else { 0 };
        assert_eq!(servers.money(), [100 - moved, 100 + moved], "{name}");
        assert_eq!(coordinator.outcome(lines[0].parse().unwrap()), Outcome::from(Some(step >= 3)), "{name}");
        coordinator.close();
        assert_eq!(coordinator.heuristic_outcomes(), [], "{name}");
    }
}

#[test]
fn a_server_killed_at_any_step_conserves_the_money_and_leaves_nothing_prepared() {
    let Some(servers) = Servers::get().map(Arc::new) else { return };
    let mut moved = 0;
    for (victim, last) in
        [0, 1].into_iter().flat_map(|victim| (0..STEPS.len()).map(move |step| (victim, step)))
    {
        let (state, databases, (killed, is_dead)) =
            (tempfile::tempdir().unwrap(), databases(), std::sync::mpsc::channel());
        let killer = Arc::downgrade(&servers);
        let coordinator = open(state.path(), &databases, move |step| {
            if step == last {
                killer.upgrade().unwrap().control("kill", victim, None);
                killed.send(()).unwrap();
            }
        });
        let committed = coordinator.try_transact(|txn| transfer(&databases, txn));
        assert_eq!(committed.is_ok(), last > victim, "server {victim} when {}: {committed:?}", STEPS[last]);
        is_dead.recv().unwrap();
        servers.control("restart", victim, None);
        servers.until_nothing_is_prepared();
        moved += if committed.is_ok() { 10 } else { 0 };
        assert_eq!(servers.money(), [100 - moved, 100 + moved], "server {victim} when {}", STEPS[last]);
        assert_eq!(coordinator.heuristic_outcomes(), [], "server {victim} when {}", STEPS[last]);
    }
}
