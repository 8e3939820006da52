//! Mistakes in setting up or calling a node. Each must be refused in words that name the cause.

use std::fmt::Debug;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::time::Duration;

use entente::election::Ring;
use entente::io::MemoryStorage;
use entente::mutex_algos::algorithms::RicartAgrawala;
use entente::{Builder, Error, Node, Tcp};

use crate::support::{PATIENCE, free_address, over_tcp, steady_cluster, until};

#[track_caller]
fn refused<T: Debug>(result: Result<T, Error>, because: &str) {
    let error = result.expect_err(because).to_string();
    assert!(error.contains(because), "expected `{because}` in: {error}");
}

/// Waits until both the status and a timed call give this reason.
#[track_caller]
fn stuck(node: &Node, because: &str) {
    until(because, || {
        let error = node.lock_timeout("a", Duration::from_millis(10)).expect_err("it can't have a view");
        error.to_string().contains(because) && node.status().to_string().contains(because)
    });
}

fn alone() -> Builder {
    Node::builder(1).storage(MemoryStorage::new())
}

fn addresses(count: usize) -> Vec<String> {
    (0..count).map(|_| free_address()).collect()
}

#[test]
fn settings_out_of_range() {
    refused(Node::builder(1).start(), "call `data_dir` or `storage`");
    refused(alone().lease(Duration::ZERO).start(), "from 20 ms to an hour");
    refused(alone().lease(Duration::MAX).start(), "from 20 ms to an hour");
    refused(alone().cluster_name("").start(), "from 1 to 128 bytes");
    refused(alone().token_floor(u64::MAX).start(), "the limit is 2^62");
    refused(Node::local_cluster(0), "from 1 to 64 nodes");
}

#[test]
fn names_and_values_out_of_range() {
    let node = &steady_cluster(1)[0];
    assert!(node.lock(&"é".repeat(512)).is_ok());
    refused(node.lock(&"n".repeat(1025)), "1024");
    refused(node.lock(""), "empty");
    refused(node.election("e").campaign(&"v".repeat(4097)), "the limit is 4096");
    refused(node.semaphore("s", 2).acquire(3), "3 permits of `s`, which has 2");
    refused(node.request("a").owner(&steady_cluster(1)[0].owner()).wait(), "another node");
    assert!(node.lock_timeout("a", Duration::MAX).is_ok());
}

#[test]
fn an_id_used_twice_in_one_list() {
    let tcp = || Tcp::listen(free_address());
    refused(alone().tcp(tcp().peer(1, "127.0.0.1:1")).start(), "id 1 is used twice");
    refused(alone().tcp(tcp().peer(2, "127.0.0.1:1").peer(2, "127.0.0.1:2")).start(), "given twice");
}

#[test]
fn an_id_used_by_two_processes() {
    let mut addresses = addresses(2);
    let nodes = [1, 2].map(|id| over_tcp(id, &addresses).start().unwrap());
    nodes[1].lock("a").unwrap().release();
    addresses[1] = free_address();
    let twin = over_tcp(2, &addresses).start().unwrap();
    until("the twin is told", || twin.status().to_string().contains("two running processes use the id 2"));
    assert!(nodes[1].lock_timeout("a", PATIENCE).is_ok());
}

#[test]
fn an_id_that_is_missing_from_the_cluster() {
    let addresses = addresses(3);
    let members = [1, 2].map(|id| over_tcp(id, &addresses[..2]).start().unwrap());
    stuck(&over_tcp(3, &addresses).start().unwrap(), "the voters are 1, 2, 3 on node 3 but 1, 2 on node 1");
    assert!(members[0].lock_timeout("a", PATIENCE).is_ok());
}

