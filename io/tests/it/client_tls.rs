//! A client's certificate, and what it must not be good for.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use entente_core::{Inbox, NodeId, Transport};
use entente_io::Tcp;
use rcgen::{ExtendedKeyUsagePurpose, KeyPair};

use crate::authority::{Authority, DAY, trusting};
use crate::nodes::{Heard, Node, client_id, tolerant_client, tolerant_tcp};
use crate::sockets::{port, until};

const UNKNOWN: u64 = NodeId::UNKNOWN.0;

#[test]
fn one_certificate_serves_many_clients_at_a_seed_or_at_a_named_peer() {
    let ours = Authority::new("ours");
    let (one, tls) = (Node::start(1, tolerant_tcp().tls(ours.tls(1))), ours.client_tls());
    for (number, tcp) in
        [(0, tolerant_client([one.address()])), (1, tolerant_client([]).peer(1, one.address()))]
    {
        let client = Node::start(client_id(number), tcp.tls(tls.clone()));
        crate::clients::exchange_in_bulk(&client, &one);
    }
}

#[test]
fn a_node_does_not_start_with_the_other_kind_of_certificate() {
    let (ours, (_held, address)) = (Authority::new("ours"), port());
    let both_names = ours.issue_with("client.entente", &KeyPair::generate().unwrap(), |params| {
        params.subject_alt_names.push(rcgen::SanType::DnsName("node-1.entente".try_into().unwrap()));
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
    });
    for (id, tcp, words) in [
        (1, tolerant_tcp().tls(ours.client_tls()), "the certificate is not that of node 1"),
        (1, tolerant_tcp().tls(trusting(&[&ours], both_names)), "extendedKeyUsage=serverAuth,clientAuth"),
        (client_id(0), Tcp::connect([address]).tls(ours.tls(1)), "the certificate is not that of a client"),
    ] {
        let error = tcp.start(Inbox::new(NodeId(id), "test", Arc::<Heard>::default())).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[test]
fn a_clients_certificate_claims_no_members_id_and_a_members_no_clients() {
    let ours = Authority::new("ours");
    let (one, client) = (Node::start(1, tolerant_tcp().tls(ours.tls(1))), client_id(0));
    let dial = |certified, id| ours.dial_at(1, one.address(), Some(certified), id).unwrap();
    let _welcome = dial(ours.issue_for_clients("client.entente"), client_id(1));
    until("a true client gets in", || one.has(client_id(1), b"in"));

    let for_any_use = |name| ours.issue_until(name, SystemTime::now() + DAY);
    for (certified, id, words) in [
        (ours.issue_for_clients("client.entente"), 2, "shown for node 2 is refused"),
        (for_any_use("client.entente"), 2, "shown for node 2 is refused"),
        (ours.issue(2), client, "shown for a client is refused"),
        (for_any_use("*.entente"), client, "shown for a client is refused"),
        (for_any_use(&format!("node-{client}.entente")), client, "shown for a client is refused"),
    ] {
        let (refusal, _stream) = dial(certified, id);
        assert!(refusal.contains(words), "{refusal}");
    }
    assert_eq!(one.heard.packets.lock().len(), 1);
}

#[test]
fn a_clients_certificate_claims_no_operators_id_even_just_after_it_was_taken_for_a_clients() {
    let ours = Authority::new("ours");
    let (one, operator) = (Node::start(1, tolerant_tcp().tls(ours.tls(1))), NodeId::operator(0).0);
    let dial = |certified, id| ours.dial_at(1, one.address(), Some(certified), id).unwrap();
    let shared = ours.issue_for_clients("client.entente");
    let _welcome = dial(shared.clone(), client_id(1));
    until("the client gets in", || one.has(client_id(1), b"in"));

    for certified in [shared, ours.issue(2)] {
        let (refusal, _stream) = dial(certified, operator);
        assert!(refusal.contains("shown for an operator is refused"), "{refusal}");
    }
    assert!(!one.has(operator, b"in"));
    let _welcome = dial(ours.issue_for_clients("operator.entente"), operator);
    until("a true operator gets in", || one.has(operator, b"in"));
}

#[test]
fn a_seed_must_have_the_certificate_of_the_member_that_it_claims_to_be() {
    let ours = Authority::new("ours");
    let connect = |id, certified| {
        Node::start(client_id(0), tolerant_client([ours.pose_as(id, certified)]).tls(ours.client_tls()))
    };
    let client = connect(1, ours.issue(1));
    until("the true node 1 is heard", || client.has(1, b"in"));

    let for_any_use = || ours.issue_until("client.entente", SystemTime::now() + DAY);
    for (id, certified, words) in [
        (1, ours.issue(2), "the certificate shown for node 1 is refused"),
        (1, for_any_use(), "the certificate shown for node 1 is refused"),
        (1, ours.issue_for_clients("client.entente"), "usage for server authentication"),
        (client_id(1), for_any_use(), "has an id that no peer"),
        (1, Authority::new("theirs").issue(1), "UnknownIssuer"),
        (1, ours.issue_until("node-1.entente", SystemTime::now() - DAY), "expired"),
    ] {
        let client = connect(id, certified);
        client.await_refusal(UNKNOWN, words);
        assert!(client.heard.connections.lock().is_empty() && client.heard.packets.lock().is_empty());
    }
}

#[test]
fn a_client_renews_its_certificate_through_its_seed_and_is_cut_off_by_a_new_authority() {
    let (old, new) = (Authority::new("old"), Authority::new("new"));
    let (tls, client_tls) = (old.tls(1), old.client_tls());
    let one = Node::start(1, tolerant_tcp().timeout(Duration::from_millis(400)).tls(tls.clone()));
    let client = Node::start(
        client_id(0),
        tolerant_client([one.address()]).timeout(Duration::from_secs(2)).tls(client_tls.clone()),
    );
    client.reach(&one);
    assert!(client_tls.replace(&old.tls(2)).is_err());
    client_tls.replace(&old.client_tls()).unwrap();
    client.await_connections(1, 2);
    client.reach(&one);

    tls.replace(&new.tls(1)).unwrap();
    one.await_refusal(client.id, "the certificate shown for a client is refused");
    client.await_refusal(UNKNOWN, "UnknownIssuer");
}
