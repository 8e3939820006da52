//! Running the coordinator's tasks, and the foreign code within them.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::{Pin, pin};
use std::task::Poll;

use entente_core::runtime::{Failure, Handle, TaskKind};

use super::participant::Fault;
use crate::{Error, TransactionId};

/// A call to a participant or a log whose type is erased.
pub(super) type BoxedCall<'a, T> = Pin<Box<dyn Future<Output = Result<T, Fault>> + Send + 'a>>;

/// Starts a task. The protocol would wait for its result for ever, so the node fails if it can't be started.
pub(super) fn spawn(runtime: &Handle, kind: TaskKind, task: impl Future<Output = ()> + Send + 'static) {
    if let Err(error) = runtime.spawn(kind, task) {
        runtime.fail(Failure::Other(format!("could not start a task for two-phase commit: {error}")));
    }
}

/// Awaits a call, and turns a panic into [`Error::Unknown`], since the call may have taken effect before it.
pub(super) async fn catching<T>(
    id: TransactionId,
    call: impl Future<Output = Result<T, Fault>>,
) -> Result<T, Fault> {
    let panicked = |_| Poll::Ready(Err(Error::Unknown { id, cause: "the call panicked".into() }.into()));
    let mut call = pin!(call);
    poll_fn(|cx| catch_unwind(AssertUnwindSafe(|| call.as_mut().poll(cx))).unwrap_or_else(panicked)).await
}
