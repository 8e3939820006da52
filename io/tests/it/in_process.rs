//! The in-process network and memory storage, beyond what the conformance suites ask.

use entente_core::{Inbox, NodeId, Transport};
use entente_io::{LocalNetwork, MemoryStorage};

use crate::nodes::Node;
use crate::{fill, open, record};

#[test]
fn a_cut_stops_one_direction_and_a_partition_both_until_they_heal() {
    let network = LocalNetwork::new([1, 2, 3]);
    let [one, two, three] = [1, 2, 3].map(|id| Node::start(id, network.transport(id)));
    network.cut(1, 2);
    network.partition([3], [1, 2]);
    let cut = [(&one, &two), (&one, &three), (&three, &one), (&two, &three), (&three, &two)];
    cut.iter().for_each(|(from, to)| from.send(to.id, b"lost"));
    two.reach(&one);
    network.heal();
    for (from, to) in cut {
        from.reach(to);
        assert!(!to.has(from.id, b"lost"));
    }
}

#[test]
fn an_id_runs_once_at_a_time_and_its_earlier_incarnation_stays_silent() {
    let network = LocalNetwork::new([1, 2]);
    let [old, two] = [1, 2].map(|id| Node::start(id, network.transport(id)));
    let start =
        |transport, id| network.transport(transport).start(Inbox::new(NodeId(id), "test", two.heard.clone()));
    assert!(start(1, 1).unwrap_err().to_string().contains("a node with that id is running"));
    assert!(start(3, 4).unwrap_err().to_string().contains("given to node 4"));

    old.transport.stop();
    let new = Node::start(1, network.transport(1));
    old.send(2, b"ghost");
    drop(old);
    new.reach(&two);
    assert!(!two.has(1, b"ghost"));
}

#[test]
fn a_power_cut_ends_open_logs_and_drops_what_was_not_synced() {
    let storage = MemoryStorage::new();
    let (mut old, _) = open(&storage, "a").unwrap();
    fill(&mut *old, 0..2);
    old.append(&record(2)).unwrap();
    storage.clone().power_cut();

    let (_new, found) = open(&storage, "a").unwrap();
    assert_eq!(found, 0..2);
    assert!(old.append(b"late").is_err() && old.sync().is_err());
    drop(old);
    assert!(open(&storage, "a").is_err(), "dropping the old handle closed the new one's log");
}

#[test]
fn a_node_that_the_network_was_not_made_with_is_heard_and_answered() {
    let network = LocalNetwork::new([1, 2]);
    let [one, joiner] = [1, 9].map(|id| Node::start(id, network.transport(id)));
    joiner.reach(&one);
    one.reach(&joiner);
}

#[test]
fn deliveries_go_on_after_one_has_panicked() {
    let network = LocalNetwork::new([1, 2]);
    let [one, two] = [1, 2].map(|id| Node::start(id, network.transport(id)));
    one.poison(&two);
    one.reach(&two);
}

#[test]
fn a_client_takes_its_id_from_the_inbox_and_is_answered_and_cut_off_by_it() {
    let (network, id) = (LocalNetwork::new([1, 2]), NodeId::client(7));
    let [one, two] = [1, 2].map(|id| Node::start(id, network.transport(id)));
    assert_eq!(network.client().peers(), [NodeId(1), NodeId(2)]);
    let client = Node::start(id.0, network.client());
    client.reach(&one);
    one.reach(&client);

    network.partition([id], [1]);
    client.send(1, b"lost");
    one.send(id.0, b"lost");
    client.reach(&two);
    network.heal();
    client.reach(&one);
    one.reach(&client);
    assert!(!one.has(id.0, b"lost") && !client.has(1, b"lost"));

    let error = network.client().start(Inbox::new(NodeId(3), "test", one.heard.clone())).unwrap_err();
    assert!(error.to_string().contains("its transport is a client's"), "{error}");
}
