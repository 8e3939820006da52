//! A bounded queue between tasks.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::{Arc, Weak};
use std::task::Poll;

use openraft::OptionalSend;
use openraft::rt::{Mpsc, MpscReceiver, MpscSender, MpscWeakSender, SendError, TryRecvError};
use parking_lot::Mutex;

use super::{Runtime, Waiters};

struct Queue<T> {
    items: VecDeque<T>,
    capacity: usize,
    /// Whether either side has gone.
    closed: bool,
    waiters: Waiters,
}

/// One side of the queue. Dropping it closes the queue.
pub(crate) struct End<T>(Arc<Mutex<Queue<T>>>);
pub(crate) struct Sender<T>(Arc<End<T>>);
pub(crate) struct WeakSender<T>(Weak<End<T>>);
pub(crate) struct Receiver<T>(End<T>);

impl Mpsc for Runtime {
    type Sender<T: OptionalSend> = Sender<T>;
    type Receiver<T: OptionalSend> = Receiver<T>;
    type WeakSender<T: OptionalSend> = WeakSender<T>;

    fn channel<T: Send>(capacity: usize) -> (Sender<T>, Receiver<T>) {
        let queue = Queue { items: VecDeque::new(), capacity, closed: false, waiters: Waiters::default() };
        let queue = Arc::new(Mutex::new(queue));
        (Sender(Arc::new(End(queue.clone()))), Receiver(End(queue)))
    }
}

impl<T: Send> MpscSender<Runtime, T> for Sender<T> {
    async fn send(&self, item: T) -> Result<(), SendError<T>> {
        let shared = &self.0.0;
        poll_fn(|cx| match &mut *shared.lock() {
            queue if queue.closed || queue.items.len() < queue.capacity => Poll::Ready(()),
            queue => queue.waiters.add(cx),
        })
        .await;
        let mut queue = shared.lock();
        if queue.closed {
            return Err(SendError(item));
        }
        queue.items.push_back(item);
        queue.waiters.wake();
        Ok(())
    }

    fn downgrade(&self) -> WeakSender<T> {
        WeakSender(Arc::downgrade(&self.0))
    }
}

impl<T: Send> MpscWeakSender<Runtime, T> for WeakSender<T> {
    fn upgrade(&self) -> Option<Sender<T>> {
        self.0.upgrade().map(Sender)
    }
}

impl<T: Send> MpscReceiver<T> for Receiver<T> {
    fn recv(&mut self) -> impl Future<Output = Option<T>> + Send {
        poll_fn(|cx| match self.try_recv() {
            Err(TryRecvError::Empty) => self.0.0.lock().waiters.add(cx),
            item => Poll::Ready(item.ok()),
        })
    }

    fn try_recv(&mut self) -> Result<T, TryRecvError> {
        let mut queue = self.0.0.lock();
        if queue.items.len() == queue.capacity {
            queue.waiters.wake();
        }
        queue.items.pop_front().ok_or(if queue.closed {
            TryRecvError::Disconnected
        } else {
            TryRecvError::Empty
        })
    }
}

impl<T> Drop for End<T> {
    fn drop(&mut self) {
        let mut queue = self.0.lock();
        queue.closed = true;
        queue.waiters.wake();
    }
}

impl<T> Drop for Receiver<T> {
    /// Whoever waits for the answer to a queued item learns that none will come.
    fn drop(&mut self) {
        let _dropped_once_unlocked = std::mem::take(&mut self.0.0.lock().items);
    }
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Clone for WeakSender<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