#[test]
fn founders_with_other_settings_agree_on_one_set_and_the_overruled_says_so() {
    type Differ = fn(Builder) -> Builder;
    let differences: [(Differ, &str); 5] = [
        (|it| it.mutex(RicartAgrawala::new()), "the cluster's mutex algorithm is `"),
        (|it| it.election(Ring::new()), "the cluster's election algorithm is `"),
        (|it| it.lock_cache(0), "the cluster's lock cache is `"),
        (|it| it.lease(Duration::from_secs(2)), "the cluster's lease is `2s`, in place of this node's `1s`"),
        (|it| it.preempt(true), "the cluster's pre-emption is `"),
    ];
    for (differ, words) in differences {
        let addresses = addresses(2);
        let nodes = [over_tcp(1, &addresses), differ(over_tcp(2, &addresses))].map(|it| it.start().unwrap());
        nodes.iter().for_each(|node| node.lock_timeout("a", PATIENCE).unwrap().release());
        assert_eq!(nodes[0].settings(), nodes[1].settings());
        assert_eq!(nodes.iter().filter(|node| node.status().summary.contains(words)).count(), 1, "{words}");
    }
}

#[test]
fn a_peer_of_another_cluster() {
    let addresses = addresses(2);
    let builders = [over_tcp(1, &addresses), over_tcp(2, &addresses).cluster_name("staging")];
    builders.map(|it| it.start().unwrap()).iter().for_each(|node| stuck(node, "staging"));
}

#[test]
fn a_new_cluster_waits_for_all_its_nodes_unless_it_is_bootstrapped() {
    let addresses = addresses(3);
    let [first, second] = [1, 2].map(|id| over_tcp(id, &addresses).start().unwrap());
    stuck(&first, "a new cluster needs all of nodes 1, 2, 3 once; node 3 is missing");
    second.shutdown();
    let _second = over_tcp(2, &addresses).bootstrap(true).start().unwrap();
    assert!(first.lock_timeout("a", PATIENCE).is_ok());
}

#[test]
fn a_port_in_use_or_open_to_the_world() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap();
    refused(alone().tcp(Tcp::listen(address)).start(), &format!("could not listen on {address}"));
    refused(alone().tcp(Tcp::listen("0.0.0.0:0")).start(), "allow_plaintext");
}

fn used_once(data: &Path) {
    let node = Node::builder(1).data_dir(data).start().unwrap();
    node.lock("a").unwrap().release();
    refused(Node::builder(1).data_dir(data).start(), "in use");
    node.shutdown();
}

#[test]
fn a_data_directory_of_another_node_or_cluster() {
    let data = tempfile::tempdir().unwrap();
    used_once(data.path());
    let builder = |id: u64| Node::builder(id).data_dir(data.path());
    refused(builder(2).start(), "node 1");
    refused(builder(1).cluster_name("staging").start(), "staging");
    refused(builder(1).tcp(Tcp::listen(free_address()).peer(2, "127.0.0.1:1")).start(), "set of voters");
    assert!(builder(1).start().is_ok(), "a refusal did harm");
}

#[test]
fn a_damaged_data_directory_is_named_and_left_alone() {
    let data = tempfile::tempdir().unwrap();
    used_once(data.path());
    let mut files = std::fs::read_dir(data.path()).unwrap().map(|entry| entry.unwrap().path());
    let head = files.find(|path| path.ends_with("log-views.head")).unwrap();
    let damaged: Vec<u8> = std::fs::read(&head).unwrap().iter().map(|byte| byte ^ 0x20).collect();
    std::fs::write(&head, &damaged).unwrap();
    refused(Node::builder(1).data_dir(data.path()).start(), "log-views.head");
    assert_eq!(std::fs::read(&head).unwrap(), damaged);
}

#[test]
fn garbage_on_the_port_closes_that_connection_and_harms_nothing() {
    let addresses = addresses(2);
    let nodes = [1, 2].map(|id| over_tcp(id, &addresses).lease(Duration::from_secs(4)).start().unwrap());
    let guard = nodes[0].lock("a").unwrap();
    for garbage in [&b"GET / HTTP/1.1\r\n\r\n"[..], &[0xff; 4096], &[0; 4096]] {
        let mut stranger = TcpStream::connect(&addresses[0]).unwrap();
        stranger.set_read_timeout(Some(PATIENCE)).unwrap();
        stranger.write_all(garbage).unwrap();
        let end = stranger.read_to_end(&mut Vec::new());
        assert!(end.is_ok() || end.is_err_and(|it| it.kind() == std::io::ErrorKind::ConnectionReset));
    }
    assert!(guard.is_valid() && matches!(nodes[1].try_lock("a"), Err(Error::Busy { .. })));
}
