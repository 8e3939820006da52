//! A node's certificate, key and authorities: checked when they are loaded, and ready for rustls.

use std::sync::Arc;
use std::time::Duration;

use entente_core::{NodeId, TransportError};
use rustls::client::danger::ServerCertVerifier;
use rustls::client::{
    Resumption, WebPkiServerVerifier, verify_server_cert_signed_by_trust_anchor, verify_server_name,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::time_provider::TimeProvider;
use rustls::{CertificateError, ClientConfig, RootCertStore, ServerConfig};

use super::{Cause, attempt, provider};

pub(super) struct Credentials {
    certificate: CertificateDer<'static>,
    verifier: Arc<WebPkiServerVerifier>,
    pub(super) client: Arc<ClientConfig>,
    pub(super) server: Arc<ServerConfig>,
}

/// The DNS name in a node's certificate. It has only two labels, so no wildcard certificate can match it.
pub(super) fn name_of(node: NodeId) -> ServerName<'static> {
    ServerName::try_from(format!("node-{node}.entente")).expect("it is a well-formed name")
}

fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, Cause> {
    let found = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>()?;
    if found.is_empty() { Err("there is no PEM certificate in it".into()) } else { Ok(found) }
}

/// A clock that can't be read counts as 1970, when no certificate is valid.
fn read(wall_clock: &dyn TimeProvider) -> UnixTime {
    wall_clock.current_time().unwrap_or(UnixTime::since_unix_epoch(Duration::ZERO))
}

/// Adds advice to the error if this node's certificate lacks a key usage that it needs.
fn with_advice(error: rustls::Error) -> Cause {
    use CertificateError::{InvalidPurpose, InvalidPurposeContext};

    match error {
        rustls::Error::InvalidCertificate(reason @ (InvalidPurpose | InvalidPurposeContext { .. })) => format!(
            "{reason}; a node both dials and accepts, so issue it with extendedKeyUsage=serverAuth,clientAuth"
        )
        .into(),
        error => error.into(),
    }
}

impl Credentials {
    pub(super) fn new(
        authorities: &[u8],
        certificate: &[u8],
        key: &[u8],
        wall_clock: Arc<dyn TimeProvider>,
    ) -> Result<Self, TransportError> {
        let provider = provider::choose();
        let (roots, verifier, client_verifier) = attempt("use the certificate authorities", || {
            let mut roots = RootCertStore::empty();
            certificates(authorities)?.into_iter().try_for_each(|authority| roots.add(authority))?;
            let roots = Arc::new(roots);
            let of_servers = WebPkiServerVerifier::builder_with_provider(roots.clone(), provider.clone());
            let of_clients = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
            Ok((roots, of_servers.build()?, of_clients.build()?))
        })?;
        let chain = attempt("use this node's certificate", || {
            // Peers will check it as a client's and as a server's.
            let (chain, now) = (certificates(certificate)?, read(&*wall_clock));
            client_verifier.verify_client_cert(&chain[0], &chain[1..], now).map_err(with_advice)?;
            let (own, algorithms) = ((&chain[0]).try_into()?, provider.signature_verification_algorithms.all);
            verify_server_cert_signed_by_trust_anchor(&own, &roots, &chain[1..], now, algorithms)
                .map_err(with_advice)?;
            Ok(chain)
        })?;
        attempt("use this node's key", || {
            let key = PrivateKeyDer::from_pem_slice(key)
                .map_err(|_| "there is no unencrypted PEM private key in it")?;
            let mut client = ClientConfig::builder_with_details(provider.clone(), wall_clock.clone())
                .with_protocol_versions(&[&rustls::version::TLS13])?
                .with_webpki_verifier(verifier.clone())
                .with_client_auth_cert(chain.clone(), key.clone_key())?;
            let mut server = ServerConfig::builder_with_details(provider, wall_clock)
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

    pub(super) fn wall_time(&self) -> UnixTime {
        read(&*self.client.time_provider)
    }

    /// Checks that `chain` is that of `node`, comes from a trusted authority, and is valid at `time`.
    pub(super) fn check_peer(
        &self,
        node: NodeId,
        chain: &[CertificateDer<'_>],
        time: UnixTime,
    ) -> Result<(), String> {
        let (certificate, intermediates) = chain.split_first().ok_or("the peer showed no certificate")?;
        match self.verifier.verify_server_cert(certificate, intermediates, &name_of(node), &[], time) {
            Ok(_) => Ok(()),
            Err(error) => Err(format!("the certificate shown for node {node} is refused: {error}")),
        }
    }

    /// Checks that this node's own certificate is that of `node`.
    pub(super) fn check_name(&self, node: NodeId) -> Result<(), String> {
        ParsedCertificate::try_from(&self.certificate)
            .and_then(|certificate| verify_server_name(&certificate, &name_of(node)))
            .map_err(|error| format!("the certificate is not that of node {node}: {error}"))
    }
}
