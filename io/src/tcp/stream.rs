//! A socket that never blocks, with or without TLS.

use std::io::{self, Read, Write};
use std::net::Shutdown;

use entente_core::NodeId;
use mio::net::TcpStream;
use mio::{Interest, Registry, Token};

#[cfg(feature = "tls")]
use super::tls::{Tls, TlsSession};

/// How connections are protected.
#[derive(Clone, Debug)]
pub(super) enum Security {
    /// Plain TCP, with loopback addresses only.
    Loopback,
    /// Plain TCP, with any address.
    Plaintext,
    #[cfg(feature = "tls")]
    Tls(Tls),
}

impl Security {
    pub(super) fn beyond_loopback(&self) -> bool {
        !matches!(self, Self::Loopback)
    }
}

/// The socket of one connection, with its TLS session if it has one. One thread reads it while any other
/// may write.
pub(super) struct Stream {
    pub(super) socket: TcpStream,
    #[cfg(feature = "tls")]
    session: Option<TlsSession>,
}

#[cfg_attr(not(feature = "tls"), expect(unused_variables, reason = "only TLS needs these"))]
impl Stream {
    /// `dialled` is the node that we dial, which for a seed is unknown, or `None` if we accepted.
    pub(super) fn new(socket: TcpStream, security: &Security, dialled: Option<NodeId>) -> io::Result<Self> {
        Ok(Self {
            socket,
            #[cfg(feature = "tls")]
            session: match security {
                Security::Tls(tls) => Some(TlsSession::new(tls, dialled)?),
                _ => None,
            },
        })
    }

    /// Whether this node's certificate has been replaced since the handshake.
    pub(super) fn is_outdated(&self) -> bool {
        #[cfg(feature = "tls")]
        if let Some(session) = &self.session {
            return session.is_outdated();
        }
        false
    }

    /// Whether this node's certificate or authorities have been replaced since the last call.
    pub(super) fn notice_replacement(&self) -> bool {
        #[cfg(feature = "tls")]
        if let Some(session) = &self.session {
            return session.notice_replacement();
        }
        false
    }

    /// Checks that the other end's certificate, if there must be one, is that of `node` and still trusted.
    pub(super) fn authenticate(&self, node: NodeId) -> Result<(), String> {
        #[cfg(feature = "tls")]
        if let Some(session) = &self.session {
            return session.authenticate(node);
        }
        Ok(())
    }

    /// Reads some bytes. The end of the stream counts as an error, and a failure of TLS is
    /// [`io::ErrorKind::InvalidData`].
    pub(super) fn read(&self, bytes: &mut [u8]) -> io::Result<usize> {
        self.read_some(bytes).map(|(count, _)| count)
    }

    /// Like [`read`](Self::read), and also says whether that took all that had arrived.
    pub(super) fn read_some(&self, bytes: &mut [u8]) -> io::Result<(usize, bool)> {
        let some = |read: (usize, bool)| {
            if read.0 == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(read) }
        };
        #[cfg(feature = "tls")]
        if let Some(session) = &self.session {
            return session.read(&self.socket, bytes).and_then(some);
        }
        (&self.socket).read(bytes).and_then(|count| some((count, count < bytes.len())))
    }

    /// Writes `bytes[*written..]` until all are written or the socket is full, and advances `written`.
    pub(super) fn write(&self, bytes: &[u8], written: &mut usize) -> io::Result<()> {
        #[cfg(feature = "tls")]
        if let Some(session) = &self.session {
            return session.write(&self.socket, bytes, written);
        }
        while *written < bytes.len() {
            *written += (&self.socket).write(&bytes[*written..])?;
        }
        Ok(())
    }

    /// Sets the socket's options for low latency.
    pub(super) fn tune(&self) -> io::Result<()> {
        // Without this limit the kernel buffers megabytes, which an urgent packet can't overtake.
        #[cfg(target_os = "linux")]
        let _ =
            socket2::SockRef::from(&self.socket).set_tcp_notsent_lowat(2 * crate::frames::MAX_PACKET as u32);
        self.socket.set_nodelay(true)
    }

    pub(super) fn register(&mut self, registry: &Registry, token: Token) -> io::Result<()> {
        registry.register(&mut self.socket, token, Interest::READABLE | Interest::WRITABLE)
    }

    /// Prepares the socket for another `Poll`. It is wrapped anew, since mio ties a wrapper to its first
    /// `Poll` for good.
    pub(super) fn deregister(mut self, registry: &Registry) -> io::Result<Self> {
        registry.deregister(&mut self.socket)?;
        self.socket = TcpStream::from_std(self.socket.into());
        Ok(self)
    }

    pub(super) fn shutdown(&self, how: Shutdown) {
        // It fails only if the connection is gone already.
        let _ = self.socket.shutdown(how);
    }
}
