//! Requests that wait for a protocol's answer.

use std::collections::BTreeMap;
use std::{fmt, mem};

use crate::wait::{After, Answer, Reply, oneshot};

/// The callers that wait for answers of type `T`, each under the id `K` of its request.
///
/// A [`Host`](super::Host) keeps one, and answers from it as events come.
pub struct Pending<K, T>(BTreeMap<K, Reply<T>>);

impl<K: Ord + Send + 'static, T: Send + 'static> Pending<K, T> {
    /// Adds a caller, and gives the future of its answer. An earlier caller with that id gets `None`.
    #[inline]
    pub fn insert(&mut self, id: K, after: &mut After) -> Answer<T> {
        let (reply, answer) = oneshot();
        if let Some(earlier) = self.0.insert(id, reply) {
            after.discard(earlier);
        }
        answer
    }

    /// Answers a request, or gives `value` back if no caller has that id. The answer to a caller that has
    /// dropped its future is dropped.
    #[inline]
    pub fn answer(&mut self, id: &K, value: T, after: &mut After) -> Option<T> {
        let Some(reply) = self.0.remove(id) else { return Some(value) };
        drop(reply.send(value, after));
        None
    }

    /// Like [`answer`](Self::answer), for a caller that calls [`Runner::resumed`](super::Runner::resumed) once it has
    /// the answer.
    #[inline]
    pub fn answer_in_batch(&mut self, id: &K, value: T, after: &mut After) -> Option<T> {
        let Some(reply) = self.0.remove(id) else { return Some(value) };
        let is_awaited = reply.send(value, after).is_ok();
        after.answers += usize::from(is_awaited);
        None
    }

    /// Answers every request with what `value` makes of its id.
    pub fn answer_all(&mut self, mut value: impl FnMut(K) -> T, after: &mut After) {
        mem::take(&mut self.0).into_iter().for_each(|(id, reply)| drop(reply.send(value(id), after)));
    }

    /// Ends one request with no answer.
    #[inline]
    pub fn cancel(&mut self, id: &K, after: &mut After) {
        if let Some(reply) = self.0.remove(id) {
            reply.close(after);
        }
    }

    /// Ends every request with no answer.
    pub fn cancel_all(&mut self, after: &mut After) {
        mem::take(&mut self.0).into_values().for_each(|reply| reply.close(after));
    }

    /// Whether a caller has this id.
    pub fn contains(&self, id: &K) -> bool {
        self.0.contains_key(id)
    }

    /// The ids of the requests, in order.
    pub fn ids(&self) -> impl DoubleEndedIterator<Item = &K> + ExactSizeIterator {
        self.0.keys()
    }
}

impl<K, T> Default for Pending<K, T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K, T> fmt::Debug for Pending<K, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pending").field(&self.0.len()).finish()
    }
}
