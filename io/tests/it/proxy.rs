//! A proxy on loopback that counts connections, and fails when it is told to.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use entente_io::Tcp;
use parking_lot::Mutex;

use crate::nodes::Node;
use crate::sockets::{port, until};

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Mode {
    #[default]
    Forward,
    /// Accept, and close at once.
    Close,
    /// Throw away bytes, and ends of streams too.
    Swallow,
}

#[derive(Default)]
pub(crate) struct Proxy {
    pub(crate) mode: Mutex<Mode>,
    pub(crate) accepted: AtomicUsize,
    /// How many directions of each connection are open, by the order in which they were accepted.
    pub(crate) open: Mutex<BTreeMap<usize, u8>>,
}

impl Proxy {
    /// Starts forwarding to `target` from a new port, and returns that port's address.
    pub(crate) fn to(self: &Arc<Self>, target: SocketAddr) -> SocketAddr {
        self.balance(vec![target])
    }

    /// Like `to`, but leads to each of the targets in turn.
    pub(crate) fn balance(self: &Arc<Self>, targets: Vec<SocketAddr>) -> SocketAddr {
        let ((listener, address), proxy) = (port(), self.clone());
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let number = proxy.accepted.fetch_add(1, SeqCst);
                let closing = *proxy.mode.lock() == Mode::Close;
                if !closing && let Ok(far) = TcpStream::connect(targets[number % targets.len()]) {
                    proxy.copy(number, near.try_clone().unwrap(), far.try_clone().unwrap());
                    proxy.copy(number, far, near);
                }
            }
        });
        address
    }

    fn copy(self: &Arc<Self>, number: usize, mut from: TcpStream, mut to: TcpStream) {
        let proxy = self.clone();
        *proxy.open.lock().entry(number).or_default() += 1;
        thread::spawn(move || {
            let mut bytes = [0; 1000];
            while let Ok(count @ 1..) = from.read(&mut bytes) {
                if *proxy.mode.lock() != Mode::Swallow {
                    let _ = to.write_all(&bytes[..count]);
                }
            }
            if *proxy.mode.lock() != Mode::Swallow {
                let _ = to.shutdown(Shutdown::Write);
            }
            proxy.open.lock().entry(number).and_modify(|directions| *directions -= 1);
        });
    }

    /// Two nodes that dial each other through it.
    pub(crate) fn pair(self: &Arc<Self>, timeout: Duration) -> [Node; 2] {
        let ((one, at_one), (two, at_two)) = (port(), port());
        let one = Tcp::from_listener(one).peer(2, self.to(at_two)).timeout(timeout);
        let two = Tcp::from_listener(two).peer(1, self.to(at_one)).timeout(timeout);
        [Node::start(1, one), Node::start(2, two)]
    }

    pub(crate) fn await_dials(&self, count: usize) {
        let before = self.accepted.load(SeqCst);
        until("they dial again", || self.accepted.load(SeqCst) >= before + count);
    }
}
