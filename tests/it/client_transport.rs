//! Clients on real transports: finding the voters, proving who they are, and being refused or rude.

#[cfg(feature = "tls")]
#[expect(dead_code, reason = "the tests of `entente-io` use the rest")]
#[path = "../../io/tests/it/authority.rs"]
mod authority;
#[expect(dead_code, reason = "the tests of `entente-io` use the rest")]
#[path = "../../io/tests/it/sockets.rs"]
mod sockets;
#[path = "../../io/examples/custom_io/transport.rs"]
mod udp;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use entente::io::MemoryStorage;
use entente::protocol::{Inbox, Receiver, Transport, TransportError};
use entente::{Builder, Error, Node, NodeId, Tcp};
use parking_lot::Mutex;

use crate::support::{PATIENCE, eventually, free_address, over_tcp, tcp_among, together, until};

/// No hiccup of a busy machine outlasts it.
const LEASE: Duration = Duration::from_secs(3);

fn start(builder: Builder) -> Node {
    builder.lease(LEASE).start().unwrap()
}

fn three_voters() -> ([String; 3], [Node; 3]) {
    let addresses = [(); 3].map(|()| free_address());
    let voters = [1, 2, 3].map(|id| start(over_tcp(id, &addresses)));
    together(&voters);
    (addresses, voters)
}

#[track_caller]
fn assert_held(asker: &Node, name: &str) {
    let answer =
        eventually("the cluster answers", || match asker.lock_timeout(name, Duration::from_millis(100)) {
            Err(Error::NoLeader | Error::NoMajority { .. }) => None,
            answer => Some(answer),
        });
    assert!(matches!(answer, Err(Error::Timeout { .. })), "{answer:?}");
}

/// Waits until a client's error for a lock says these words, and returns that error.
#[track_caller]
fn await_error(client: &Node, words: &str) -> String {
    let mut last = String::new();
    let deadline = Instant::now() + PATIENCE;
    while !last.contains(words) {
        assert!(Instant::now() < deadline, "{words:?} is not in {last:?}");
        last = client.lock_timeout("refused", Duration::from_millis(50)).unwrap_err().to_string();
    }
    last
}

#[test]
fn one_address_is_enough_and_the_client_outlives_the_voter_at_it() {
    let (addresses, [one, two, _three]) = three_voters();
    let client = start(Node::client(Tcp::connect([&addresses[0]])));
    let guard = client.lock_timeout("ledger", PATIENCE).unwrap();
    assert_held(&two, "ledger");
    until("it hears all three", || client.status().missing.is_empty());

    drop(one);
    assert!(client.lock_timeout("other", PATIENCE).unwrap().token() > guard.token());
    assert!(guard.is_valid());
}

#[test]
fn the_error_says_what_is_wrong_at_a_seed() {
    let address = [free_address()];
    let _voter = start(over_tcp(1, &address).cluster_name("orders"));
    let stranger = start(Node::client(Tcp::connect(&address)));
    let error = await_error(&stranger, "is in cluster \"entente\", and node 1 in cluster \"orders\"");
    assert!(error.contains(&format!("can't connect: at {}: ", address[0])), "{error}");

    let (_held, silent) = sockets::port();
    let lost = start(Node::client(Tcp::connect([silent]).timeout(Duration::from_millis(100))));
    await_error(&lost, &format!("at {silent}: no answer"));
}

#[test]
fn a_client_follows_voters_that_move_one_after_another() {
    let (mut addresses, storage) = ([(); 3].map(|()| free_address()), [(); 3].map(|()| MemoryStorage::new()));
    let start_voter = |at: usize, addresses: &[String]| {
        Some(start(over_tcp(at as u64 + 1, addresses).storage(storage[at].clone())))
    };
    let mut voters = [0, 1, 2].map(|at| start_voter(at, &addresses));
    let client = start(Node::client(Tcp::connect([&addresses[0]])));
    let mut token = client.lock_timeout("ledger", PATIENCE).unwrap().token();
    for at in 0..3 {
        until("all are ready", || voters.iter().flatten().all(Node::is_ready));
        (voters[at], addresses[at]) = (None, free_address());
        let other = voters[(at + 1) % 3].as_ref().unwrap();
        eventually("it is moved", || other.set_address(at as u64 + 1, &addresses[at]).ok());
        voters[at] = start_voter(at, &addresses);
        together(voters.iter().flatten());
        until("the client hears all three", || client.status().missing.is_empty());
        let next = client.lock_timeout(&format!("after move {at}"), PATIENCE).unwrap().token();
        assert!(std::mem::replace(&mut token, next) < next);
    }
}

