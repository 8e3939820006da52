//! Decides when to dial each peer, and at which of its addresses.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use entente_core::NodeId;

use super::address::{self, Address};
use super::seeds::Seeds;
use super::{Notice, Shared};

/// The first and the longest wait between dials.
const MEMBER_BACKOFF: [Duration; 2] = [Duration::from_millis(5), Duration::from_millis(80)];
/// A client waits longer, and for a random part of the time, since a thousand may lose a voter at once.
const CLIENT_BACKOFF: [Duration; 2] = [Duration::from_millis(200), Duration::from_millis(500)];

/// The wait after a refusal or a failed lookup. Those last until somebody fixes the cause, and each try
/// costs a log line or a lookup.
const LONG_BACKOFF: Duration = Duration::from_millis(500);
/// A client's wait after a refusal, which may come from a voter that has too many clients.
const REFUSED_CLIENT_BACKOFF: Duration = Duration::from_secs(2);

/// The least time between dials of a seed that is also a member's address, and so is being dialled anyway. It
/// is still needed, since another member may have taken that address over.
const TWIN_SEED_PAUSE: Duration = Duration::from_secs(4);

/// What is dialled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Destination {
    Peer(NodeId),
    /// The seed with this number.
    Seed(usize),
}

impl Destination {
    /// The id that is expected at the other end.
    pub(super) fn id(self) -> NodeId {
        match self {
            Self::Peer(id) => id,
            Self::Seed(_) => NodeId::UNKNOWN,
        }
    }
}

/// Dials each peer that has an address and needs a connection, and each seed that is needed.
///
/// A dial that hangs doesn't hold up the next, which starts a tick later, or up to two on a client, at the
/// name's next address. So a network path that dropped one handshake is used again soon after it recovers.
pub(super) struct Dialler {
    shared: Arc<Shared>,
    seeds: Seeds,
    targets: BTreeMap<Destination, Target>,
}

struct Target {
    address: Address,
    due: Instant,
    /// The next wait, or zero if it will be the first.
    backoff: Duration,
    dials: usize,
    last_dial: Option<Instant>,
    lookup: Option<mpsc::Receiver<io::Result<Vec<SocketAddr>>>>,
}

/// A random time between half of `span` and all of it.
pub(super) fn jitter(span: Duration) -> Duration {
    span / 2 + span * (RandomState::new().hash_one(()) % 1024) as u32 / 2048
}

impl Dialler {
    pub(super) fn new(shared: Arc<Shared>, seeds: Vec<Address>) -> Self {
        Self { shared, seeds: Seeds::new(seeds), targets: BTreeMap::new() }
    }

    /// Returns the dials to make now, and the time at which to call this again.
    pub(super) fn due(&mut self, now: Instant) -> (Vec<(Destination, SocketAddr)>, Option<Instant>) {
        let mut needed = self.needed(now);
        let (mut dials, mut wakes, mut failures) = (Vec::new(), Vec::new(), Vec::new());
        for (&destination, target) in &mut self.targets {
            let earliest = needed.remove(&destination);
            if earliest.is_none_or(|earliest| earliest > now) {
                target.lookup = None;
                wakes.extend(earliest);
                continue;
            }
            match target.next_address(&self.shared, now) {
                Ok(address) => dials.extend(address.map(|address| (destination, address))),
                Err(reason) => {
                    target.due = now + LONG_BACKOFF;
                    failures.push((destination, reason));
                }
            }
            wakes.extend(target.lookup.is_none().then_some(target.due));
        }
        failures.into_iter().for_each(|(destination, reason)| self.report(destination, &reason, true));
        (dials, wakes.into_iter().min())
    }

