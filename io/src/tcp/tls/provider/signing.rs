//! Private keys, their signatures, and the checking of others' signatures.

use std::sync::Arc;

use ring::rand::SystemRandom;
use ring::signature::{self, EcdsaKeyPair, EcdsaSigningAlgorithm, Ed25519KeyPair, KeyPair, RsaKeyPair};
use rustls::crypto::{KeyProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::{AlgorithmIdentifier, PrivateKeyDer, SubjectPublicKeyInfoDer, alg_id};
use rustls::sign::{Signer, SigningKey, public_key_to_spki};
use rustls::{Error, SignatureAlgorithm, SignatureScheme};
use webpki::ring as verify;

/// A certificate may bear any signature that webpki can check. A handshake bears one of TLS 1.3's.
pub(super) static VERIFICATION: WebPkiSupportedAlgorithms = WebPkiSupportedAlgorithms {
    all: webpki::ALL_VERIFICATION_ALGS,
    mapping: &[
        (SignatureScheme::ECDSA_NISTP256_SHA256, &[verify::ECDSA_P256_SHA256]),
        (SignatureScheme::ECDSA_NISTP384_SHA384, &[verify::ECDSA_P384_SHA384]),
        (SignatureScheme::ED25519, &[verify::ED25519]),
        (SignatureScheme::RSA_PSS_SHA256, &[verify::RSA_PSS_2048_8192_SHA256_LEGACY_KEY]),
        (SignatureScheme::RSA_PSS_SHA384, &[verify::RSA_PSS_2048_8192_SHA384_LEGACY_KEY]),
        (SignatureScheme::RSA_PSS_SHA512, &[verify::RSA_PSS_2048_8192_SHA512_LEGACY_KEY]),
    ],
};

#[derive(Debug)]
pub(super) struct Keys;

impl KeyProvider for Keys {
    fn load_private_key(&self, der: PrivateKeyDer<'static>) -> Result<Arc<dyn SigningKey>, Error> {
        let curve = || CURVES.iter().find_map(|curve| Some(Pair::Ecdsa(curve.load(&der)?, curve)));
        let pair = curve().or_else(|| match &der {
            PrivateKeyDer::Pkcs1(_) => RsaKeyPair::from_der(der.secret_der()).ok().map(Pair::Rsa),
            _ => (RsaKeyPair::from_pkcs8(der.secret_der()).map(Pair::Rsa))
                .or_else(|_| Ed25519KeyPair::from_pkcs8_maybe_unchecked(der.secret_der()).map(Pair::Ed25519))
                .ok(),
        });
        let advice =
            "the key is of no supported kind; use P-256, P-384, Ed25519, or RSA of 2,048 to 4,096 bits";
        Ok(Arc::new(Key(Arc::new(pair.ok_or_else(|| Error::General(advice.into()))?))))
    }
}

#[derive(Debug)]
struct Curve {
    algorithm: &'static EcdsaSigningAlgorithm,
    scheme: SignatureScheme,
    identifier: AlgorithmIdentifier,
    /// The length of a private key, and of each coordinate of a public one.
    bytes: u8,
}

static CURVES: [Curve; 2] = [
    Curve {
        algorithm: &signature::ECDSA_P256_SHA256_ASN1_SIGNING,
        scheme: SignatureScheme::ECDSA_NISTP256_SHA256,
        identifier: alg_id::ECDSA_P256,
        bytes: 32,
    },
    Curve {
        algorithm: &signature::ECDSA_P384_SHA384_ASN1_SIGNING,
        scheme: SignatureScheme::ECDSA_NISTP384_SHA384,
        identifier: alg_id::ECDSA_P384,
        bytes: 48,
    },
];

impl Curve {
    fn load(&self, key: &PrivateKeyDer<'_>) -> Option<EcdsaKeyPair> {
        let (der, random) = (key.secret_der(), SystemRandom::new());
        if !matches!(key, PrivateKeyDer::Sec1(_)) {
            return EcdsaKeyPair::from_pkcs8(self.algorithm, der, &random).ok();
        }
        // ring doesn't read this format (RFC 5915). The private key follows the version, the public key
        // comes last, and ring checks that the two belong together.
        let (version_and_header, bytes) = ([2, 1, 1, 4, self.bytes], usize::from(self.bytes));
        let private =
            (2..=3).find_map(|start| der.get(start..)?.strip_prefix(&version_and_header))?.get(..bytes)?;
        let public = der.get(der.len().checked_sub(1 + 2 * bytes)?..)?;
        EcdsaKeyPair::from_private_key_and_public_key(self.algorithm, private, public, &random).ok()
    }
}

#[derive(Debug)]
enum Pair {
    Ecdsa(EcdsaKeyPair, &'static Curve),
    Ed25519(Ed25519KeyPair),
    Rsa(RsaKeyPair),
}

/// A private key. Each kind signs by one scheme: for RSA, the one that every TLS 1.3 peer must support.
#[derive(Clone, Debug)]
struct Key(Arc<Pair>);

impl SigningKey for Key {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        offered.contains(&self.scheme()).then(|| Box::new(self.clone()) as _)
    }

    fn public_key(&self) -> Option<SubjectPublicKeyInfoDer<'_>> {
        Some(match &*self.0 {
            Pair::Ecdsa(pair, curve) => public_key_to_spki(&curve.identifier, pair.public_key()),
            Pair::Ed25519(pair) => public_key_to_spki(&alg_id::ED25519, pair.public_key()),
            Pair::Rsa(pair) => public_key_to_spki(&alg_id::RSA_ENCRYPTION, pair.public_key()),
        })
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        match *self.0 {
            Pair::Ecdsa(..) => SignatureAlgorithm::ECDSA,
            Pair::Ed25519(_) => SignatureAlgorithm::ED25519,
            Pair::Rsa(_) => SignatureAlgorithm::RSA,
        }
    }
}

impl Signer for Key {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, Error> {
        let random = SystemRandom::new();
        let signed = match &*self.0 {
            Pair::Ecdsa(pair, _) => pair.sign(&random, message).map(|signature| signature.as_ref().to_vec()),
            Pair::Ed25519(pair) => Ok(pair.sign(message).as_ref().to_vec()),
            Pair::Rsa(pair) => {
                let mut bytes = vec![0; pair.public().modulus_len()];
                pair.sign(&signature::RSA_PSS_SHA256, &random, message, &mut bytes).map(|()| bytes)
            }
        };
        signed.map_err(|_| Error::General("could not sign with this node's key".into()))
    }

    fn scheme(&self) -> SignatureScheme {
        match *self.0 {
            Pair::Ecdsa(_, curve) => curve.scheme,
            Pair::Ed25519(_) => SignatureScheme::ED25519,
            Pair::Rsa(_) => SignatureScheme::RSA_PSS_SHA256,
        }
    }
}