#[test]
fn a_client_believes_the_voter_that_answers_when_the_others_have_moved_at_once() {
    let (mut addresses, storage) = ([(); 3].map(|()| free_address()), [(); 3].map(|()| MemoryStorage::new()));
    let start_voters = |addresses: &[String]| {
        [1, 2, 3].map(|id| {
            let tcp = Arc::new(tcp_among(id, addresses));
            (start(Node::builder(id).transport(tcp.clone()).storage(storage[id as usize - 1].clone())), tcp)
        })
    };
    let voters = start_voters(&addresses);
    together(voters.iter().map(|(node, _)| node));
    let client = start(Node::client(Tcp::connect([&addresses[0]])));
    let token = client.lock_timeout("before", PATIENCE).unwrap().token();
    until("the client hears all three", || client.status().missing.is_empty());

    // They say no goodbye, so no later view shows which of them has the newest word.
    voters.iter().for_each(|(_, tcp)| tcp.stop());
    drop(voters);
    addresses[1..].fill_with(free_address);
    let _voters = start_voters(&addresses);
    assert!(client.lock_timeout("after", PATIENCE).unwrap().token() > token);
}

#[test]
fn a_client_works_over_a_users_own_transport() {
    let ids = [1, 2, 3].map(NodeId);
    let udp = udp::Udp::on_loopback(ids);
    let voters =
        ids.map(|id| start(Node::builder(id).transport(udp(Some(id))).storage(MemoryStorage::new())));
    let [first, second] = [(); 2].map(|()| start(Node::client(udp(None))));
    let guard = first.lock_timeout("ledger", PATIENCE).unwrap();
    assert_held(&second, "ledger");
    first.shutdown();
    assert!(second.lock_timeout("ledger", PATIENCE).unwrap().token() > guard.token());
    drop((second, voters));
}

#[cfg(feature = "tls")]
#[test]
fn under_tls_a_clients_certificate_serves_clients_and_nothing_else() {
    let (ours, theirs) = (authority::Authority::new("ours"), authority::Authority::new("theirs"));
    let (listener, address) = sockets::port();
    let tcp = Tcp::from_listener(listener).tls(ours.tls(1));
    let voter = start(Node::builder(1).tcp(tcp).storage(MemoryStorage::new()).cluster_name("test"));
    let client = |tls| Node::client(Tcp::connect([address]).tls(tls)).cluster_name("test").start();
    let [first, second] = [(); 2].map(|()| client(ours.client_tls()).unwrap());
    let guard = first.lock_timeout("ledger", PATIENCE).unwrap();
    assert_held(&second, "ledger");

    await_error(&client(theirs.client_tls()).unwrap(), "UnknownIssuer");
    let error = client(ours.tls(2)).unwrap_err().to_string();
    assert!(error.contains("the certificate is not that of a client"), "{error}");
    let tcp = Tcp::listen("127.0.0.1:0").peer(1, address).tls(ours.client_tls());
    let error = Node::builder(2).tcp(tcp).join().start().unwrap_err().to_string();
    assert!(error.contains("the certificate is not that of node 2"), "{error}");

    let (refusal, _stream) =
        ours.dial_at(1, address, Some(ours.issue_for_clients("client.entente")), 2).unwrap();
    assert!(refusal.contains("the certificate shown for node 2 is refused"), "{refusal}");
    until("the operator sees it", || voter.status().refused.get(&NodeId(2)) == Some(&refusal));
    assert!(guard.is_valid());
}

/// A client's transport that remembers the last packets that it sent, and can stop reading.
struct Rude {
    tcp: Tcp,
    /// The last heartbeat and the last ordered packet for each voter.
    last: Mutex<[[Vec<u8>; 2]; 3]>,
    ears: Arc<Ears>,
}

#[derive(Default)]
struct Ears {
    inbox: OnceLock<Inbox>,
    deaf: AtomicBool,
}

impl Receiver for Ears {
    fn receive(&self, from: NodeId, packets: &mut dyn Iterator<Item = &[u8]>) {
        while self.deaf.load(SeqCst) {
            thread::sleep(Duration::from_millis(10));
        }
        self.inbox.get().unwrap().deliver_all(from, packets);
    }

    fn admitted(&self, peer: NodeId) {
        self.inbox.get().unwrap().connected(peer);
    }
}

impl Transport for Rude {
    fn start(&self, inbox: Inbox) -> Result<(), TransportError> {
        let inbox = self.ears.inbox.get_or_init(|| inbox);
        self.tcp.start(Inbox::new(inbox.id(), inbox.cluster(), self.ears.clone()))
    }

    fn send(&self, to: NodeId, packet: &[u8]) {
        self.last.lock()[to.0 as usize - 1][1] = packet.to_vec();
        self.tcp.send(to, packet);
    }

