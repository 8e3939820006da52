//! A frame on a connection holds a packet's CRC-32 and the packet, or is empty and serves as a keep-alive.
//! TCP's own checksum isn't enough: it is weak, and it doesn't cover what a proxy does to the bytes.

use crate::frames::{Frames, MAX_PACKET, PREFIX};

pub(super) const CHECKSUM: usize = 4;

pub(super) fn of(packet: &[u8]) -> [u8; CHECKSUM] {
    crc32fast::hash(packet).to_le_bytes()
}

/// Checks the frames at the start of `bytes`. Returns the length of those that are whole and intact,
/// whether any of them holds a packet, and an error if what follows them can't be a valid frame.
pub(super) fn check(bytes: &[u8]) -> (usize, bool, Result<(), &'static str>) {
    let (mut whole, mut has_packets) = (0, false);
    let intact = |(sum, packet): (&[u8; CHECKSUM], &[u8])| packet.len() <= MAX_PACKET && *sum == of(packet);
    for frame in Frames(bytes) {
        if !frame.is_empty() && !frame.split_first_chunk().is_some_and(intact) {
            return (whole, has_packets, Err("a frame failed its check"));
        }
        whole += PREFIX + frame.len();
        has_packets |= !frame.is_empty();
    }
    let next = bytes[whole..].first_chunk().map_or(0, |length| u32::from_le_bytes(*length) as usize);
    (whole, has_packets, if next > CHECKSUM + MAX_PACKET { Err("a frame is too long") } else { Ok(()) })
}
