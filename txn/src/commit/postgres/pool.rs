//! Threads for the blocking driver. There are none until it is called, and none again a while after.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

const LINGER: Duration = Duration::from_secs(15);

/// A pool in which each job gets a thread at once. A limit would let prepares that wait for a lock keep out
/// the commit that frees it. A job needs a connection, so the server's limit on those bounds the threads.
#[derive(Clone, Default)]
pub(super) struct Pool(Arc<(Mutex<Jobs>, Condvar)>);

#[derive(Default)]
struct Jobs {
    tasks: VecDeque<Box<dyn FnOnce() + Send>>,
    idle: usize,
    closed: bool,
}

impl Pool {
    pub(super) fn run(&self, task: impl FnOnce() + Send + 'static) {
        let mut state = self.0.0.lock();
        state.tasks.push_back(Box::new(task));
        if state.idle >= state.tasks.len() {
            self.0.1.notify_one();
            return;
        }
        drop(state);
        let pool = self.clone();
        if let Err(error) =
            std::thread::Builder::new().name("entente-postgres".into()).spawn(move || pool.serve())
        {
            tracing::error!(%error, "no thread to be had, so a transaction's work waits for another");
        }
    }

    fn serve(&self) {
        let mut state = self.0.0.lock();
        loop {
            while let Some(task) = state.tasks.pop_front() {
                MutexGuard::unlocked(&mut state, task);
            }
            state.idle += 1;
            let over = state.closed || self.0.1.wait_for(&mut state, LINGER).timed_out();
            state.idle -= 1;
            if over && state.tasks.is_empty() {
                return;
            }
        }
    }

    /// Ends each thread once there is nothing for it to do.
    pub(super) fn close(&self) {
        self.0.0.lock().closed = true;
        self.0.1.notify_all();
    }
}
