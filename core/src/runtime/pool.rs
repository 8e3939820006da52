//! A bounded pool of threads. It has none until there is work, and none again a little later.

use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use parking_lot::Mutex;

/// How long a thread waits for more work before it ends.
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);

type Job = Box<dyn FnOnce() + Send>;

pub(super) struct Pool {
    jobs: Sender<Job>,
    workers: Arc<Workers>,
}

struct Workers {
    name: &'static str,
    limit: usize,
    jobs: Receiver<Job>,
    counts: Mutex<Counts>,
}

#[derive(Default)]
struct Counts {
    threads: usize,
    /// The threads that have no job, less the jobs that have no thread.
    spare: isize,
}

impl Pool {
    pub(super) fn new(name: &'static str, limit: usize) -> Self {
        let (sender, jobs) = crossbeam_channel::unbounded();
        Self { jobs: sender, workers: Arc::new(Workers { name, limit, jobs, counts: Mutex::default() }) }
    }

    /// Runs `job` on a thread of the pool, at once unless the pool is at its limit.
    pub(super) fn run(&self, job: impl FnOnce() + Send + 'static) {
        self.jobs.send(Box::new(job)).expect("the pool holds the receiver too");
        let mut counts = self.workers.counts.lock();
        counts.spare -= 1;
        if counts.spare < 0 && counts.threads < self.workers.limit {
            let workers = self.workers.clone();
            match std::thread::Builder::new().name(workers.name.into()).spawn(move || workers.serve()) {
                Ok(_) => (counts.threads, counts.spare) = (counts.threads + 1, counts.spare + 1),
                Err(error) => {
                    tracing::error!(%error, "could not start a thread, so a task waits for another")
                }
            }
        }
    }
}

impl Workers {
    fn serve(&self) {
        loop {
            match self.jobs.recv_timeout(IDLE_TIMEOUT) {
                Ok(job) => {
                    job();
                    self.counts.lock().spare += 1;
                }
                Err(RecvTimeoutError::Timeout) => {
                    let mut counts = self.counts.lock();
                    if counts.spare > 0 {
                        (counts.threads, counts.spare) = (counts.threads - 1, counts.spare - 1);
                        return;
                    }
                }
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn jobs_run_side_by_side_up_to_the_limit_and_on_no_more_threads() {
        let (pool, together) = (Pool::new("test", 4), Arc::new(Barrier::new(4)));
        let (done, threads) = crossbeam_channel::unbounded();
        for _ in 0..100 {
            let (together, done) = (together.clone(), done.clone());
            pool.run(move || {
                together.wait();
                done.send(format!("{:?}", std::thread::current().id())).unwrap();
            });
        }
        assert_eq!(threads.iter().take(100).collect::<BTreeSet<_>>().len(), 4);
    }
}
