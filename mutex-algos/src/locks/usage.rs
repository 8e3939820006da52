//! How much a node holds and wants, which for a client is limited.

use entente_core::NodeId;

use super::{MAX_CLIENT_BYTES, MAX_CLIENT_TICKETS};
use crate::Name;

/// A count of tickets, and of the bytes of their names and announcements.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Usage {
    tickets: usize,
    bytes: usize,
    /// The same for the requests that it has withdrawn, and had no answer to. The coordinator may have granted
    /// those, and then counts them against the client.
    withdrawn: (usize, usize),
}

#[inline]
fn size(name: &Name, announcement: Option<&str>) -> usize {
    name.len() + announcement.map_or(0, str::len)
}

impl Usage {
    /// Counts one more ticket of `node`, unless that is a client and has no room for it.
    #[inline]
    pub(super) fn add(&mut self, node: NodeId, name: &Name, announcement: Option<&str>) -> bool {
        let (tickets, bytes) = (self.tickets + 1, self.bytes + size(name, announcement));
        let fits = !node.is_client()
            || (tickets + self.withdrawn.0 <= MAX_CLIENT_TICKETS
                && bytes + self.withdrawn.1 <= MAX_CLIENT_BYTES);
        if fits {
            (self.tickets, self.bytes) = (tickets, bytes);
        }
        fits
    }

    #[inline]
    pub(super) fn remove(&mut self, name: &Name, announcement: Option<&str>) {
        (self.tickets, self.bytes) = (self.tickets - 1, self.bytes - size(name, announcement));
    }

    /// Counts a ticket's new announcement in place of its old one, unless a client has no room for it.
    pub(super) fn replace(&mut self, node: NodeId, old: Option<&str>, new: &str) -> bool {
        let bytes = self.bytes - old.map_or(0, str::len) + new.len();
        let fits = !node.is_client() || bytes <= self.bytes || bytes + self.withdrawn.1 <= MAX_CLIENT_BYTES;
        if fits {
            self.bytes = bytes;
        }
        fits
    }

    pub(super) fn begin_withdrawal(&mut self, name: &Name) {
        self.withdrawn = (self.withdrawn.0 + 1, self.withdrawn.1 + name.len());
    }

    pub(super) fn end_withdrawal(&mut self, name: &Name) {
        self.withdrawn = (self.withdrawn.0.saturating_sub(1), self.withdrawn.1.saturating_sub(name.len()));
    }

    /// No answer will come, since the node is to report again.
    pub(super) fn forget_withdrawals(&mut self) {
        self.withdrawn = (0, 0);
    }

    /// Whether it has half of what a client may.
    #[inline]
    pub(super) fn is_nearly_full(&self) -> bool {
        self.tickets + self.withdrawn.0 >= MAX_CLIENT_TICKETS / 2
            || self.bytes + self.withdrawn.1 >= MAX_CLIENT_BYTES / 2
    }

    pub(super) fn is_zero(&self) -> bool {
        self.tickets == 0
    }
}
