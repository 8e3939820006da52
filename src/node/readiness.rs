//! Whether a node can do its work.

use std::time::Duration;

use super::Node;
use crate::error::Error;

/// A write is overdue after two leases, and a change of view after five, but neither sooner than this.
const LEAST_TIMEOUT: Duration = Duration::from_secs(1);

impl Node {
    /// Whether the node can do its work: the answer for a readiness probe. See [`readiness`](Self::readiness).
    pub fn is_ready(&self) -> bool {
        self.readiness().is_ok()
    }

    /// Says why the node can't do its work, if it can't. It doesn't wait.
    ///
    /// A node is ready while it has a lease from a majority, its disk answers, and its copy of the replicated
    /// store, if it keeps one, has a leader. It stays ready while other nodes come and go, and while either
    /// leader is replaced, unless that takes several times as long as it should.
    ///
    /// A client is ready while it hears a majority of the voters, and knows of a leader.
    pub fn readiness(&self) -> Result<(), Error> {
        let (parts, id) = (self.parts(), self.id());
        let serves = self.runner().turn(|turn| {
            turn.tick();
            if id.is_client() {
                return turn.protocol().is_connected();
            }
            let mut last_in_view = parts.last_in_view.lock();
            if turn.protocol().serving().is_some() {
                *last_in_view = Some(turn.now());
            }
            let timeout = LEAST_TIMEOUT.max(5 * self.longest_lease());
            last_in_view.is_some_and(|at| turn.now() < at + timeout) && turn.host().locks.has_lease()
        });
        self.why_stopped().map_or(Ok(()), Err)?;
        self.disk_readiness()?;
        if !serves {
            return Err(self.why_no_view());
        }
        match parts.replica.as_ref().and_then(|replica| replica.why_unavailable()) {
            Some(why) => Err(Error::NotReady(format!("node {id} can't use the replicated store: {why}"))),
            None => Ok(()),
        }
    }

    pub(super) fn disk_readiness(&self) -> Result<(), Error> {
        let (id, taken) = (self.id(), self.parts().writing_for());
        match taken > LEAST_TIMEOUT.max(2 * self.longest_lease()) {
            true => {
                Err(Error::NotReady(format!("a write to the disk of node {id} has taken {taken:.1?} so far")))
            }
            false => Ok(()),
        }
    }
}
