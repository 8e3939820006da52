//! Decides when to dial each peer, and at which of its addresses.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use entente_core::NodeId;

use super::Shared;
use super::address::{self, Address};

const FIRST_BACKOFF: Duration = Duration::from_millis(5);
const MAX_BACKOFF: Duration = Duration::from_millis(80);

/// The wait after a refusal or a failed lookup. Those last until somebody fixes the cause, and each try
/// costs a log line or a lookup.
const LONG_BACKOFF: Duration = Duration::from_millis(500);

/// Dials each peer that has an address and needs a connection.
///
/// A dial that hangs doesn't hold up the next, which starts a tick later, at the name's next
/// address. So a network path that dropped one handshake is used again soon after it recovers.
pub(super) struct Dialler {
    shared: Arc<Shared>,
    targets: BTreeMap<NodeId, Target>,
}

struct Target {
    address: Address,
    due: Instant,
    backoff: Duration,
    dials: usize,
    lookup: Option<mpsc::Receiver<io::Result<Vec<SocketAddr>>>>,
}

impl Dialler {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self { shared, targets: BTreeMap::new() }
    }

    /// Returns the dials to make now, and the time at which to call this again.
    pub(super) fn due(&mut self, now: Instant) -> (Vec<(NodeId, SocketAddr)>, Option<Instant>) {
        let shared = &self.shared;
        let addresses = shared.peers.addresses();
        self.targets.retain(|id, target| addresses.get(id) == Some(&target.address));
        let (mut dials, mut wakes) = (Vec::new(), Vec::new());
        for (id, address) in addresses {
            let new = Target { address, due: now, backoff: FIRST_BACKOFF, dials: 0, lookup: None };
            let target = self.targets.entry(id).or_insert(new);
            if !shared.peers.needs_connection(id) {
                target.lookup = None;
                continue;
            }
            match target.next_address(shared, now) {
                Ok(address) => dials.extend(address.map(|address| (id, address))),
                Err(reason) => {
                    target.due = now + LONG_BACKOFF;
                    shared.discard_queued(id);
                    shared.refuse(id, &reason);
                }
            }
            wakes.extend(target.lookup.is_none().then_some(target.due));
        }
        (dials, wakes.into_iter().min())
    }

    /// The address that `id` had at the last call of [`due`](Self::due).
    pub(super) fn address(&self, id: NodeId) -> Option<&Address> {
        self.targets.get(&id).map(|target| &target.address)
    }

    /// Notes that a dial has ended. The backoff grows even after a success, in case the connection doesn't
    /// last.
    pub(super) fn ended(&mut self, id: NodeId, refused: bool) {
        if let Some(target) = self.targets.get_mut(&id) {
            target.due = Instant::now() + if refused { LONG_BACKOFF } else { target.backoff };
            target.backoff = MAX_BACKOFF.min(2 * target.backoff);
        }
    }
}

impl Target {
    /// The address to dial now, or `None` if it is too early or a lookup is under way.
    fn next_address(&mut self, shared: &Arc<Shared>, now: Instant) -> Result<Option<SocketAddr>, String> {
        let found = match (&self.lookup, &self.address) {
            (Some(lookup), _) => match lookup.try_recv() {
                Ok(found) => found,
                Err(_) => return Ok(None),
            },
            (None, _) if now < self.due => return Ok(None),
            (None, Address::Literal(literal)) => Ok(vec![*literal]),
            (None, name) => match look_up(name.clone(), shared) {
                Ok(lookup) => {
                    self.lookup = Some(lookup);
                    return Ok(None);
                }
                Err(error) => Err(error),
            },
        };
        self.lookup = None;
        if now - self.due > LONG_BACKOFF {
            self.backoff = FIRST_BACKOFF;
        }
        self.due = now + shared.tick();
        let found = found.map_err(|error| format!("{} can't be resolved: {error}", self.address))?;
        let turn =
            self.dials.checked_rem(found.len()).ok_or_else(|| format!("{} has no address", self.address))?;
        self.dials = self.dials.wrapping_add(1);
        address::permit(found[turn], shared.security.beyond_loopback()).map(Some)
    }
}

/// The system's resolver blocks, so each lookup gets a short-lived thread, at most one for a peer.
fn look_up(name: Address, shared: &Arc<Shared>) -> io::Result<mpsc::Receiver<io::Result<Vec<SocketAddr>>>> {
    let (sender, receiver) = mpsc::channel();
    let shared = Arc::downgrade(shared);
    thread::Builder::new().name("entente-resolve".into()).spawn(move || {
        if let (Ok(()), Some(shared)) = (sender.send(name.resolve()), shared.upgrade()) {
            shared.wake_connector();
        }
    })?;
    Ok(receiver)
}