    fn send_urgent(&self, to: NodeId, packet: &[u8]) {
        self.last.lock()[to.0 as usize - 1][0] = packet.to_vec();
        self.tcp.send_urgent(to, packet);
    }

    fn max_packet(&self) -> usize {
        self.tcp.max_packet()
    }

    fn peers(&self) -> Vec<NodeId> {
        Vec::new()
    }

    fn stop(&self) {
        self.tcp.stop();
    }
}

#[test]
fn clients_that_flood_or_never_read_cost_a_bystander_nothing() {
    let (addresses, voters) = three_voters();
    let bystander = start(Node::client(Tcp::connect(&addresses)));
    let guard = bystander.lock_timeout("ledger", PATIENCE).unwrap();
    let rude = [false, true].map(|deaf| {
        let (last, ears) = Default::default();
        let transport = Arc::new(Rude { tcp: Tcp::connect(&addresses), last, ears });
        let node = start(Node::client(transport.clone()));
        let guard = node.lock_timeout(&format!("rude {deaf}"), PATIENCE).unwrap();
        transport.ears.deaf.store(deaf, SeqCst);
        (guard, node, transport)
    });
    let (view, end) = (voters[0].status().view, Instant::now() + 2 * LEASE);
    let granted = thread::scope(|scope| {
        scope.spawn(|| {
            while Instant::now() < end {
                for (_, _, transport) in &rude {
                    for (voter, [heartbeat, data]) in (1..).map(NodeId).zip(transport.last.lock().clone()) {
                        let burst = [&heartbeat[..], &data, b"\0\x03garbage"].into_iter().cycle().take(3000);
                        burst.for_each(|packet| transport.tcp.send(voter, packet));
                    }
                }
            }
        });
        let names = (0..).map(|number| format!("fresh {number}")).take_while(|_| Instant::now() < end);
        names.map(|name| bystander.lock_timeout(&name, PATIENCE).map(drop)).collect::<Result<Vec<_>, _>>()
    });
    rude[1].2.ears.deaf.store(false, SeqCst);
    assert!(granted.unwrap().len() > 1 && guard.is_valid());
    assert_eq!(voters[0].status().view, view, "a voter lost its lease");
}

#[test]
fn a_client_past_a_voters_limit_on_connections_is_told_so_and_gets_in_later() {
    let (listener, address) = sockets::port();
    let _voter = start(
        Node::builder(1).tcp(Tcp::from_listener(listener).max_clients(1)).storage(MemoryStorage::new()),
    );
    let first = start(Node::client(Tcp::connect([address])));
    let token = first.lock_timeout("ledger", PATIENCE).unwrap().token();
    let second = start(Node::client(Tcp::connect([address])));
    await_error(&second, "node 1 already has connections from 1 clients");
    drop(first);
    assert!(second.lock_timeout("ledger", PATIENCE).unwrap().token() > token);
    assert_eq!(second.status().refused, [].into());
}

#[cfg(unix)]
#[test]
fn a_voter_that_is_short_of_descriptors_refuses_clients_and_still_serves_members_and_its_disk() {
    use entente::Operations;

    use crate::processes::{Process, node_command};

    let (address, directory) = (free_address(), tempfile::tempdir().unwrap());
    let mut command = std::process::Command::new("sh");
    command.args(["-c", r#"ulimit -n 64 && exec "$0" "$@""#]).arg(node_command().get_program());
    command.args(["--id", "1", "--listen", &address, "--lease-ms", "3000", "--data"]).arg(directory.path());
    let voter = Process::start(&mut command);
    let early = start(Node::client(Tcp::connect([&address])));
    let guard = early.lock_timeout("ledger", PATIENCE).unwrap();

    let crowd = Vec::from_iter((0..40).map(|_| start(Node::client(Tcp::connect([&address])))));
    let is_refused = |client: &&Node| client.status().to_string().contains("no file descriptors");
    until("each is in or has been refused", || crowd.iter().all(|it| it.is_ready() || is_refused(&it)));
    let refused = crowd.iter().find(is_refused).expect("40 clients are too many for half of 64");
    await_error(refused, "node 1 has no file descriptors to spare for clients; its limit is 64");

    let member = start(Node::builder(2).tcp(Tcp::listen("127.0.0.1:0").peer(1, &address)).join());
    member.lock_timeout("a member's", PATIENCE).unwrap().release();
    // This is more than a segment holds, so the log opens new files.
    for _ in 0..10 {
        member.transact(|txn| txn.on(1).put("table", "key", vec![7; 1 << 20])).unwrap();
    }
    voter.lock("own");
    assert!(guard.is_valid());
}
