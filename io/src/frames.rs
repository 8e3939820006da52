//! Frames laid end to end, each behind its length: the form of every queue, and of the TCP stream.

/// The size of the length, a little-endian `u32`.
pub(crate) const PREFIX: usize = 4;

/// The largest packet that the transports here carry. A heartbeat may wait behind one that is
/// partly written, so it is kept modest.
pub(crate) const MAX_PACKET: usize = 64 << 10;

/// How many bytes may wait for one peer. It is far above what the link keeps in flight.
const ROOM: usize = 8 << 20;

/// How many more may wait if they are urgent.
const URGENT_ROOM: usize = 256 << 10;

/// Adds one frame, made of `parts`, to `frames`.
pub(crate) fn push(frames: &mut Vec<u8>, parts: &[&[u8]]) {
    frames.extend_from_slice(&(length(parts) as u32).to_le_bytes());
    parts.iter().for_each(|part| frames.extend_from_slice(part));
}

fn length(parts: &[&[u8]]) -> usize {
    parts.iter().map(|part| part.len()).sum()
}

/// Yields the contents of the whole frames at the start of some bytes, and keeps the rest.
pub(crate) struct Frames<'a>(pub(crate) &'a [u8]);

impl<'a> Iterator for Frames<'a> {
    type Item = &'a [u8];

    fn next(&mut self) -> Option<&'a [u8]> {
        let (length, rest) = self.0.split_first_chunk::<PREFIX>()?;
        let (frame, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        self.0 = rest;
        Some(frame)
    }
}

/// The frames that wait for one peer. Urgent ones go first and have room of their own, so that a
/// flood of others can't cost a node its lease.
#[derive(Default)]
pub(crate) struct Queue {
    urgent: Vec<u8>,
    normal: Vec<u8>,
    /// How much of `normal` has left.
    taken: usize,
}

impl Queue {
    /// Adds a frame, unless there is no room for it.
    pub(crate) fn push(&mut self, parts: &[&[u8]], urgent: bool) {
        let (frames, room) = match urgent {
            true => (&mut self.urgent, URGENT_ROOM),
            false => (&mut self.normal, ROOM + self.taken),
        };
        if frames.len() + PREFIX + length(parts) <= room {
            push(frames, parts);
        } else {
            entente_core::measure::count("entente_packets_dropped_total");
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.urgent.is_empty() && self.normal.is_empty()
    }

    pub(crate) fn packets(&self) -> impl Iterator<Item = &[u8]> {
        Frames(&self.urgent).chain(Frames(&self.normal[self.taken..]))
    }

    /// Moves the urgent frames to `batch`, then others until it is about a packet long.
    pub(crate) fn take(&mut self, batch: &mut Vec<u8>) {
        batch.append(&mut self.urgent);
        let mut rest = Frames(&self.normal[self.taken..]);
        while batch.len() < MAX_PACKET
            && let Some(frame) = rest.next()
        {
            push(batch, &[frame]);
        }
        self.taken = self.normal.len() - rest.0.len();
        if rest.0.is_empty() {
            self.clear();
        } else if self.taken > rest.0.len() {
            self.normal.drain(..std::mem::take(&mut self.taken));
        }
    }

    /// Empties it, and gives back the memory that a burst took.
    pub(crate) fn clear(&mut self) {
        self.taken = 0;
        for frames in [&mut self.urgent, &mut self.normal] {
            frames.clear();
            frames.shrink_to(2 * MAX_PACKET);
        }
    }
}
