//! Mutual TLS: who gets in, who doesn't, and changing certificates while running.

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use entente_core::{Inbox, NodeId, Transport};
use entente_io::Tls;
use rcgen::KeyPair;
use rustls::crypto::CryptoProvider;

use crate::authority::{Authority, CertifiedKey, DAY, Dialled, stock_provider, trusting};
use crate::nodes::{Heard, Node, tolerant_tcp};
use crate::sockets::{await_close, frame, hello, shake_hands, until};

impl Authority {
    fn dial(&self, node: &Node, certified: Option<CertifiedKey>, id: u64) -> Dialled {
        self.dial_at(node.id, node.address(), certified, id)
    }
}

#[test]
fn a_working_connection_loses_and_reorders_nothing() {
    let ours = Authority::new("ours");
    let two = Node::start(2, tolerant_tcp().tls(ours.tls(2)));
    let one = Node::start(1, tolerant_tcp().tls(ours.tls(1)).allow_plaintext().peer(2, two.address()));
    crate::tcp::exchange_in_bulk(&one, &two);
}

#[test]
fn a_peer_on_a_provider_of_rustls_connects_with_every_cipher_suite_and_key_exchange() {
    let (ours, stock) = (Authority::new("ours"), stock_provider());
    let (one, mut ids) = (Node::start(1, tolerant_tcp().tls(ours.tls(1))), 2..);
    for &suite in stock.cipher_suites.iter().filter(|suite| suite.tls13().is_some()) {
        for (&group, id) in stock.kx_groups.iter().zip(&mut ids) {
            let provider =
                CryptoProvider { cipher_suites: vec![suite], kx_groups: vec![group], ..stock.clone() };
            let _open = ours.dial_with(provider, (1, one.address()), Some(ours.issue(id)), id).unwrap();
            until("its packet arrives", || one.has(id, b"in"));
        }
    }
    assert_eq!(ids.next(), Some(2 + 3 * 3));
}

#[test]
fn a_record_that_was_altered_or_replayed_closes_the_connection() {
    let ours = Authority::new("ours");
    let one = Node::start(1, tolerant_tcp().tls(ours.tls(1)));
    for (id, replayed) in [(2, false), (3, true)] {
        let (_, mut stream) = ours.dial(&one, Some(ours.issue(id)), id).unwrap();
        let mut record = Vec::new();
        stream.conn.writer().write_all(&frame(b"secret")).unwrap();
        stream.conn.write_tls(&mut record).unwrap();
        *record.last_mut().unwrap() ^= u8::from(!replayed);
        stream.sock.write_all(&record.repeat(1 + usize::from(replayed))).unwrap();
        await_close(&stream.sock);
        let packets = one.heard.packets.lock();
        let arrived = packets.iter().filter(|&packet| *packet == (id, b"secret".to_vec())).count();
        assert!(arrived <= usize::from(replayed), "it arrived {arrived} times");
    }
}

