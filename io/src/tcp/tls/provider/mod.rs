//! The cryptography that rustls uses here when the process has installed no default provider.
//!
//! rustls has providers of its own, behind its features `ring` and `aws_lc_rs`. But Cargo builds rustls
//! once for the whole program, and with both features on, the service's own `ClientConfig::builder()`
//! panics. Turning on either feature would therefore break the services that chose the other, and
//! installing a default would break those that install theirs later. So this crate does neither, and
//! connects rustls's traits to ring itself. Every algorithm is ring's, and only TLS 1.3 is offered.

mod exchange;
mod signing;
mod suites;

use std::sync::Arc;

use ring::rand::{SecureRandom as _, SystemRandom};
use rustls::crypto::{CryptoProvider, GetRandomFailed, SecureRandom};

/// The process's default provider, or else the one on ring.
pub(super) fn choose() -> Arc<CryptoProvider> {
    CryptoProvider::get_default().cloned().unwrap_or_else(|| {
        Arc::new(CryptoProvider {
            cipher_suites: suites::ALL.iter().map(Into::into).collect(),
            kx_groups: exchange::ALL.iter().map(|group| group as _).collect(),
            signature_verification_algorithms: signing::VERIFICATION,
            secure_random: &Random,
            key_provider: &signing::Keys,
        })
    })
}

#[derive(Debug)]
struct Random;

impl SecureRandom for Random {
    fn fill(&self, bytes: &mut [u8]) -> Result<(), GetRandomFailed> {
        SystemRandom::new().fill(bytes).map_err(|_| GetRandomFailed)
    }
}
