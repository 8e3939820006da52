//! The reads and writes that every kind of transaction offers.

use std::future::poll_fn;
use std::task::{Context, Poll};

use entente_core::FencingToken;

use crate::kv::enclosing::blocking;
use crate::{Error, Fence, KeyRange};

/// Keys and values, in the order of the keys.
pub type Rows = Vec<(Vec<u8>, Vec<u8>)>;

/// The polls on which a kind of transaction builds its [`Operations`].
///
/// A poll that returns `Pending` wakes the waker when it is worth repeating, with the same arguments.
pub trait PollOperations {
    /// Polls a read of one key.
    fn poll_get(
        &mut self,
        cx: &mut Context<'_>,
        table: &str,
        key: &[u8],
    ) -> Poll<Result<Option<Vec<u8>>, Error>>;

    /// Polls a write of one key, or its deletion if `value` is `None`.
    fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        table: &str,
        key: &[u8],
        value: Option<&[u8]>,
    ) -> Poll<Result<(), Error>>;

    /// Polls a read of a range.
    fn poll_scan(&mut self, cx: &mut Context<'_>, table: &str, range: &KeyRange)
    -> Poll<Result<Rows, Error>>;

    /// Polls making the commit conditional on a token for a name.
    fn poll_fence(
        &mut self,
        cx: &mut Context<'_>,
        name: &str,
        token: FencingToken,
    ) -> Poll<Result<(), Error>>;

    /// Ends the transaction with `error`, unless it has ended already.
    fn end_with(&mut self, error: Error);

    /// Gives up the operation that is pending, if any.
    fn cancel(&mut self);

    /// Polls a read of a key that will be written next.
    fn poll_get_for_update(
        &mut self,
        cx: &mut Context<'_>,
        table: &str,
        key: &[u8],
    ) -> Poll<Result<Option<Vec<u8>>, Error>> {
        self.poll_get(cx, table, key)
    }
}

/// Reading and writing within a transaction, by blocking or by a future.
///
/// A transaction sees its own writes. Its futures work on any executor, and hold nothing before they
/// are polled; dropping one gives up its wait and leaves the transaction open. What a transaction has
/// read is sure to survive a crash only once it has committed.
///
/// Only Entente's crates implement it.
pub trait Operations: PollOperations {
    /// Reads a key.
    fn get(&mut self, table: &str, key: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>, Error> {
        blocking(self.get_async(table, key))
    }

    /// Reads a key and claims it for writing at once. Two transactions that each read a key and then
    /// write it can't both commit; with this, the second waits for the first instead. Only under
    /// [`Optimistic`](crate::Concurrency::Optimistic) is it a plain read.
    fn get_for_update(&mut self, table: &str, key: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>, Error> {
        blocking(self.get_for_update_async(table, key))
    }

    /// Sets a key. A table exists when it has keys.
    fn put(&mut self, table: &str, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Result<(), Error> {
        blocking(self.put_async(table, key, value))
    }

    /// Removes a key, if it is there.
    fn delete(&mut self, table: &str, key: impl AsRef<[u8]>) -> Result<(), Error> {
        blocking(self.delete_async(table, key))
    }

    /// Reads the rows in a range, such as `..`, `"a".."m"` or a [`KeyRange`].
    fn scan(&mut self, table: &str, range: impl Into<KeyRange>) -> Result<Rows, Error> {
        blocking(self.scan_async(table, range))
    }

    /// Makes the commit conditional on `guard`. It is refused with [`Error::Fenced`] if the guard is lost now, or if
    /// a transaction under a higher token of the same name has committed on this store by then.
    ///
    /// It holds for the whole transaction, even if it is called in a nested one that aborts. The guard must be
    /// exclusive, and the transaction one that may write. Any error from it ends the transaction.
    fn fence(&mut self, guard: &impl Fence) -> Result<(), Error> {
        blocking(self.fence_async(guard))
    }

    /// [`get`](Self::get) as a future.
    fn get_async(
        &mut self,
        table: &str,
        key: impl AsRef<[u8]>,
    ) -> impl Future<Output = Result<Option<Vec<u8>>, Error>> {
        run(self, move |txn, cx| txn.poll_get(cx, table, key.as_ref()))
    }

    /// [`get_for_update`](Self::get_for_update) as a future.
    fn get_for_update_async(
        &mut self,
        table: &str,
        key: impl AsRef<[u8]>,
    ) -> impl Future<Output = Result<Option<Vec<u8>>, Error>> {
        run(self, move |txn, cx| txn.poll_get_for_update(cx, table, key.as_ref()))
    }

    /// [`put`](Self::put) as a future.
    fn put_async(
        &mut self,
        table: &str,
        key: impl AsRef<[u8]>,
        value: impl AsRef<[u8]>,
    ) -> impl Future<Output = Result<(), Error>> {
        run(self, move |txn, cx| txn.poll_write(cx, table, key.as_ref(), Some(value.as_ref())))
    }

    /// [`delete`](Self::delete) as a future.
    fn delete_async(
        &mut self,
        table: &str,
        key: impl AsRef<[u8]>,
    ) -> impl Future<Output = Result<(), Error>> {
        run(self, move |txn, cx| txn.poll_write(cx, table, key.as_ref(), None))
    }

    /// [`scan`](Self::scan) as a future.
    fn scan_async(
        &mut self,
        table: &str,
        range: impl Into<KeyRange>,
    ) -> impl Future<Output = Result<Rows, Error>> {
        let range = range.into();
        run(self, move |txn, cx| txn.poll_scan(cx, table, &range))
    }

    /// [`fence`](Self::fence) as a future.
    fn fence_async(&mut self, guard: &impl Fence) -> impl Future<Output = Result<(), Error>> {
        let fence = guard.name_and_token();
        run(self, move |txn, cx| {
            let fenced = match &fence {
                Ok((name, token)) => txn.poll_fence(cx, name, *token),
                Err(error) => Poll::Ready(Err(error.clone())),
            };
            // Otherwise a caller that overlooks the error would commit with no fence.
            fenced.map(|fenced| fenced.inspect_err(|error| txn.end_with(error.clone())))
        })
    }
}

async fn run<T: Operations + ?Sized, R>(
    txn: &mut T,
    mut poll: impl FnMut(&mut T, &mut Context<'_>) -> Poll<R>,
) -> R {
    let pending = OnDrop::new(txn, T::cancel);
    let result = poll_fn(|cx| poll(pending.owner, cx)).await;
    pending.disarm();
    result
}

/// Cleans up after a future that is dropped in the middle of a wait.
pub(crate) struct OnDrop<'a, T: ?Sized> {
    pub(crate) owner: &'a mut T,
    action: fn(&mut T),
}

impl<'a, T: ?Sized> OnDrop<'a, T> {
    pub(crate) fn new(owner: &'a mut T, action: fn(&mut T)) -> Self {
        Self { owner, action }
    }

    pub(crate) fn disarm(self) {
        std::mem::forget(self);
    }
}

impl<T: ?Sized> Drop for OnDrop<'_, T> {
    fn drop(&mut self) {
        (self.action)(self.owner);
    }
}
