//! Who is deadlocked, worked out from every request in the cluster at one moment.

use std::collections::BTreeSet;

use entente_core::NodeId;
use entente_mutex_algos::locks::Ticket;
use entente_mutex_algos::{Mode, Name};

/// One request, from when it is made until it is released.
#[derive(Clone, Debug)]
pub(super) struct LockRequest {
    pub(super) job: u64,
    pub(super) node: NodeId,
    pub(super) ticket: Ticket,
    pub(super) name: Name,
    pub(super) mode: Mode,
    pub(super) held: bool,
}

/// The waits that can't end, if jobs that wait release nothing. Any request at another node is taken to
/// be ahead, since users can't tell; `scripted.rs` tests the order.
pub(super) fn deadlocked(requests: &[LockRequest]) -> Vec<&LockRequest> {
    let mut waits: Vec<&LockRequest> = requests.iter().filter(|request| !request.held).collect();
    loop {
        let stuck: BTreeSet<u64> = waits.iter().map(|wait| wait.job).collect();
        let is_shut_out = |wait: &LockRequest| {
            let kept =
                requests.iter().filter(|it| it.held && it.name == wait.name && stuck.contains(&it.job));
            !Mode::fit(kept.chain([wait]).map(|request| request.mode))
        };
        let is_behind = |wait: &LockRequest, other: &LockRequest| {
            other.name == wait.name && (other.node != wait.node || other.ticket <= wait.ticket)
        };
        let heads: Vec<&LockRequest> = waits.iter().copied().filter(|wait| is_shut_out(wait)).collect();
        let before = waits.len();
        waits.retain(|wait| heads.iter().any(|head| is_behind(wait, head)));
        if waits.len() == before {
            return waits;
        }
    }
}
