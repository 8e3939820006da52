//! A value that tasks can wait to see changed.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use openraft::rt::watch::SendError;
use openraft::rt::{RecvError, Watch, WatchReceiver, WatchSender};
use openraft::{OptionalSend, OptionalSync};
use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use super::{Runtime, Waiters};

struct Shared<T> {
    value: RwLock<T>,
    news: Mutex<News>,
}

#[derive(Default)]
struct News {
    version: u64,
    closed: bool,
    waiters: Waiters,
}

/// What all senders share. Dropping it closes the channel.
struct Source<T>(Arc<Shared<T>>);
pub(crate) struct Sender<T>(Arc<Source<T>>);

pub(crate) struct Receiver<T> {
    shared: Arc<Shared<T>>,
    seen: u64,
}

impl Watch for Runtime {
    type Sender<T: OptionalSend + OptionalSync> = Sender<T>;
    type Receiver<T: OptionalSend + OptionalSync> = Receiver<T>;
    type Ref<'a, T: OptionalSend + 'a> = RwLockReadGuard<'a, T>;

    fn channel<T: Send + Sync>(value: T) -> (Sender<T>, Receiver<T>) {
        let shared = Arc::new(Shared { value: RwLock::new(value), news: Mutex::default() });
        (Sender(Arc::new(Source(shared.clone()))), Receiver { shared, seen: 0 })
    }
}

impl<T: Send + Sync> WatchSender<Runtime, T> for Sender<T> {
    fn send(&self, value: T) -> Result<(), SendError<T>> {
        if Arc::strong_count(&self.0.0) == 1 {
            return Err(SendError(value));
        }
        self.send_if_modified(|current| {
            *current = value;
            true
        });
        Ok(())
    }

    fn send_if_modified<F: FnOnce(&mut T) -> bool>(&self, modify: F) -> bool {
        let modified = modify(&mut self.0.0.value.write());
        if modified {
            let mut news = self.0.0.news.lock();
            news.version += 1;
            news.waiters.wake();
        }
        modified
    }

    fn borrow_watched(&self) -> RwLockReadGuard<'_, T> {
        self.0.0.value.read()
    }

    fn subscribe(&self) -> Receiver<T> {
        Receiver { shared: self.0.0.clone(), seen: self.0.0.news.lock().version }
    }
}

impl<T: Send + Sync> WatchReceiver<Runtime, T> for Receiver<T> {
    async fn changed(&mut self) -> Result<(), RecvError> {
        poll_fn(|cx| match &mut *self.shared.news.lock() {
            news if std::mem::replace(&mut self.seen, news.version) != news.version => Poll::Ready(Ok(())),
            news if news.closed => Poll::Ready(Err(RecvError(()))),
            news => news.waiters.add(cx),
        })
        .await
    }

    fn borrow_watched(&self) -> RwLockReadGuard<'_, T> {
        self.shared.value.read()
    }

    fn borrow_and_update(&mut self) -> RwLockReadGuard<'_, T> {
        self.seen = self.shared.news.lock().version;
        self.shared.value.read()
    }
}

impl<T> Drop for Source<T> {
    fn drop(&mut self) {
        let mut news = self.0.news.lock();
        news.closed = true;
        news.waiters.wake();
    }
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Clone for Receiver<T> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), seen: self.seen }
    }
}
