//! Certificates for a cluster under TLS.

use anyhow::Result;
use entente::Tls;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde::{Deserialize, Serialize};

/// What one node needs, as PEM.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Credentials {
    authority: String,
    certificate: String,
    key: String,
}

impl Credentials {
    /// Those of the nodes from 1 on, under a new authority.
    pub(super) fn issue(nodes: usize) -> Result<Vec<Self>> {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "benchmark");
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;
        let issue = |id| {
            let (params, key) =
                (CertificateParams::new([format!("node-{id}.entente")])?, KeyPair::generate()?);
            let certificate = params.signed_by(&key, &authority)?.pem();
            Ok(Self { authority: authority.pem(), certificate, key: key.serialize_pem() })
        };
        (1..=nodes).map(issue).collect()
    }

    pub(super) fn tls(&self) -> Result<Tls> {
        Ok(Tls::from_pem(&self.authority, &self.certificate, &self.key)?)
    }
}
