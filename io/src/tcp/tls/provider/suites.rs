//! The cipher suites of TLS 1.3: hashes, and the protection of records.

use ring::{aead, digest, hmac};
use rustls::crypto::CipherSuiteCommon;
use rustls::crypto::cipher::{
    AeadKey, InboundOpaqueMessage, InboundPlainMessage, Iv, MessageDecrypter, MessageEncrypter, Nonce,
    OutboundOpaqueMessage, OutboundPlainMessage, PrefixedPayload, Tls13AeadAlgorithm,
    UnsupportedOperationError, make_tls13_aad,
};
use rustls::crypto::hash::{Context, Hash, HashAlgorithm, Output};
use rustls::crypto::hmac::{Hmac, Key, Tag};
use rustls::crypto::tls13::HkdfUsingHmac;
use rustls::{CipherSuite, ConnectionTrafficSecrets, ContentType, Error, ProtocolVersion, Tls13CipherSuite};

pub(super) static ALL: [Tls13CipherSuite; 3] = [
    suite(
        CipherSuite::TLS13_AES_256_GCM_SHA384,
        &Cipher(&aead::AES_256_GCM),
        &SHA384,
        &HkdfUsingHmac(&SHA384),
    ),
    suite(
        CipherSuite::TLS13_AES_128_GCM_SHA256,
        &Cipher(&aead::AES_128_GCM),
        &SHA256,
        &HkdfUsingHmac(&SHA256),
    ),
    suite(
        CipherSuite::TLS13_CHACHA20_POLY1305_SHA256,
        &Cipher(&aead::CHACHA20_POLY1305),
        &SHA256,
        &HkdfUsingHmac(&SHA256),
    ),
];

static SHA256: Sha = Sha(HashAlgorithm::SHA256, &hmac::HMAC_SHA256);
static SHA384: Sha = Sha(HashAlgorithm::SHA384, &hmac::HMAC_SHA384);

/// rustls changes the key after this many records. It is the limit that AES-GCM needs.
const RECORDS_PER_KEY: u64 = 1 << 24;

const fn suite(
    suite: CipherSuite,
    cipher: &'static Cipher,
    hash: &'static Sha,
    hkdf: &'static HkdfUsingHmac<'static>,
) -> Tls13CipherSuite {
    let common = CipherSuiteCommon { suite, hash_provider: hash, confidentiality_limit: RECORDS_PER_KEY };
    Tls13CipherSuite { common, hkdf_provider: hkdf, aead_alg: cipher, quic: None }
}

/// A hash function, and the HMAC that is built on it.
struct Sha(HashAlgorithm, &'static hmac::Algorithm);

impl Hash for Sha {
    fn start(&self) -> Box<dyn Context> {
        Box::new(Hasher(digest::Context::new(self.1.digest_algorithm())))
    }

    fn hash(&self, bytes: &[u8]) -> Output {
        Output::new(digest::digest(self.1.digest_algorithm(), bytes).as_ref())
    }

    fn output_len(&self) -> usize {
        self.1.digest_algorithm().output_len()
    }

    fn algorithm(&self) -> HashAlgorithm {
        self.0
    }
}

#[derive(Clone)]
struct Hasher(digest::Context);

impl Context for Hasher {
    fn fork_finish(&self) -> Output {
        self.fork().finish()
    }

    fn fork(&self) -> Box<dyn Context> {
        Box::new(self.clone())
    }

    fn finish(self: Box<Self>) -> Output {
        Output::new(self.0.finish().as_ref())
    }

    fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }
}

impl Hmac for Sha {
    fn with_key(&self, key: &[u8]) -> Box<dyn Key> {
        Box::new(HmacKey(hmac::Key::new(*self.1, key)))
    }

    fn hash_output_len(&self) -> usize {
        self.output_len()
    }
}

struct HmacKey(hmac::Key);

impl Key for HmacKey {
    fn sign_concat(&self, first: &[u8], middle: &[&[u8]], last: &[u8]) -> Tag {
        let mut context = hmac::Context::with_key(&self.0);
        [&[first], middle, &[last]].into_iter().flatten().for_each(|part| context.update(part));
        Tag::new(context.sign().as_ref())
    }

    fn tag_len(&self) -> usize {
        self.0.algorithm().digest_algorithm().output_len()
    }
}

struct Cipher(&'static aead::Algorithm);

impl Cipher {
    fn with_key(&self, key: &AeadKey, iv: Iv) -> Box<RecordKey> {
        let key =
            aead::UnboundKey::new(self.0, key.as_ref()).expect("rustls derives a key of `key_len` bytes");
        Box::new(RecordKey { key: aead::LessSafeKey::new(key), iv })
    }
}

impl Tls13AeadAlgorithm for Cipher {
    fn encrypter(&self, key: AeadKey, iv: Iv) -> Box<dyn MessageEncrypter> {
        self.with_key(&key, iv)
    }

    fn decrypter(&self, key: AeadKey, iv: Iv) -> Box<dyn MessageDecrypter> {
        self.with_key(&key, iv)
    }

    fn key_len(&self) -> usize {
        self.0.key_len()
    }

    /// Only TLS in the kernel needs this.
    fn extract_keys(&self, _: AeadKey, _: Iv) -> Result<ConnectionTrafficSecrets, UnsupportedOperationError> {
        Err(UnsupportedOperationError)
    }
}

/// Protects the records of one direction, as section 5.2 of RFC 8446 lays down.
struct RecordKey {
    key: aead::LessSafeKey,
    iv: Iv,
}

impl RecordKey {
    /// rustls gives each record under one key a number of its own, so no nonce repeats.
    fn nonce(&self, number: u64) -> aead::Nonce {
        aead::Nonce::assume_unique_for_key(Nonce::new(&self.iv, number).0)
    }
}

impl MessageEncrypter for RecordKey {
    fn encrypt(
        &mut self,
        plain: OutboundPlainMessage<'_>,
        number: u64,
    ) -> Result<OutboundOpaqueMessage, Error> {
        let length = self.encrypted_payload_len(plain.payload.len());
        let mut body = PrefixedPayload::with_capacity(length);
        body.extend_from_chunks(&plain.payload);
        body.extend_from_slice(&[plain.typ.into()]);
        let header = aead::Aad::from(make_tls13_aad(length));
        match self.key.seal_in_place_append_tag(self.nonce(number), header, &mut body) {
            // On the outside, every record of TLS 1.3 looks like application data of TLS 1.2.
            Ok(()) => {
                Ok(OutboundOpaqueMessage::new(ContentType::ApplicationData, ProtocolVersion::TLSv1_2, body))
            }
            Err(_) => Err(Error::EncryptError),
        }
    }

    /// The content is followed by its type, in one byte, and the tag.
    fn encrypted_payload_len(&self, content: usize) -> usize {
        content + 1 + self.key.algorithm().tag_len()
    }
}

impl MessageDecrypter for RecordKey {
    fn decrypt<'a>(
        &mut self,
        mut record: InboundOpaqueMessage<'a>,
        number: u64,
    ) -> Result<InboundPlainMessage<'a>, Error> {
        let header = aead::Aad::from(make_tls13_aad(record.payload.len()));
        let opened = self.key.open_in_place(self.nonce(number), header, &mut record.payload);
        let length = opened.map_err(|_| Error::DecryptError)?.len();
        record.payload.truncate(length);
        record.into_tls13_unpadded_message()
    }
}
