//! A node's certificate, key and authorities: checked when they are loaded, and ready for rustls.

use std::sync::Arc;
use std::time::Duration;

use entente_core::{NodeId, TransportError};
use parking_lot::Mutex;
use rustls::client::danger::ServerCertVerifier;
use rustls::client::{Resumption, WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::time_provider::TimeProvider;
use rustls::{CertificateError, ClientConfig, RootCertStore, ServerConfig};

use super::any_member::AnyMember;
use super::{Cause, attempt, provider};

pub(super) struct Credentials {
    certificate: CertificateDer<'static>,
    /// Why the certificate is no good for a server, if it isn't. Only a client's may be so.
    not_for_servers: Option<String>,
    verifier: Arc<WebPkiServerVerifier>,
    client_verifier: Arc<dyn ClientCertVerifier>,
    /// The client's chain that passed last, and the time at which it was valid. Thousands of clients may share
    /// one certificate, and its signature need not be checked for each.
    last_client: Mutex<Option<(Vec<CertificateDer<'static>>, UnixTime)>>,
    pub(super) client: Arc<ClientConfig>,
    /// Like `client`, for dialling a member whose id isn't known.
    pub(super) client_of_any: Arc<ClientConfig>,
    pub(super) server: Arc<ServerConfig>,
}

/// The DNS name in a node's certificate. It has only two labels, so no wildcard certificate can match it.
pub(super) fn name_of(node: NodeId) -> ServerName<'static> {
    let name = match node {
        _ if node.is_operator() => "operator.entente".into(),
        _ if node.is_client() => "client.entente".into(),
        _ => format!("node-{}.entente", node.0),
    };
    ServerName::try_from(name).expect("it is a well-formed name")
}

fn has_name(certificate: &CertificateDer<'_>, node: NodeId) -> Result<(), rustls::Error> {
    verify_server_name(&ParsedCertificate::try_from(certificate)?, &name_of(node))
}

fn describe(node: NodeId) -> String {
    match node {
        _ if node.is_operator() => "an operator".into(),
        _ if node.is_client() => "a client".into(),
        _ => format!("node {node}"),
    }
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
            "{reason}; a member both dials and accepts, so issue it with extendedKeyUsage=serverAuth,clientAuth; \
             a client needs only clientAuth"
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
        let any_member =
            Arc::new(AnyMember { roots, algorithms: provider.signature_verification_algorithms });
        let (chain, not_for_servers) = attempt("use this node's certificate", || {
            // Peers will check it as a client's and, if this node is a member, as a server's.
            let (chain, now) = (certificates(certificate)?, read(&*wall_clock));
            client_verifier.verify_client_cert(&chain[0], &chain[1..], now).map_err(with_advice)?;
            let clients = [NodeId::client(0), NodeId::operator(0)];
            let as_server =
                any_member.verify_server_cert(&chain[0], &chain[1..], &name_of(clients[0]), &[], now);
            match as_server.map_err(with_advice) {
                Err(error) if clients.iter().all(|it| has_name(&chain[0], *it).is_err()) => Err(error),
                as_server => Ok((chain, as_server.err().map(|error| error.to_string()))),
            }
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
                .with_client_cert_verifier(client_verifier.clone())
                .with_single_cert(chain.clone(), key)?;
            // A resumed session would skip the check of the certificate.
            client.resumption = Resumption::disabled();
            server.send_tls13_tickets = 0;
            let mut client_of_any = client.clone();
            client_of_any.dangerous().set_certificate_verifier(any_member);
            client_of_any.enable_sni = false;
            Ok(Self {
                certificate: chain[0].clone(),
                not_for_servers,
                verifier,
                client_verifier,
                last_client: Mutex::new(None),
                client: Arc::new(client),
                client_of_any: Arc::new(client_of_any),
                server: Arc::new(server),
            })
        })
    }

    pub(super) fn wall_time(&self) -> UnixTime {
        read(&*self.client.time_provider)
    }

    /// Checks that `chain` is that of `node`, comes from a trusted authority, and is valid at `time`.
    pub(super) fn check_peer(
        &self,
        node: NodeId,
        chain: &[CertificateDer<'static>],
        time: UnixTime,
    ) -> Result<(), String> {
        let (certificate, intermediates) = chain.split_first().ok_or("the peer showed no certificate")?;
        let refuse = |error| format!("the certificate shown for {} is refused: {error}", describe(node));
        if !node.is_client() {
            let verified =
                self.verifier.verify_server_cert(certificate, intermediates, &name_of(node), &[], time);
            return verified.map(drop).map_err(refuse);
        }
        if !self.last_client.lock().as_ref().is_some_and(|last| last.0 == chain && last.1 == time) {
            self.client_verifier.verify_client_cert(certificate, intermediates, time).map_err(refuse)?;
            *self.last_client.lock() = Some((chain.to_vec(), time));
        }
        // The name is checked each time, since a chain that passed as a client's may next be shown for an operator.
        has_name(certificate, node).map_err(refuse)
    }

    /// Checks that this node's own certificate is that of `node`.
    pub(super) fn check_name(&self, node: NodeId) -> Result<(), String> {
        (has_name(&self.certificate, node))
            .map_err(|error| format!("the certificate is not that of {}: {error}", describe(node)))?;
        self.not_for_servers.clone().filter(|_| !node.is_client()).map_or(Ok(()), Err)
    }
}
