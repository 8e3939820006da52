//! A value that tasks can wait to see changed.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use openraft::rt::watch::SendError;
use openraft::rt::{RecvError, Watch, WatchReceiver, WatchSender};
use openraft::{OptionalSend, OptionalSync};
use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use super::wakers::Wakers;

/// Makes watched values for openraft.
pub(crate) struct Watches;

struct Watched<T> {
    value: RwLock<T>,
    changes: Mutex<Changes>,
}

#[derive(Default)]
struct Changes {
    version: u64,
    closed: bool,
    wakers: Wakers,
}

/// What all senders share. Dropping it closes the channel.
struct Senders<T>(Arc<Watched<T>>);
pub(crate) struct ValueSender<T>(Arc<Senders<T>>);

pub(crate) struct ValueReceiver<T> {
    shared: Arc<Watched<T>>,
    seen: u64,
}

impl Watch for Watches {
    type Sender<T: OptionalSend + OptionalSync> = ValueSender<T>;
    type Receiver<T: OptionalSend + OptionalSync> = ValueReceiver<T>;
    type Ref<'a, T: OptionalSend + 'a> = RwLockReadGuard<'a, T>;

    fn channel<T: Send + Sync>(value: T) -> (ValueSender<T>, ValueReceiver<T>) {
        let shared = Arc::new(Watched { value: RwLock::new(value), changes: Mutex::default() });
        (ValueSender(Arc::new(Senders(shared.clone()))), ValueReceiver { shared, seen: 0 })
    }
}

impl<T: Send + Sync> WatchSender<Watches, T> for ValueSender<T> {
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
            let mut changes = self.0.0.changes.lock();
            changes.version += 1;
            changes.wakers.wake();
        }
        modified
    }

    fn borrow_watched(&self) -> RwLockReadGuard<'_, T> {
        self.0.0.value.read()
    }

    fn subscribe(&self) -> ValueReceiver<T> {
        ValueReceiver { shared: self.0.0.clone(), seen: self.0.0.changes.lock().version }
    }
}

impl<T: Send + Sync> WatchReceiver<Watches, T> for ValueReceiver<T> {
    async fn changed(&mut self) -> Result<(), RecvError> {
        poll_fn(|cx| match &mut *self.shared.changes.lock() {
            changes if std::mem::replace(&mut self.seen, changes.version) != changes.version => {
                Poll::Ready(Ok(()))
            }
            changes if changes.closed => Poll::Ready(Err(RecvError(()))),
            changes => changes.wakers.add(cx),
        })
        .await
    }

    fn borrow_watched(&self) -> RwLockReadGuard<'_, T> {
        self.shared.value.read()
    }

    fn borrow_and_update(&mut self) -> RwLockReadGuard<'_, T> {
        self.seen = self.shared.changes.lock().version;
        self.shared.value.read()
    }
}

impl<T> Drop for Senders<T> {
    fn drop(&mut self) {
        let mut changes = self.0.changes.lock();
        changes.closed = true;
        changes.wakers.wake();
    }
}

impl<T> Clone for ValueSender<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Clone for ValueReceiver<T> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), seen: self.seen }
    }
}
