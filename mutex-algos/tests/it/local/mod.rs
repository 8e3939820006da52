//! The in-process primitives on real threads. `tests/loom.rs` has their interleavings.

mod buffer;
mod locks;
mod semaphore;

use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::Duration;

const MOMENT: Duration = Duration::from_millis(5);

/// Turns a hang into a failure.
fn fail_on_hang(test: impl FnOnce() + Send + 'static) {
    let (running, ended) = mpsc::channel::<()>();
    let test = thread::spawn(move || {
        let _running = running;
        test();
    });
    assert_eq!(
        ended.recv_timeout(Duration::from_secs(120)),
        Err(mpsc::RecvTimeoutError::Disconnected),
        "hung"
    );
    test.join().unwrap();
}

fn until(condition: impl Fn() -> bool) {
    while !condition() {
        thread::sleep(Duration::from_millis(1));
    }
}

struct OnWake<F>(F);

impl<F: Fn()> Wake for OnWake<F> {
    fn wake(self: Arc<Self>) {
        self.0();
    }
}

/// A waker that runs `action`, and drops what that has captured with its last clone.
fn waker(action: impl Fn() + Send + Sync + 'static) -> Waker {
    Waker::from(Arc::new(OnWake(action)))
}

fn poll<F: Future + Unpin>(future: &mut F, waker: &Waker) -> Poll<F::Output> {
    Pin::new(future).poll(&mut Context::from_waker(waker))
}

fn block_on<F: Future>(future: F) -> F::Output {
    let me = thread::current();
    let (waker, mut future) = (waker(move || me.unpark()), pin!(future));
    loop {
        match poll(&mut future, &waker) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}

/// A future that is polled by hand, with a fresh waker each time.
struct Task<F> {
    future: Pin<Box<F>>,
    wakes: Arc<AtomicUsize>,
}

impl<F: Future + Send> Task<F> {
    /// Polls it once, and expects it to wait.
    fn waiting(future: F) -> Self {
        let mut task = Self { future: Box::pin(future), wakes: Arc::default() };
        assert!(task.poll().is_pending());
        task
    }

    fn poll(&mut self) -> Poll<F::Output> {
        self.wakes = Arc::default();
        let wakes = Arc::clone(&self.wakes);
        poll(&mut self.future, &waker(move || _ = wakes.fetch_add(1, SeqCst)))
    }

    /// Whether the waker of the latest poll was woken.
    fn woken(&self) -> bool {
        self.wakes.load(SeqCst) > 0
    }
}
