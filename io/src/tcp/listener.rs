//! Accepting connections without using up the process's file descriptors.
//!
//! Clients must never take the descriptors that the node needs for its files and for members. The system
//! always gives out the lowest free number, so it is enough to refuse a client whose socket has one of the
//! highest. Nothing has to be counted, and whatever else the process has open is allowed for.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use mio::net::{TcpListener, TcpStream};
use mio::{Interest, Poll, Registry};

use super::LISTENER;

pub(super) struct Listener {
    socket: TcpListener,
    /// A descriptor to give up once the process has no other, so that a connection can still be accepted: a
    /// member's to be served, or a client's to be told why not.
    spare: Option<Registry>,
}

pub(super) struct Accepted {
    pub(super) socket: TcpStream,
    pub(super) remote: SocketAddr,
    /// Whether its descriptor is one of those that no client may keep.
    pub(super) reserved: bool,
}

impl Listener {
    pub(super) fn new(socket: std::net::TcpListener, poll: &Poll) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        // The standard library's backlog is 128, and a dial that overflows it stalls for a second. The
        // kernel cuts this one down to `net.core.somaxconn`.
        #[cfg(target_os = "linux")]
        socket2::SockRef::from(&socket).listen(i32::MAX)?;
        let mut socket = TcpListener::from_std(socket);
        poll.registry().register(&mut socket, LISTENER, Interest::READABLE)?;
        Ok(Self { socket, spare: Some(poll.registry().try_clone()?) })
    }

    pub(super) fn accept(&mut self, poll: &Poll) -> io::Result<Accepted> {
        self.restore_spare(poll);
        let mut result = self.socket.accept();
        let is_routine = |kind| matches!(kind, ErrorKind::WouldBlock | ErrorKind::ConnectionAborted);
        if result.as_ref().is_err_and(|error| !is_routine(error.kind())) && self.spare.take().is_some() {
            result = self.socket.accept();
        }
        let (socket, remote) = result.inspect_err(|_| self.restore_spare(poll))?;
        let reserved = self.spare.is_none() || is_reserved(&socket);
        Ok(Accepted { socket, remote, reserved })
    }

    pub(super) fn restore_spare(&mut self, poll: &Poll) {
        if self.spare.is_none() {
            self.spare = poll.registry().try_clone().ok();
        }
    }
}

/// How many descriptors the process may have open.
pub(super) fn descriptor_limit() -> u64 {
    #[cfg(unix)]
    if let Some(limit) = rustix::process::getrlimit(rustix::process::Resource::Nofile).current {
        return limit;
    }
    u64::MAX
}

/// How many descriptors are kept from clients: an eighth, but at least 128, and at most half.
pub(super) fn reserve(limit: u64) -> u64 {
    (limit / 8).max(128).min(limit / 2)
}

#[cfg(unix)]
fn is_reserved(socket: &TcpStream) -> bool {
    let limit = descriptor_limit();
    std::os::fd::AsRawFd::as_raw_fd(socket) as u64 >= limit - reserve(limit)
}

/// Other systems have no low limit on sockets.
#[cfg(not(unix))]
fn is_reserved(_: &TcpStream) -> bool {
    false
}
