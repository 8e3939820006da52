//! A bounded queue between tasks.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::{Arc, Weak};
use std::task::Poll;

use openraft::OptionalSend;
use openraft::rt::{Mpsc, MpscReceiver, MpscSender, MpscWeakSender, SendError, TryRecvError};
use parking_lot::Mutex;

use super::wakers::Wakers;

/// Makes queues for openraft.
pub(crate) struct Queues;

struct Queue<T> {
    items: VecDeque<T>,
    capacity: usize,
    /// Whether either side has gone.
    closed: bool,
    wakers: Wakers,
}

/// One side of the queue. Dropping it closes the queue.
pub(crate) struct End<T>(Arc<Mutex<Queue<T>>>);
pub(crate) struct QueueSender<T>(Arc<End<T>>);
pub(crate) struct WeakQueueSender<T>(Weak<End<T>>);
pub(crate) struct QueueReceiver<T>(End<T>);

impl Mpsc for Queues {
    type Sender<T: OptionalSend> = QueueSender<T>;
    type Receiver<T: OptionalSend> = QueueReceiver<T>;
    type WeakSender<T: OptionalSend> = WeakQueueSender<T>;

    fn channel<T: Send>(capacity: usize) -> (QueueSender<T>, QueueReceiver<T>) {
        let queue = Queue { items: VecDeque::new(), capacity, closed: false, wakers: Wakers::default() };
        let queue = Arc::new(Mutex::new(queue));
        (QueueSender(Arc::new(End(queue.clone()))), QueueReceiver(End(queue)))
    }
}

impl<T: Send> MpscSender<Queues, T> for QueueSender<T> {
    async fn send(&self, item: T) -> Result<(), SendError<T>> {
        let shared = &self.0.0;
        poll_fn(|cx| match &mut *shared.lock() {
            queue if queue.closed || queue.items.len() < queue.capacity => Poll::Ready(()),
            queue => queue.wakers.add(cx),
        })
        .await;
        let mut queue = shared.lock();
        if queue.closed {
            return Err(SendError(item));
        }
        queue.items.push_back(item);
        queue.wakers.wake();
        Ok(())
    }

    fn downgrade(&self) -> WeakQueueSender<T> {
        WeakQueueSender(Arc::downgrade(&self.0))
    }
}

impl<T: Send> MpscWeakSender<Queues, T> for WeakQueueSender<T> {
    fn upgrade(&self) -> Option<QueueSender<T>> {
        self.0.upgrade().map(QueueSender)
    }
}

impl<T: Send> MpscReceiver<T> for QueueReceiver<T> {
    fn recv(&mut self) -> impl Future<Output = Option<T>> + Send {
        poll_fn(|cx| match self.try_recv() {
            Err(TryRecvError::Empty) => self.0.0.lock().wakers.add(cx),
            item => Poll::Ready(item.ok()),
        })
    }

    fn try_recv(&mut self) -> Result<T, TryRecvError> {
        let mut queue = self.0.0.lock();
        if queue.items.len() == queue.capacity {
            queue.wakers.wake();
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
        queue.wakers.wake();
    }
}

impl<T> Drop for QueueReceiver<T> {
    /// Drops the queued items, so that a task that waits for the answer to one learns that none will come.
    fn drop(&mut self) {
        let _dropped_once_unlocked = std::mem::take(&mut self.0.0.lock().items);
    }
}

impl<T> Clone for QueueSender<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Clone for WeakQueueSender<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
