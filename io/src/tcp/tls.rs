//! Mutual TLS, with each certificate bound to a node's id.

use std::error::Error;
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;
use std::sync::Arc;
use std::{fmt, fs};

use entente_core::{NodeId, TransportError};
use mio::net::TcpStream;
use parking_lot::Mutex;
use rustls::client::danger::ServerCertVerifier;
use rustls::client::{Resumption, WebPkiServerVerifier, verify_server_name};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{ClientConfig, ClientConnection, Connection, RootCertStore, ServerConfig, ServerConnection};

type Cause = Box<dyn Error + Send + Sync>;

/// A node's certificate and key, and the authorities that it trusts, for [`Tcp::tls`](super::Tcp::tls).
///
/// The certificate of node 7 must have the DNS name `node-7.entente`, and be good for both server
/// and client authentication. Whoever holds one from a trusted authority is that node, so give each
/// cluster an authority of its own. `docs/security.md` has the commands that make them.
///
/// It uses the process's default rustls provider if one is installed, and ring otherwise.
///
/// Clones share their contents: keep one to [`replace`](Self::replace) them while the node runs.
///
/// ```no_run
/// use entente_io::{Tcp, Tls};
///
/// let load = || Tls::from_files("ca.crt", "node-1.crt", "node-1.key");
/// let tls = load()?;
/// let tcp = Tcp::listen("0.0.0.0:7001").peer(2, "two.example:7001").tls(tls.clone());
/// // Later, once the files have been renewed:
/// tls.replace(&load()?)?;
/// # Ok::<(), entente_core::TransportError>(())
/// ```
#[derive(Clone)]
pub struct Tls(Arc<Mutex<Slot>>);

struct Slot {
    credentials: Arc<Credentials>,
    /// The node that was started with it.
    node: Option<NodeId>,
}

struct Credentials {
    certificate: CertificateDer<'static>,
    verifier: Arc<WebPkiServerVerifier>,
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
}

impl Tls {
    /// Takes PEM text: one or more authorities, this node's certificate followed by any intermediate
    /// ones, and its key. It fails unless the key fits, and the certificate is valid now and comes
    /// from one of the authorities.
    pub fn from_pem(
        authorities: impl AsRef<[u8]>,
        certificate: impl AsRef<[u8]>,
        key: impl AsRef<[u8]>,
    ) -> Result<Self, TransportError> {
        let credentials =
            Arc::new(Credentials::new(authorities.as_ref(), certificate.as_ref(), key.as_ref())?);
        Ok(Self(Arc::new(Mutex::new(Slot { credentials, node: None }))))
    }

    /// As [`from_pem`](Self::from_pem), from files. They are read once, now.
    pub fn from_files(
        authorities: impl AsRef<Path>,
        certificate: impl AsRef<Path>,
        key: impl AsRef<Path>,
    ) -> Result<Self, TransportError> {
        let read = |path: &Path| attempt(&format!("read {}", path.display()), || Ok(fs::read(path)?));
        Self::from_pem(read(authorities.as_ref())?, read(certificate.as_ref())?, read(key.as_ref())?)
    }

    /// Uses the contents of `new` from now on. If its certificate is another node's, nothing changes.
    ///
    /// Within a moment the node closes its connections gracefully and makes them anew, so its peers
    /// see the new certificate and are judged by the new authorities.
    pub fn replace(&self, new: &Tls) -> Result<(), TransportError> {
        let credentials = new.credentials();
        let mut slot = self.0.lock();
        if let Some(node) = slot.node {
            attempt("replace the certificate", || Ok(credentials.check_name(node)?))?;
        }
        slot.credentials = credentials;
        Ok(())
    }

    fn credentials(&self) -> Arc<Credentials> {
        self.0.lock().credentials.clone()
    }

    pub(super) fn assign(&self, node: NodeId) -> Result<(), String> {
        let mut slot = self.0.lock();
        slot.credentials.check_name(node)?;
        slot.node = Some(node);
        Ok(())
    }

    pub(super) fn session(&self, dialled: Option<NodeId>) -> io::Result<Session> {
        let credentials = self.credentials();
        let Credentials { client, server, .. } = &*credentials;
        let connection = match dialled {
            Some(peer) => ClientConnection::new(client.clone(), name_of(peer)).map(Connection::from),
            None => ServerConnection::new(server.clone()).map(Connection::from),
        };
        Ok(Session {
            tls: self.clone(),
            credentials,
            connection: Mutex::new(connection.map_err(io::Error::other)?),
        })
    }
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tls").finish_non_exhaustive()
    }
}

