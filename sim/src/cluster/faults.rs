//! Faults of the network, the disks and the processor, as a script causes them.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::time::Duration;

use entente_core::NodeId;

use super::world::DiskSpeed;
use super::{Cluster, now};
use crate::Weather;
use crate::network::{Link, Obstacle};

/// Faults, and how to end them.
impl Cluster {
    /// Pauses a process: its node and its user's tasks. Its clock runs on, and its packets wait for it.
    pub fn pause(&self, id: impl Into<NodeId>) {
        let id = self.known(id);
        self.trace(format_args!("pause {id}"));
        if let Some(process) = self.0.world.lock().processes.get_mut(&id) {
            process.paused.get_or_insert_default();
        }
    }

    /// Lets a paused process go on. Its tasks, its timers and the packets that waited come in any order.
    pub fn resume(&self, id: impl Into<NodeId>) {
        let id = self.known(id);
        self.trace(format_args!("resume {id}"));
        let state = &mut *self.0.world.lock();
        for event in state.processes.get_mut(&id).and_then(|it| it.paused.take()).unwrap_or_default() {
            let delay = state.rng.span(Duration::ZERO..=Duration::from_millis(2));
            state.agenda.add(self.0.world.now() + delay, event);
        }
    }

    /// Drops what is sent in one direction.
    pub fn cut(&self, from: impl Into<NodeId>, to: impl Into<NodeId>) {
        self.obstruct((self.known(from), self.known(to)), Obstacle::Cut);
    }

    /// Keeps what is sent in one direction until it is [released](Self::release).
    pub fn hold(&self, from: impl Into<NodeId>, to: impl Into<NodeId>) {
        self.obstruct((self.known(from), self.known(to)), Obstacle::Hold);
    }

    /// Clears one direction of a link, and sends on what it held.
    pub fn release(&self, from: impl Into<NodeId>, to: impl Into<NodeId>) {
        self.clear((self.known(from), self.known(to)));
    }

    /// Cuts every link between `side` and the other machines, in both directions.
    pub fn partition(&self, side: impl IntoIterator<Item = impl Into<NodeId>>) {
        let side: BTreeSet<NodeId> = side.into_iter().map(|id| self.known(id)).collect();
        // Clients have no links with each other.
        for member in self.members() {
            for other in self.ids().into_iter().filter(|id| side.contains(id) != side.contains(&member)) {
                self.obstruct((member, other), Obstacle::Cut);
                if !self.is_member(other) {
                    self.obstruct((other, member), Obstacle::Cut);
                }
            }
        }
    }

    /// Releases every link.
    pub fn heal(&self) {
        let links = self.0.world.lock().network.obstructed();
        links.into_iter().for_each(|link| self.clear(link));
    }

    /// Sets how packets fare from now on. At first the weather is [calm](Weather::calm).
    pub fn set_weather(&self, weather: Weather) {
        self.trace(format_args!("{weather:?}"));
        self.0.world.lock().network.weather = weather;
    }

    /// Sets how long each write takes on a machine's disk. At first that is from 0.1 to 3 ms.
    pub fn slow_disk(&self, id: impl Into<NodeId>, delay: RangeInclusive<Duration>) {
        let id = self.known(id);
        assert!(!delay.is_empty(), "the range of delays {delay:?} is empty");
        self.trace(format_args!("each write of {id} takes {delay:?}"));
        self.0.world.lock().disks.entry(id).or_default().delay = delay;
    }

    /// Lets no write to a machine's disk complete until the disk is [mended](Self::mend_disk). A node that starts
    /// meanwhile can still read it.
    pub fn hang_disk(&self, id: impl Into<NodeId>) {
        let id = self.known(id);
        self.trace(format_args!("hang the disk of {id}"));
        self.0.world.lock().disks.entry(id).or_default().is_hung = true;
    }

    /// Lets a machine's disk take only this many more bytes, until it is [mended](Self::mend_disk).
    pub fn fill_disk(&self, id: impl Into<NodeId>, bytes: u64) {
        let id = self.known(id);
        self.trace(format_args!("the disk of {id} is full after {bytes} bytes"));
        self.machine(id, |installed| installed.machine.disk.iter().for_each(|disk| disk.fill_after(bytes)));
    }

    /// Makes a disk that is slow, hung or full healthy again. A node that it has stopped stays stopped.
    pub fn mend_disk(&self, id: impl Into<NodeId>) {
        let id = self.known(id);
        self.trace(format_args!("mend the disk of {id}"));
        self.machine(id, |installed| installed.machine.disk.iter().for_each(|disk| disk.heal()));
        self.0.world.lock().disks.insert(id, DiskSpeed::default());
    }

    pub(super) fn obstruct(&self, link: Link, obstacle: Obstacle) {
        self.trace(format_args!("{obstacle:?} {} -> {}", link.0, link.1));
        self.0.world.lock().network.obstruct(link, obstacle);
    }

    pub(super) fn clear(&self, link: Link) {
        let Some(held) = self.0.world.lock().network.release(link) else { return };
        self.trace(format_args!("release {} -> {}", link.0, link.1));
        held.into_iter().for_each(|packet| self.0.world.lock().inject(self.0.world.now(), link, packet));
    }

    pub(super) fn stall_disk(&self, id: NodeId, span: Duration) {
        if !span.is_zero() {
            self.trace(format_args!("stall the disk of {id} for {span:?}"));
        }
        self.0.world.lock().disks.entry(id).or_default().stalled_until = now().saturating_add(span);
    }
}