    /// Brings the targets up to date, and returns those that are needed, each with the earliest time to dial it.
    fn needed(&mut self, now: Instant) -> BTreeMap<Destination, Instant> {
        let Self { shared, seeds, targets } = self;
        let addresses = shared.peers.addresses();
        targets.retain(|destination, target| match destination {
            Destination::Peer(id) => addresses.get(id) == Some(&target.address),
            Destination::Seed(_) => true,
        });
        let mut needed = BTreeMap::new();
        let mut add = |destination, address, earliest: Option<Instant>| {
            let new = Target {
                address,
                due: now,
                backoff: Duration::ZERO,
                dials: 0,
                last_dial: None,
                lookup: None,
            };
            let target = targets.entry(destination).or_insert(new);
            let is_twin = matches!(destination, Destination::Seed(_))
                && addresses.values().any(|it| *it == target.address);
            let rested = target.last_dial.filter(|_| is_twin).map_or(now, |last| last + TWIN_SEED_PAUSE);
            needed.extend(earliest.map(|earliest| (destination, earliest.max(rested))));
        };
        for (&id, address) in &addresses {
            add(Destination::Peer(id), address.clone(), shared.peers.needs_connection(id).then_some(now));
        }
        std::iter::from_fn(|| shared.dismissed.pop()).for_each(|member| seeds.dismiss(member));
        if shared.is_client() {
            for (number, earliest) in seeds.needed(now, &shared.peers.members()) {
                add(Destination::Seed(number), seeds.address(number).clone(), Some(earliest));
            }
        }
        needed
    }

    /// The address that `destination` had at the last call of [`due`](Self::due).
    pub(super) fn address(&self, destination: Destination) -> Option<&Address> {
        self.targets.get(&destination).map(|target| &target.address)
    }

    /// Notes that `peer` has answered a dial, and whether that was in vain since it was connected already.
    pub(super) fn answered(&mut self, destination: Destination, peer: NodeId, in_vain: bool) {
        match destination {
            Destination::Seed(number) => self.seeds.led_to(Instant::now(), number, peer, in_vain),
            Destination::Peer(_) if self.shared.is_client() => self.seeds.reached_directly(peer),
            Destination::Peer(_) => {}
        }
        self.back_off(destination, false);
    }

    /// Notes that a dial has ended. The backoff grows even after a success, in case the connection doesn't
    /// last.
    pub(super) fn back_off(&mut self, destination: Destination, refused: bool) {
        let Some(target) = self.targets.get_mut(&destination) else { return };
        let is_client = self.shared.is_client();
        let [first, longest] = if is_client { CLIENT_BACKOFF } else { MEMBER_BACKOFF };
        target.backoff = (2 * target.backoff).clamp(first, longest);
        target.due = Instant::now()
            + match (is_client, refused) {
                (false, false) => target.backoff,
                (false, true) => LONG_BACKOFF,
                (true, false) => jitter(target.backoff),
                (true, true) => jitter(REFUSED_CLIENT_BACKOFF),
            };
    }

    /// Tells the node why a dial failed, if it needs to know. It sees for itself that a peer is missing, but
    /// has no other way to learn that nobody answers at a seed.
    pub(super) fn report(&mut self, destination: Destination, reason: &str, refused: bool) {
        let shared = &self.shared;
        match destination {
            Destination::Peer(id) => {
                shared.discard_queued(id);
                if refused {
                    shared.refuse(id, reason);
                }
            }
            Destination::Seed(number) => {
                let is_news = self.seeds.failed(number, reason, refused);
                if !refused && shared.peers.members().values().any(|connected| *connected) {
                    return;
                }
                if is_news {
                    shared.warn(None, &format!("can't connect at {}: {reason}", self.seeds.address(number)));
                }
                shared.tell_reader(Notice::Refused(NodeId::UNKNOWN, self.seeds.failures()));
            }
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
        (self.lookup, self.last_dial) = (None, Some(now));
        if now - self.due > LONG_BACKOFF {
            self.backoff = Duration::ZERO;
        }
        self.due = now + if shared.is_client() { jitter(2 * shared.tick()) } else { shared.tick() };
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
