//! Releasing a lock, and choosing what becomes of its name.
//!
//! | The name | Is | So the next call for it takes |
//! |---|---|---|
//! | Is wanted by another node, was at its last release, or can't be cached | Released at once | Its turn in the queue |
//! | Is new to the [doorkeeper](super::doorkeeper) | Given back, with the next packet that leaves | A round trip |
//! | Has been used before | Lent to this node's callers, or else cached | No message, and if it is lent no step |

use entente_election::views::Request as ViewRequest;
use entente_mutex_algos::Name;
use entente_mutex_algos::internal::{Caching, caching};
use entente_mutex_algos::locks::{Request, Ticket};

use super::detector;
use crate::node::Node;
use crate::node::host::ask_locks;

impl Node {
    /// Ends a hold whose guard is gone, and lets go of this handle without blocking.
    #[inline]
    pub(super) fn release(self, name: Name, ticket: Ticket) {
        if !self.parts().loans.put_back(&name, ticket) {
            self.release_or_lend(name, ticket);
        }
        self.drop_without_waiting();
    }

    /// Ends a ticket's wait or hold for good. A guard outlives its `end`, and releases its ticket again when it is
    /// dropped, so that ticket must never be lent.
    pub(super) fn end_ticket(&self, name: Name, ticket: Ticket) {
        self.runner().turn(|turn| {
            turn.expect_more();
            let (host, after) = turn.host_and_after();
            host.locks.waiting.cancel(&ticket, after);
            host.locks.forget_revocation(ticket, after);
            ask_locks(turn, Request::Release(name, ticket));
        });
    }

    fn release_or_lend(&self, name: Name, ticket: Ticket) {
        self.runner().turn(|turn| {
            let (caching, now) = (caching(turn.protocol().service(), &name, ticket), turn.now());
            turn.expect_more();
            let (host, after) = turn.host_and_after();
            host.locks.forget_revocation(ticket, after);
            let doorkeeper = &mut host.locks.doorkeeper;
            match caching {
                Caching::No => ask_locks(turn, Request::Release(name, ticket)),
                Caching::Wanted => {
                    doorkeeper.note_contended(&name, now);
                    ask_locks(turn, Request::Release(name, ticket));
                }
                _ if doorkeeper.is_contended(&name, now) => {
                    ask_locks(turn, Request::ReleaseUncached(name, ticket))
                }
                Caching::Enters if !doorkeeper.knows(&name) => {
                    // Others take the name for cached. If they want it they say so, and that sends this release.
                    turn.send_later();
                    ask_locks(turn, Request::ReleaseUncached(name, ticket));
                }
                Caching::Enters | Caching::Stays => match host.locks.lease() {
                    Some(lease) => {
                        turn.request(ViewRequest::Service(detector::Request::Lend(name, ticket, lease)))
                    }
                    None => ask_locks(turn, Request::Release(name, ticket)),
                },
            }
        });
    }
}