#[cfg(unix)]
#[test]
fn every_kind_of_key_that_openssl_makes_signs_and_is_verified() {
    let openssl = |script: &str, input: &str| {
        let script = format!("printf %s \"$0\" | openssl {script}");
        let output = std::process::Command::new("sh").args(["-c", &script, input]).output().unwrap();
        assert!(output.status.success(), "it needs openssl: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    };
    let ours = Authority::new("ours");
    for kind in
        ["EC -pkeyopt ec_paramgen_curve:P-256", "EC -pkeyopt ec_paramgen_curve:P-384", "RSA", "ED25519"]
    {
        let pkcs8 = openssl(&format!("genpkey -algorithm {kind}"), "");
        let issue = |name| ours.issue_with(name, &KeyPair::from_pem(&pkcs8).unwrap(), |_| ()).0;
        // That is SEC 1 or PKCS #1. Ed25519 has no older format.
        let older = (kind != "ED25519").then(|| openssl("pkey -traditional", &pkcs8));
        for key in older.into_iter().chain([pkcs8.clone()]) {
            let one = Node::start(
                1,
                tolerant_tcp().tls(trusting(&[&ours], (issue("node-1.entente"), key.clone()))),
            );
            let _open = ours.dial(&one, Some((issue("node-2.entente"), key.clone())), 2).unwrap();
            until(kind, || one.has(2, b"in"));
            let mismatch = Tls::from_pem(ours.pem(), ours.issue(1).0, key).unwrap_err();
            assert!(mismatch.to_string().contains("KeyMismatch"), "{mismatch}");
        }
    }
    let unknown = openssl("genpkey -algorithm ED448", "");
    let error = Tls::from_pem(ours.pem(), ours.issue(1).0, unknown).unwrap_err();
    assert!(error.to_string().contains("use P-256, P-384, Ed25519, or RSA"), "{error}");
}

#[test]
fn a_stranger_an_expired_certificate_and_a_member_posing_as_another_are_refused() {
    let ours = Authority::new("ours");
    let one = Node::start(1, tolerant_tcp().tls(ours.tls(1)));
    let expired = ours.issue_until("node-2.entente", SystemTime::now() - DAY);
    for certified in
        [None, Some(Authority::new("theirs").issue(2)), Some(Authority::new("ours").issue(2)), Some(expired)]
    {
        assert!(ours.dial(&one, certified, 2).is_err());
    }
    assert!(shake_hands(&mut one.connect(), &hello(2, 1)).is_err());

    let words = "the certificate shown for node 2 is refused";
    for certified in [ours.issue(3), ours.issue_until("*.entente", SystemTime::now() + DAY)] {
        let (refusal, stream) = ours.dial(&one, Some(certified), 2).unwrap();
        assert!(refusal.contains(words), "{refusal}");
        await_close(stream);
    }
    one.await_refusal(2, words);
    assert!(one.heard.packets.lock().is_empty());

    let _welcome = ours.dial(&one, Some(ours.issue(2)), 2).unwrap();
    until("the true node 2 gets in", || one.has(2, b"in"));
}

#[test]
fn a_joiner_is_answered_and_then_followed_to_its_address() {
    let ours = Authority::new("ours");
    let one = Node::start(1, tolerant_tcp().tls(ours.tls(1)));
    let joiner = Node::start(9, tolerant_tcp().tls(ours.tls(9)).peer(1, one.address()));
    joiner.reach(&one);
    one.reach(&joiner);
    one.transport.set_address(NodeId(9), Some(&joiner.address().to_string()));
    one.reach(&joiner);

    drop(joiner);
    let moved = Node::start(9, tolerant_tcp().tls(ours.tls(9)));
    one.transport.set_address(NodeId(9), Some(&moved.address().to_string()));
    one.reach(&moved);
    moved.reach(&one);
    one.transport.set_address(NodeId(9), None);
    assert!(one.transport.peers().is_empty());
}

#[test]
fn a_dialler_says_what_is_wrong_with_the_other_end() {
    let (ours, theirs) = (Authority::new("ours"), Authority::new("theirs"));
    let dial = |tcp: entente_io::Tcp, other: &Node, words| {
        Node::start(1, tcp.peer(2, other.address())).await_refusal(2, words)
    };
    let secure = || tolerant_tcp().tls(ours.tls(1));
    dial(secure(), &Node::start(2, tolerant_tcp().tls(theirs.tls(2))), "UnknownIssuer");
    dial(secure(), &Node::start(3, tolerant_tcp().tls(ours.tls(3))), "not valid for name \"node-2.entente\"");
    dial(secure(), &Node::start(2, tolerant_tcp()), "not set up for TLS");
    dial(tolerant_tcp(), &Node::start(2, tolerant_tcp().tls(ours.tls(2))), "speaks TLS");
    let outsider = tolerant_tcp().tls(trusting(&[&ours, &theirs], theirs.issue(1)));
    dial(outsider, &Node::start(2, tolerant_tcp().tls(ours.tls(2))), "UnknownCA");
}

#[test]
fn bad_certificates_and_keys_are_refused_when_they_are_loaded() {
    let ours = Authority::new("ours");
    let (root, (certificate, key)) = (ours.pem(), ours.issue(1));
    let (expired, its_key) = ours.issue_until("node-1.entente", SystemTime::now() - DAY);
    for (result, words) in [
        (Tls::from_pem("", &certificate, &key), "authorities: there is no PEM certificate"),
        (Tls::from_pem(&root, &key, &certificate), "certificate: there is no PEM certificate"),
        (Tls::from_pem(&root, &certificate, &root), "key: there is no unencrypted PEM private key"),
        (Tls::from_pem(&root, &certificate, &its_key), "KeyMismatch"),
        (Tls::from_pem(&root, &expired, &its_key), "expired"),
        (Tls::from_pem(Authority::new("theirs").pem(), &certificate, &key), "UnknownIssuer"),
        (Tls::from_files("absent.crt", "", ""), "could not read absent.crt"),
    ] {
        let error = result.unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
    let crlf = |pem: &str| pem.replace('\n', "\r\n");
    let tls = Tls::from_pem(crlf(&root), crlf(&certificate), crlf(&key)).unwrap();
    let error =
        tolerant_tcp().tls(tls).start(Inbox::new(NodeId(2), "test", Arc::<Heard>::default())).unwrap_err();
    assert!(error.to_string().contains("the certificate is not that of node 2"), "{error}");
}

#[test]
fn a_certificate_for_clients_only_or_servers_only_is_refused_and_the_old_one_stays() {
    use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};

    let ours = Authority::new("ours");
    let tls = ours.tls(1);
    let one = Node::start(1, tolerant_tcp().tls(tls.clone()));
    let renew = |usages: &[_]| {
        let (certificate, key) = ours.issue_with("node-1.entente", &KeyPair::generate().unwrap(), |params| {
            params.extended_key_usages = usages.to_vec();
        });
        tls.replace(&Tls::from_pem(ours.pem(), certificate, key)?)
    };
    for (id, usage, missing) in [(2, ClientAuth, "server"), (3, ServerAuth, "client")] {
        let error = renew(&[usage]).unwrap_err().to_string();
        assert!(error.contains(&format!("usage for {missing} authentication")), "{error}");
        assert!(error.contains("extendedKeyUsage=serverAuth,clientAuth"), "{error}");
        Node::start(id, tolerant_tcp().tls(ours.tls(id)).peer(1, one.address())).reach(&one);
    }
    renew(&[ServerAuth, ClientAuth]).unwrap();
}

#[test]
fn the_authority_is_changed_without_a_restart_and_a_node_left_behind_is_cut_off() {
    let (old, new) = (Authority::new("old"), Authority::new("new"));
    let tls = [1, 2, 3].map(|id| old.tls(id));
    let quick = |id: usize| tolerant_tcp().timeout(Duration::from_millis(400)).tls(tls[id - 1].clone());
    let one = Node::start(1, quick(1));
    let [two, three] = [2, 3].map(|id| Node::start(id, quick(id as usize).peer(1, one.address())));
    three.reach(&one);
    assert!(tls[0].replace(&old.tls(2)).is_err());

    for (trusted, issuer) in [(&[&old, &new][..], &old), (&[&old, &new], &new), (&[&new], &new)] {
        for id in [1, 2] {
            tls[id - 1].replace(&trusting(trusted, issuer.issue(id as u64))).unwrap();
            two.reach(&one);
        }
    }
    three.await_refusal(1, "UnknownIssuer");
    two.reach(&one);
    Node::start(4, tolerant_tcp().tls(new.tls(4)).peer(1, one.address())).reach(&one);
}

#[test]
fn a_connection_is_closed_when_its_certificate_expires() {
    let ours = Authority::new("ours");
    let one = Node::start(1, tolerant_tcp().timeout(Duration::from_millis(200)).tls(ours.tls(1)));
    let mut stream = None;
    until("it is refused", || {
        if stream.is_none() {
            let certified = ours.issue_until("node-2.entente", SystemTime::now() + Duration::from_secs(1));
            stream = ours.dial(&one, Some(certified), 2).ok();
        }
        stream.take_if(|(_, stream)| stream.write_all(&[0; 4]).is_err());
        one.has(2, b"in") && one.heard.refusals.lock().iter().any(|(_, reason)| reason.contains("expired"))
    });
}
