//! The way back into the protocol, for the work that it hands out.

use std::mem;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::protocol::Request;

/// Hands requests to the protocol, and returns whether it is running.
type Submit = Box<dyn Fn(&mut dyn Iterator<Item = Request>) -> bool + Send + Sync>;

/// Makes requests of the protocol, without keeping it running. Clones are the same requester.
///
/// The protocol hands out work while its runner is still starting. The results of that work are kept until
/// the requester is [connected](Self::connect).
#[derive(Clone, Default)]
pub(super) struct Requester(Arc<(OnceLock<Submit>, Mutex<Vec<Request>>)>);

impl Requester {
    pub(super) fn connect(
        &self,
        submit: impl Fn(&mut dyn Iterator<Item = Request>) -> bool + Send + Sync + 'static,
    ) {
        let (connected, early) = &*self.0;
        let mut kept = early.lock();
        let (submit, requests) = (connected.get_or_init(|| Box::new(submit)), mem::take(&mut *kept));
        drop(kept);
        submit(&mut requests.into_iter());
    }

    /// Returns `false` if the protocol has stopped, and so has ignored the requests.
    pub(super) fn request(&self, requests: impl IntoIterator<Item = Request>) -> bool {
        let (connected, early) = &*self.0;
        if connected.get().is_none() {
            let mut kept = early.lock();
            if connected.get().is_none() {
                kept.extend(requests);
                return true;
            }
        }
        connected.get().is_some_and(|submit| submit(&mut requests.into_iter()))
    }

    pub(super) fn is_running(&self) -> bool {
        self.request([])
    }
}
