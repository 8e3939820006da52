//! Clients that keep a cluster busy while an operator works on it, and that check what it tells them.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use entente::{Error, Guard, Node, Operations};

use crate::support::{Cluster, until};

/// What the clients have been told, by this cluster and by those that it was founded from.
#[derive(Clone, Debug, Default)]
pub(crate) struct Told {
    /// The token of the last guard that was valid.
    pub(crate) token: u64,
    /// The highest revision that was read.
    pub(crate) revision: u64,
    /// The tokens of the guards whose writes were acknowledged. Each wrote a row with that as its key.
    pub(crate) written: BTreeSet<String>,
    /// How often a guard was lost, or a call failed.
    pub(crate) mishaps: usize,
}

pub(crate) struct Load {
    told: Arc<Mutex<Told>>,
    is_over: Arc<AtomicBool>,
    clients: Vec<(Node, JoinHandle<()>)>,
}

impl Load {
    /// Starts two clients that take one lock in turn. Every token and revision must be above those in `before`.
    pub(crate) fn start(cluster: &Cluster, before: Told) -> Self {
        let (told, is_over) = (Arc::new(Mutex::new(before)), Arc::new(AtomicBool::new(false)));
        let holder = Arc::new(Mutex::new(None));
        let client = |_| {
            let (node, told, holder, is_over) =
                (cluster.client(), told.clone(), holder.clone(), is_over.clone());
            let worker = node.clone();
            let work = move || {
                while !is_over.load(Ordering::Relaxed) {
                    if work_once(&worker, &told, &holder).is_err() && !is_over.load(Ordering::Relaxed) {
                        told.lock().unwrap().mishaps += 1;
                    }
                    thread::sleep(Duration::from_millis(10));
                }
            };
            (node, thread::spawn(work))
        };
        let load = Self { clients: (0..2).map(client).collect(), told, is_over };
        load.await_progress();
        load
    }

    pub(crate) fn told(&self) -> Told {
        self.told.lock().unwrap().clone()
    }

    #[track_caller]
    pub(crate) fn await_progress(&self) {
        let before = self.told().written.len();
        until("the clients get work done", || self.told().written.len() >= before + 10);
    }

    pub(crate) fn stop(self) -> Told {
        self.is_over.store(true, Ordering::Relaxed);
        for (node, thread) in self.clients {
            node.shutdown();
            thread.join().unwrap();
        }
        self.told.lock().unwrap().clone()
    }
}

fn work_once(node: &Node, told: &Mutex<Told>, holder: &Mutex<Option<Arc<Guard>>>) -> Result<(), Error> {
    /// Releases the lock, while the guard stays where the next holder looks at it.
    struct Release(Arc<Guard>);

    impl Drop for Release {
        fn drop(&mut self) {
            self.0.end();
        }
    }

    let held = Release(Arc::new(node.lock("ledger")?));
    let (guard, floor) = (&held.0, told.lock().unwrap().revision);
    {
        let (mut told, mut holder) = (told.lock().unwrap(), holder.lock().unwrap());
        let rival_was_valid = holder.as_ref().is_some_and(|last| last.is_valid());
        if guard.is_valid() {
            assert!(!rival_was_valid, "two holders at once");
            assert!(guard.token().get() > told.token, "the token went back: {guard:?} after {}", told.token);
            (told.token, *holder) = (guard.token().get(), Some(guard.clone()));
        }
    }
    let key = guard.token().to_string();
    let revision = node.replica()?.transact(|txn| {
        txn.fence(&**guard)?;
        txn.put("ledger", &key, "paid")?;
        txn.revision()
    })?;
    assert!(revision >= floor, "the revision went back: {revision} after {floor}");
    let mut told = told.lock().unwrap();
    told.revision = told.revision.max(revision);
    told.written.insert(key);
    Ok(())
}

impl Told {
    /// Demands, through the command, that each acknowledged row is there and that the next token is higher.
    #[track_caller]
    pub(crate) fn check(&self, cluster: &Cluster) {
        let rows = cluster.run("get ledger --json").json()["rows"].take();
        let keys = BTreeSet::from_iter(
            rows.as_array().unwrap().iter().map(|row| row["key"].as_str().unwrap().into()),
        );
        assert_eq!(self.written.difference(&keys).next(), None, "an acknowledged write is lost");
        let token = cluster.run("lock ledger -- printenv ENTENTE_TOKEN").ok();
        assert!(token.trim().parse::<u64>().unwrap() > self.token);
    }
}
