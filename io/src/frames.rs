//! Packets laid end to end, each behind its length: the form of every queue, and of the TCP stream.

/// The size of the length, a little-endian `u32`.
pub(crate) const PREFIX: usize = 4;

/// The largest packet that the transports here carry. A heartbeat may wait behind one that is
/// partly written, so it is kept modest.
pub(crate) const MAX_PACKET: usize = 64 << 10;

/// How many bytes may wait for one peer. It is far above what the link keeps in flight.
const ROOM: usize = 8 << 20;

/// How many more may wait if they are urgent.
const URGENT_ROOM: usize = 256 << 10;

/// Adds one frame to `frames`.
pub(crate) fn push(frames: &mut Vec<u8>, packet: &[u8]) {
    frames.extend_from_slice(&(packet.len() as u32).to_le_bytes());
    frames.extend_from_slice(packet);
}

/// Yields the packets of the whole frames at the start of some bytes, and keeps the rest.
pub(crate) struct Packets<'a>(pub(crate) &'a [u8]);

impl<'a> Iterator for Packets<'a> {
    type Item = &'a [u8];

    fn next(&mut self) -> Option<&'a [u8]> {
        let (length, rest) = self.0.split_first_chunk::<PREFIX>()?;
        let (packet, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        self.0 = rest;
        Some(packet)
    }
}

/// The frames that wait for one peer. Urgent ones have room of their own, so that a flood of
/// others can't cost a node its lease.
#[derive(Default)]
pub(crate) struct Queue {
    pub(crate) urgent: Vec<u8>,
    pub(crate) normal: Vec<u8>,
}

impl Queue {
    /// Adds a packet, unless there is no room for it.
    pub(crate) fn push(&mut self, packet: &[u8], urgent: bool) {
        let (frames, room) = if urgent { (&mut self.urgent, URGENT_ROOM) } else { (&mut self.normal, ROOM) };
        if frames.len() + PREFIX + packet.len() <= room {
            push(frames, packet);
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.urgent.is_empty() && self.normal.is_empty()
    }

    /// Empties it, and gives back the memory that a burst took.
    pub(crate) fn clear(&mut self) {
        for frames in [&mut self.urgent, &mut self.normal] {
            frames.clear();
            frames.shrink_to(2 * MAX_PACKET);
        }
    }
}
