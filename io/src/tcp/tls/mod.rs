//! Mutual TLS, with each certificate bound to a node's id.

mod any_member;
mod credentials;
mod provider;
mod session;
#[cfg(test)]
mod tests;

use std::error::Error;
use std::path::Path;
use std::sync::Arc;
use std::{fmt, fs};

use entente_core::{NodeId, TransportError};
use parking_lot::Mutex;
use rustls::time_provider::{DefaultTimeProvider, TimeProvider};

use self::credentials::Credentials;
pub(super) use self::session::TlsSession;

type Cause = Box<dyn Error + Send + Sync>;

/// A node's certificate and key, and the authorities that it trusts, for [`Tcp::tls`](super::Tcp::tls).
///
/// The certificate of node 7 must have the DNS name `node-7.entente`, and be good for both server
/// and client authentication. Whoever holds one from a trusted authority is that node, so give each
/// cluster an authority of its own. `docs/security.md` has the commands that make them.
///
/// A client's certificate has the name `client.entente`, and need be good only for client authentication. All
/// clients may share one. Its holder can be any client, but no member. An operator's is the same, with the name
/// `operator.entente`.
///
/// It uses the process's default rustls provider if one is installed when it is loaded, and ring
/// otherwise. It installs none and turns on none of rustls's own, so the service's choice stands.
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
pub struct Tls(Arc<Mutex<Current>>);

struct Current {
    credentials: Arc<Credentials>,
    /// The node that was started with it.
    node: Option<NodeId>,
}

impl Tls {
    /// Takes PEM text: one or more authorities, this node's certificate followed by any intermediate
    /// ones, and its key. It fails unless the key matches the certificate, and the certificate is valid now,
    /// comes from one of the authorities, and is good for clients and, unless it is a client's, for servers.
    pub fn from_pem(
        authorities: impl AsRef<[u8]>,
        certificate: impl AsRef<[u8]>,
        key: impl AsRef<[u8]>,
    ) -> Result<Self, TransportError> {
        Self::load(authorities.as_ref(), certificate.as_ref(), key.as_ref(), Arc::new(DefaultTimeProvider))
    }

    fn load(
        authorities: &[u8],
        certificate: &[u8],
        key: &[u8],
        wall_clock: Arc<dyn TimeProvider>,
    ) -> Result<Self, TransportError> {
        let credentials = Arc::new(Credentials::new(authorities, certificate, key, wall_clock)?);
        Ok(Self(Arc::new(Mutex::new(Current { credentials, node: None }))))
    }

    /// Like [`from_pem`](Self::from_pem), but takes the paths of files. They are read once, now.
    pub fn from_files(
        authorities: impl AsRef<Path>,
        certificate: impl AsRef<Path>,
        key: impl AsRef<Path>,
    ) -> Result<Self, TransportError> {
        let read = |path: &Path| attempt(&format!("read {}", path.display()), || Ok(fs::read(path)?));
        Self::from_pem(read(authorities.as_ref())?, read(certificate.as_ref())?, read(key.as_ref())?)
    }

    /// Uses the contents of `new` from now on. If its certificate is another node's, this fails and changes
    /// nothing.
    ///
    /// Within a moment the node disconnects any peer that the new authorities don't trust, and
    /// dials the others anew. Each old connection is used until its successor works, so a peer that
    /// doesn't accept the new certificate yet stays connected.
    pub fn replace(&self, new: &Tls) -> Result<(), TransportError> {
        let credentials = new.credentials();
        let mut current = self.0.lock();
        if let Some(node) = current.node {
            attempt("replace the certificate", || Ok(credentials.check_name(node)?))?;
        }
        current.credentials = credentials;
        Ok(())
    }

    /// Whether its certificate is an operator's.
    pub fn is_operator(&self) -> bool {
        self.credentials().check_name(NodeId::operator(0)).is_ok()
    }

    fn credentials(&self) -> Arc<Credentials> {
        self.0.lock().credentials.clone()
    }

    pub(super) fn assign(&self, node: NodeId) -> Result<(), String> {
        let mut current = self.0.lock();
        current.credentials.check_name(node)?;
        current.node = Some(node);
        Ok(())
    }
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tls").finish_non_exhaustive()
    }
}

fn attempt<T>(action: &str, work: impl FnOnce() -> Result<T, Cause>) -> Result<T, TransportError> {
    work().map_err(|cause| TransportError::new(action, cause))
}
