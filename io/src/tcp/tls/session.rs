//! The TLS state of one connection, and whether its peer may stay.

use std::io::{self, ErrorKind, Read, Write};
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use entente_core::{Clock, NodeId, Time};
use mio::net::TcpStream;
use parking_lot::Mutex;
use rustls::pki_types::{ServerName, UnixTime};
use rustls::{ClientConnection, Connection, ServerConnection};

use super::credentials::{Credentials, name_of};
use super::{Cause, Tls};
use crate::SystemClock;

pub(crate) struct TlsSession {
    tls: Tls,
    /// The credentials with which the session began.
    credentials: Arc<Credentials>,
    /// The credentials that were current at the last call of `notice_replacement`.
    noticed: Mutex<Arc<Credentials>>,
    /// When it began, by the wall clock and by the monotonic one.
    began: (UnixTime, Time),
    connection: Mutex<Connection>,
}

impl TlsSession {
    /// `dialled` is the node that we dial, or `None` if we accepted.
    pub(crate) fn new(tls: &Tls, dialled: Option<NodeId>) -> io::Result<Self> {
        let credentials = tls.credentials();
        let Credentials { client, client_of_any, server, .. } = &*credentials;
        let connection = match dialled {
            // The name is checked by `authenticate`, once the other end has said who it is.
            Some(NodeId::UNKNOWN) => {
                let name = ServerName::try_from("entente").expect("it is a well-formed name");
                ClientConnection::new(client_of_any.clone(), name).map(Connection::from)
            }
            Some(peer) => ClientConnection::new(client.clone(), name_of(peer)).map(Connection::from),
            None => ServerConnection::new(server.clone()).map(Connection::from),
        };
        let connection = Mutex::new(connection.map_err(io::Error::other)?);
        let began = (credentials.wall_time(), SystemClock.now());
        let noticed = Mutex::new(credentials.clone());
        Ok(Self { tls: tls.clone(), credentials, noticed, began, connection })
    }

    pub(crate) fn is_outdated(&self) -> bool {
        !Arc::ptr_eq(&self.credentials, &self.tls.credentials())
    }

    /// Whether this node's credentials have been replaced since the last call.
    pub(crate) fn notice_replacement(&self) -> bool {
        let current = self.tls.credentials();
        !Arc::ptr_eq(&mem::replace(&mut self.noticed.lock(), current.clone()), &current)
    }

    /// Checks the peer's certificate against the authorities that are trusted now.
    ///
    /// A jump of the wall clock must not end a connection that works. So the certificate also passes
    /// if it is valid at the time that the wall clock would show had it run steadily since the
    /// connection began. It still expires, since that time moves on too.
    pub(crate) fn authenticate(&self, node: NodeId) -> Result<(), String> {
        let chain = self.connection.lock().peer_certificates().unwrap_or_default().to_vec();
        let (credentials, (wall, monotonic)) = (self.tls.credentials(), self.began);
        let steady = Duration::from_secs(wall.as_secs()) + (SystemClock.now() - monotonic);
        (credentials.check_peer(node, &chain, credentials.wall_time()))
            .or_else(|_| credentials.check_peer(node, &chain, UnixTime::since_unix_epoch(steady)))
    }

    /// Reads some bytes, and says whether that took all that had arrived.
    pub(crate) fn read(&self, socket: &TcpStream, bytes: &mut [u8]) -> io::Result<(usize, bool)> {
        let connection = &mut *self.connection.lock();
        let mut source = Source { socket, emptied: false };
        loop {
            match connection.reader().read(bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => return result.map(|count| (count, source.emptied && count < bytes.len())),
            }
            // TLS may have bytes to send: a client's first message, or an answer to what was just read.
            // If the socket is full, they go out with the next write.
            let _ = flush(connection, socket);
            connection.read_tls(&mut source)?;
            if let Err(error) = connection.process_new_packets() {
                // The alert tells the peer why.
                let _ = flush(connection, socket);
                let cause: Cause = match error {
                    rustls::Error::InvalidMessage(rustls::InvalidMessage::InvalidContentType) => {
                        "the other end is not set up for TLS".into()
                    }
                    error => error.into(),
                };
                return Err(io::Error::new(ErrorKind::InvalidData, cause));
            }
        }
    }

    pub(crate) fn write(&self, socket: &TcpStream, bytes: &[u8], written: &mut usize) -> io::Result<()> {
        let connection = &mut *self.connection.lock();
        flush(connection, socket)?;
        while *written < bytes.len() {
            match connection.writer().write(&bytes[*written..])? {
                0 => return Err(ErrorKind::WriteZero.into()),
                count => *written += count,
            }
            flush(connection, socket)?;
        }
        Ok(())
    }
}

/// A socket that notes whether its last read left room, and so emptied it.
struct Source<'a> {
    socket: &'a TcpStream,
    emptied: bool,
}

impl Read for Source<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.socket.read(bytes).inspect(|count| self.emptied = *count < bytes.len())
    }
}

fn flush(connection: &mut Connection, mut socket: &TcpStream) -> io::Result<()> {
    while connection.wants_write() {
        connection.write_tls(&mut socket)?;
    }
    Ok(())
}
