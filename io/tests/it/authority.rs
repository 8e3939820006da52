//! A certificate authority for tests, and a TLS client that can show any certificate.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use entente_io::Tls;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned};

use super::sockets::{connect, frame, hello, port, shake_hands};

pub(crate) const DAY: Duration = Duration::from_secs(86_400);

pub(crate) struct Authority(CertifiedIssuer<'static, KeyPair>);

/// A certificate and its key, both as PEM.
pub(crate) type CertifiedKey = (String, String);

/// The refusal in the answer to a hello, and the stream.
pub(crate) type Dialled = io::Result<(String, StreamOwned<ClientConnection, TcpStream>)>;

impl Authority {
    pub(crate) fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, name);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    pub(crate) fn pem(&self) -> String {
        self.0.pem()
    }

    pub(crate) fn issue_with(
        &self,
        name: &str,
        key: &KeyPair,
        change: impl FnOnce(&mut CertificateParams),
    ) -> CertifiedKey {
        let mut params = CertificateParams::new([name.to_owned()]).unwrap();
        change(&mut params);
        (params.signed_by(key, &self.0).unwrap().pem(), key.serialize_pem())
    }

    pub(crate) fn issue_until(&self, name: &str, end: SystemTime) -> CertifiedKey {
        self.issue_with(name, &KeyPair::generate().unwrap(), |params| params.not_after = end.into())
    }

    pub(crate) fn issue(&self, node: u64) -> CertifiedKey {
        self.issue_until(&format!("node-{node}.entente"), SystemTime::now() + DAY)
    }

    /// A certificate with this name that is good for clients only.
    pub(crate) fn issue_for_clients(&self, name: &str) -> CertifiedKey {
        self.issue_with(name, &KeyPair::generate().unwrap(), |params| {
            params.extended_key_usages = vec![rcgen::ExtendedKeyUsagePurpose::ClientAuth];
        })
    }

    pub(crate) fn client_tls(&self) -> Tls {
        trusting(&[self], self.issue_for_clients("client.entente"))
    }

    /// Plays a server that shows any certificate, and answers each hello as node `id`.
    pub(crate) fn pose_as(&self, id: u64, (certificate, key): CertifiedKey) -> SocketAddr {
        let chain = vec![CertificateDer::from_pem_slice(certificate.as_bytes()).unwrap()];
        let config = ServerConfig::builder_with_provider(stock_provider().into());
        let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let config = config.with_single_cert(chain, PrivateKeyDer::from_pem_slice(key.as_bytes()).unwrap());
        let (config, (listener, address)) = (Arc::new(config.unwrap()), port());
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let (mut stream, mut theirs) =
                    (StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), socket), [0; 42]);
                let _ = stream.read_exact(&mut theirs).and_then(|()| {
                    let to = u64::from_le_bytes(theirs[12..20].try_into().unwrap());
                    stream.write_all(&[hello(id, to), frame(b"in")].concat())?;
                    io::copy(&mut stream, &mut io::sink())
                });
            }
        });
        address
    }

    pub(crate) fn tls(&self, node: u64) -> Tls {
        trusting(&[self], self.issue(node))
    }

    /// Dials with a client that shows any certificate, or none, and claims to be node `id`.
    pub(crate) fn dial_at(
        &self,
        node: u64,
        address: SocketAddr,
        certified: Option<CertifiedKey>,
        id: u64,
    ) -> Dialled {
        self.dial_with(stock_provider(), (node, address), certified, id)
    }

    pub(crate) fn dial_with(
        &self,
        provider: CryptoProvider,
        (node, address): (u64, SocketAddr),
        certified: Option<CertifiedKey>,
        id: u64,
    ) -> Dialled {
        let mut roots = RootCertStore::empty();
        roots.add(self.0.der().clone()).unwrap();
        let config = ClientConfig::builder_with_provider(provider.into());
        let config = config.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
        let config = match certified {
            Some((certificate, key)) => {
                let chain = vec![CertificateDer::from_pem_slice(certificate.as_bytes()).unwrap()];
                config
                    .with_client_auth_cert(chain, PrivateKeyDer::from_pem_slice(key.as_bytes()).unwrap())
                    .unwrap()
            }
            None => config.with_no_client_auth(),
        };
        let client = ClientConnection::new(config.into(), format!("node-{node}.entente").try_into().unwrap());
        let mut stream = StreamOwned::new(client.unwrap(), connect(address));
        let refusal = shake_hands(&mut stream, &hello(id, node))?;
        let _ = stream.write_all(&frame(b"in"));
        Ok((refusal, stream))
    }
}

/// The provider that rustls has for ring.
#[expect(deprecated, reason = "a peer may use it")]
pub(crate) fn stock_provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

pub(crate) fn trusting(authorities: &[&Authority], (certificate, key): CertifiedKey) -> Tls {
    Tls::from_pem(String::from_iter(authorities.iter().map(|authority| authority.0.pem())), certificate, key)
        .unwrap()
}
