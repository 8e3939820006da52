//! How much a node holds and wants, which for a client is limited.

use entente_core::NodeId;

use super::{MAX_CLIENT_BYTES, MAX_CLIENT_TICKETS};
use crate::Name;

/// A count of tickets, and of the bytes of their names and announcements.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Usage {
    tickets: usize,
    bytes: usize,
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
        let fits = !node.is_client() || (tickets <= MAX_CLIENT_TICKETS && bytes <= MAX_CLIENT_BYTES);
        if fits {
            *self = Self { tickets, bytes };
        }
        fits
    }

    #[inline]
    pub(super) fn remove(&mut self, name: &Name, announcement: Option<&str>) {
        *self = Self { tickets: self.tickets - 1, bytes: self.bytes - size(name, announcement) };
    }

    pub(super) fn is_zero(&self) -> bool {
        self.tickets == 0
    }
}
