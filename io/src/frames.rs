//! Length-prefixed frames. The TCP stream and the queues of both transports consist of these.

/// The size of a frame's length prefix, a little-endian `u32`.
pub(crate) const PREFIX: usize = 4;

/// The largest packet that the transports here carry. A heartbeat may wait behind one that is
/// partly written, so it is kept modest.
pub(crate) const MAX_PACKET: usize = 64 << 10;

/// How many bytes may wait for one peer. It is far above what the link keeps in flight.
const QUEUE_LIMIT: usize = 8 << 20;

/// How many bytes of urgent packets may wait besides.
const URGENT_QUEUE_LIMIT: usize = 256 << 10;

/// A client's queue has limits this many times lower. That is still more than its links keep in flight.
const CLIENT_DIVISOR: usize = 4;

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

/// The frames that wait for one peer. Urgent ones go first and have a limit of their own, so that a
/// flood of others can't cost a node its lease.
///
/// The frames lie side by side in two buffers, and not in one of crossbeam's queues. That needs no
/// allocation for each packet, makes the limit one of bytes, and lets one write send many frames.
#[derive(Default)]
pub(crate) struct PacketQueue {
    urgent: Vec<u8>,
    normal: Vec<u8>,
    /// How many bytes at the start of `normal` have been taken already.
    taken: usize,
    /// Whether it serves a client. There may be thousands, so such a queue keeps no memory while it is empty.
    of_client: bool,
}

impl PacketQueue {
    pub(crate) fn new(of_client: bool) -> Self {
        Self { of_client, ..Self::default() }
    }

    /// Adds a frame, unless there is no room for it.
    pub(crate) fn push(&mut self, parts: &[&[u8]], urgent: bool) {
        let divisor = if self.of_client { CLIENT_DIVISOR } else { 1 };
        let (frames, limit) = match urgent {
            true => (&mut self.urgent, URGENT_QUEUE_LIMIT / divisor),
            false => (&mut self.normal, QUEUE_LIMIT / divisor + self.taken),
        };
        if frames.len() + PREFIX + length(parts) <= limit {
            push(frames, parts);
        } else {
            entente_core::internal::measure::count("entente_packets_dropped_total");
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
            frames.shrink_to(if self.of_client { 0 } else { 2 * MAX_PACKET });
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_stream_that_is_cut_anywhere_yields_its_whole_frames_and_keeps_the_rest(
            packets in vec(vec(any::<u8>(), 0..40), 0..8),
            cut in any::<prop::sample::Index>(),
        ) {
            let (mut stream, mut ends) = (Vec::new(), vec![0]);
            for packet in &packets {
                let (first, second) = packet.split_at(packet.len() / 2);
                push(&mut stream, &[first, second]);
                ends.push(stream.len());
            }
            let cut = cut.index(stream.len() + 1);
            let whole = ends.iter().rposition(|&end| end <= cut).unwrap();

            let mut frames = Frames(&stream[..cut]);
            prop_assert_eq!(Vec::from_iter(&mut frames), &packets[..whole]);
            prop_assert_eq!(frames.0, &stream[ends[whole]..cut]);
        }

        /// A step either adds a packet, given by its length and its urgency, or takes a batch.
        #[test]
        fn a_queue_gives_out_each_packet_once_in_order_and_urgent_ones_first(
            steps in vec(prop::option::weighted(0.8, (1..=MAX_PACKET, prop::bool::weighted(0.2))), 0..40),
        ) {
            let mut queue = PacketQueue::default();
            let (mut urgent, mut normal) = (Vec::<Vec<u8>>::new(), Vec::new());
            for (number, step) in steps.into_iter().enumerate() {
                if let Some((length, is_urgent)) = step {
                    let packet = vec![number as u8; length];
                    queue.push(&[&packet], is_urgent);
                    let urgent_bytes: usize = urgent.iter().map(|packet| PREFIX + packet.len()).sum();
                    if !is_urgent {
                        normal.push(packet);
                    } else if urgent_bytes + PREFIX + length <= URGENT_QUEUE_LIMIT {
                        urgent.push(packet);
                    }
                } else {
                    let mut batch = Vec::new();
                    queue.take(&mut batch);
                    let count = Frames(&batch).count() - urgent.len();
                    prop_assert!(Frames(&batch).eq(urgent.drain(..).chain(normal.drain(..count))));
                    prop_assert!(normal.is_empty() || batch.len() >= MAX_PACKET);
                }
                prop_assert!(queue.packets().eq(urgent.iter().chain(&normal)));
                prop_assert_eq!(queue.is_empty(), urgent.is_empty() && normal.is_empty());
            }
        }
    }
}
