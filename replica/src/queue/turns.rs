//! The turns that one transaction has, or waits for.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use entente_txn::internal::{Key, enclosing_closures};
use entente_txn::{Attempt, Error};
use futures_util::FutureExt;

use super::{Claim, MAX_KEYS, ToQueue};
use crate::host::PendingResponse;
use crate::instance::Instance;
use crate::protocol::Request;

/// Dropping it passes the turns on.
pub(crate) struct Turns {
    instance: Arc<Instance>,
    attempt: Attempt,
    briefly: bool,
    /// The keys that it has waited for.
    keys: Vec<Key>,
    waiting: Option<(Key, PendingResponse)>,
}

impl Turns {
    pub(crate) fn new(instance: Arc<Instance>, attempt: Attempt, briefly: bool) -> Self {
        Self { instance, attempt, briefly, keys: Vec::new(), waiting: None }
    }

    /// Waits for the turn on a key. It gives `false` if there was no need to ask for it.
    pub(crate) fn poll(&mut self, cx: &mut Context<'_>, key: &Key) -> Poll<Result<bool, Error>> {
        if self.keys.contains(key) || self.keys.len() == MAX_KEYS {
            return Poll::Ready(Ok(false));
        }
        self.waiting.take_if(|(other, _)| other != key);
        let (_, answer) = self.waiting.get_or_insert_with(|| {
            let enclosing = enclosing_closures(self.attempt.id);
            let claim = Claim { attempt: self.attempt, key: key.clone(), briefly: self.briefly, enclosing };
            (key.clone(), self.instance.request(Request::Queue(ToQueue::Claim(claim))))
        });
        let answer = ready!(answer.poll_unpin(cx));
        self.waiting = None;
        self.keys.push(key.clone());
        Poll::Ready(answer.ok_or(Error::Closed)?.map(|_| true))
    }

    pub(crate) fn is_waiting(&self) -> bool {
        self.waiting.is_some()
    }
}

impl Drop for Turns {
    fn drop(&mut self) {
        drop(self.instance.request(Request::Queue(ToQueue::Leave(self.attempt.id))));
    }
}