/// It has only two labels, so no wildcard certificate can match it.
fn name_of(node: NodeId) -> ServerName<'static> {
    ServerName::try_from(format!("node-{node}.entente")).expect("it is a well-formed name")
}

fn attempt<T>(action: &str, work: impl FnOnce() -> Result<T, Cause>) -> Result<T, TransportError> {
    work().map_err(|cause| TransportError::new(action, cause))
}

fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, Cause> {
    let found = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>()?;
    if found.is_empty() { Err("there is no PEM certificate in it".into()) } else { Ok(found) }
}

impl Credentials {
    fn new(authorities: &[u8], certificate: &[u8], key: &[u8]) -> Result<Self, TransportError> {
        #[expect(
            deprecated,
            reason = "ring lacks post-quantum key exchange, but is light and builds anywhere"
        )]
        let ring = || Arc::new(rustls::crypto::ring::default_provider());
        let provider = CryptoProvider::get_default().cloned().unwrap_or_else(ring);
        let (verifier, client_verifier) = attempt("use the certificate authorities", || {
            let mut roots = RootCertStore::empty();
            certificates(authorities)?.into_iter().try_for_each(|authority| roots.add(authority))?;
            let roots = Arc::new(roots);
            let of_servers = WebPkiServerVerifier::builder_with_provider(roots.clone(), provider.clone());
            Ok((
                of_servers.build()?,
                WebPkiClientVerifier::builder_with_provider(roots, provider.clone()).build()?,
            ))
        })?;
        let chain = attempt("use this node's certificate", || {
            let chain = certificates(certificate)?;
            client_verifier.verify_client_cert(&chain[0], &chain[1..], UnixTime::now())?;
            Ok(chain)
        })?;
        attempt("use this node's key", || {
            let key = PrivateKeyDer::from_pem_slice(key)
                .map_err(|_| "there is no unencrypted PEM private key in it")?;
            let mut client = ClientConfig::builder_with_provider(provider.clone())
                .with_protocol_versions(&[&rustls::version::TLS13])?
                .with_webpki_verifier(verifier.clone())
                .with_client_auth_cert(chain.clone(), key.clone_key())?;
            let mut server = ServerConfig::builder_with_provider(provider)
                .with_protocol_versions(&[&rustls::version::TLS13])?
                .with_client_cert_verifier(client_verifier)
                .with_single_cert(chain.clone(), key)?;
            // A resumed session would skip the check of the certificate.
            client.resumption = Resumption::disabled();
            server.send_tls13_tickets = 0;
            let certificate = chain[0].clone();
            Ok(Self { certificate, verifier, client: Arc::new(client), server: Arc::new(server) })
        })
    }

    fn check_name(&self, node: NodeId) -> Result<(), String> {
        ParsedCertificate::try_from(&self.certificate)
            .and_then(|certificate| verify_server_name(&certificate, &name_of(node)))
            .map_err(|error| format!("the certificate is not that of node {node}: {error}"))
    }
}

/// The TLS state of one connection.
pub(super) struct Session {
    tls: Tls,
    /// Those that it began with.
    credentials: Arc<Credentials>,
    connection: Mutex<Connection>,
}

impl Session {
    pub(super) fn is_outdated(&self) -> bool {
        !Arc::ptr_eq(&self.credentials, &self.tls.credentials())
    }

    pub(super) fn authenticate(&self, node: NodeId) -> Result<(), String> {
        let chain = self.connection.lock().peer_certificates().unwrap_or_default().to_vec();
        let (certificate, intermediates) = chain.split_first().ok_or("the peer showed no certificate")?;
        let verifier = &self.credentials.verifier;
        match verifier.verify_server_cert(certificate, intermediates, &name_of(node), &[], UnixTime::now()) {
            Ok(_) => Ok(()),
            Err(error) => Err(format!("the certificate shown for node {node} is refused: {error}")),
        }
    }

    pub(super) fn read(&self, mut socket: &TcpStream, bytes: &mut [u8]) -> io::Result<usize> {
        let connection = &mut *self.connection.lock();
        loop {
            match connection.reader().read(bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => return result,
            }
            // A client's first flight, or an answer to what was read on the last round. If the
            // socket is full, the writer that filled it sends this too.
            let _ = flush(connection, socket);
            connection.read_tls(&mut socket)?;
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

    pub(super) fn write(&self, socket: &TcpStream, bytes: &[u8], written: &mut usize) -> io::Result<()> {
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

fn flush(connection: &mut Connection, mut socket: &TcpStream) -> io::Result<()> {
    while connection.wants_write() {
        connection.write_tls(&mut socket)?;
    }
    Ok(())
}
