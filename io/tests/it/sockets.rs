//! Plain sockets that play the part of a node, and a way to wait. Every address here is a loopback port
//! that the test holds.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

/// After this long a test is taken to hang. No test that passes waits for it.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(60);

#[track_caller]
pub(crate) fn until(what: &str, mut done: impl FnMut() -> bool) {
    let began = Instant::now();
    while !done() {
        assert!(began.elapsed() < TIMEOUT, "never happened: {what}");
        thread::sleep(Duration::from_millis(2));
    }
}

pub(crate) fn connect(address: SocketAddr) -> TcpStream {
    let stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream
}

pub(crate) fn port() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

/// A hello. It is written from the documented layout, so that a change to the wire fails the tests.
pub(crate) fn hello(from: u64, to: u64) -> Vec<u8> {
    [b"ENT-WIRE\x02\0\x02\0", &from.to_le_bytes()[..], &to.to_le_bytes(), &[7; 8], b"\x04\0test"].concat()
}

/// Plays the dialler, and returns the refusal in the answer.
pub(crate) fn shake_hands(stream: &mut (impl Read + Write), hello: &[u8]) -> std::io::Result<String> {
    stream.write_all(hello)?;
    let mut fixed = [0; 38];
    stream.read_exact(&mut fixed)?;
    let mut texts = vec![0; usize::from(fixed[36]) + usize::from(fixed[37])];
    stream.read_exact(&mut texts)?;
    if fixed[37] == 0 {
        stream.write_all(hello)?;
    }
    Ok(String::from_utf8_lossy(&texts[fixed[36].into()..]).into_owned())
}

pub(crate) fn frame(packet: &[u8]) -> Vec<u8> {
    [&(packet.len() as u32 + 4).to_le_bytes(), &crc32fast::hash(packet).to_le_bytes(), packet].concat()
}

pub(crate) fn read_packet(stream: &mut impl Read) -> Vec<u8> {
    let mut length = [0; 4];
    while length == [0; 4] {
        stream.read_exact(&mut length).unwrap();
    }
    let mut bytes = vec![0; u32::from_le_bytes(length) as usize];
    stream.read_exact(&mut bytes).unwrap();
    assert!(frame(&bytes[4..])[4..] == bytes);
    bytes.split_off(4)
}

#[track_caller]
pub(crate) fn await_close(mut stream: impl Read) {
    if let Err(error) = std::io::copy(&mut stream, &mut std::io::sink()) {
        use std::io::ErrorKind::{TimedOut, WouldBlock};
        assert!(!matches!(error.kind(), TimedOut | WouldBlock), "it stayed open");
    }
}
