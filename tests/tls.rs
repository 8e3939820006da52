//! Whole nodes under mutual TLS, and what their operators see of those that are refused.

#![cfg(not(entente_loom))]

#[expect(dead_code, reason = "the tests of `entente-io` use the rest")]
#[path = "../io/tests/it/authority.rs"]
mod authority;
#[expect(dead_code, reason = "the tests of `entente-io` use the rest")]
#[path = "../io/tests/it/sockets.rs"]
mod sockets;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use entente::io::MemoryStorage;
use entente::{Node, Tcp, Tls};
use parking_lot::Mutex;

use crate::authority::{Authority, trusting};
use crate::sockets::{TIMEOUT, port, until};

static LOG: Mutex<String> = Mutex::new(String::new());

struct Logger;

impl io::Write for Logger {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.lock().push_str(&String::from_utf8_lossy(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Repeats `provoke` until node `id` has logged a warning with these words. The log is that of all
/// tests, so ids here are used nowhere else.
#[track_caller]
fn await_warning(id: u64, words: &str, mut provoke: impl FnMut()) {
    static INSTALLED: LazyLock<()> = LazyLock::new(|| {
        tracing_subscriber::fmt()
            .with_ansi(false)
            .with_max_level(tracing::Level::WARN)
            .with_writer(|| Logger)
            .init();
    });
    LazyLock::force(&INSTALLED);
    until(words, || {
        provoke();
        LOG.lock().lines().any(|line| line.contains(words) && line.contains(&format!("node={id}")))
    });
}

/// The ports of a cluster, which the test holds throughout.
struct Ports(Vec<(u64, (TcpListener, SocketAddr))>);

impl Ports {
    fn new(ids: impl IntoIterator<Item = u64>) -> Self {
        Self(ids.into_iter().map(|id| (id, port())).collect())
    }

    fn start(&self, at: usize, tls: Tls) -> Node {
        let (id, (listener, _)) = &self.0[at];
        let tcp = Tcp::from_listener(listener.try_clone().unwrap()).tls(tls);
        let others = self.0.iter().filter(|(other, _)| other != id);
        let tcp = others.fold(tcp, |tcp, (other, (_, address))| tcp.peer(*other, address));
        let builder = Node::builder(*id).tcp(tcp).storage(MemoryStorage::new()).cluster_name("test");
        builder.lease(Duration::from_secs(4)).bootstrap(at == 0).start().unwrap()
    }
}

#[test]
fn a_stranger_an_expired_certificate_and_an_impostor_are_refused_and_logged_while_locks_go_on() {
    let (ours, theirs, ports) = (Authority::new("ours"), Authority::new("theirs"), Ports::new(701..=703));
    let (one, two) = (ports.start(0, ours.tls(701)), ports.start(1, ours.tls(702)));
    let mut expiring = None;
    until("a certificate is loaded in its last seconds", || {
        let (certificate, key) =
            ours.issue_until("node-703.entente", SystemTime::now() + Duration::from_secs(2));
        expiring = Tls::from_pem(ours.pem(), certificate, key).ok();
        expiring.is_some()
    });
    let loaded = SystemTime::now();
    let guard = one.lock_timeout("ledger", TIMEOUT).unwrap();
    let is_out = |node: Node| assert!(node.status().missing.len() == 2 && node.leader().is_none());
    let says = |words: &str| one.status().refused.get(&703.into()).is_some_and(|why| why.contains(words));

    let stranger = ports.start(2, trusting(&[&ours, &theirs], theirs.issue(703)));
    await_warning(701, "UnknownIssuer", || ());
    until("the status says why", || says("UnknownIssuer"));
    is_out(stranger);

    until("it has expired", || loaded.elapsed().is_ok_and(|span| span > Duration::from_secs(3)));
    let expired = ports.start(2, expiring.unwrap());
    await_warning(701, "certificate expired", || ());
    until("the status says why", || says("certificate expired"));
    is_out(expired);

    // A `Node` won't even start with another's certificate, so a bare client plays node 702 as 703.
    await_warning(701, "the certificate shown for node 703 is refused", || {
        let answer = ours.dial_at(701, ports.0[0].1.1, Some(ours.issue(702)), 703);
        assert!(answer.is_err() || answer.is_ok_and(|(refusal, _)| !refusal.is_empty()));
    });

    assert!(guard.is_valid() && two.try_lock("ledger").is_err());
    let (three, token) = (ports.start(2, ours.tls(703)), guard.token());
    drop(guard);
    assert!(three.lock_timeout("ledger", TIMEOUT).unwrap().token() > token);
}

#[test]
fn a_lock_is_kept_while_the_authority_is_replaced() {
    let (old, new, ports) = (Authority::new("old"), Authority::new("new"), Ports::new(711..=712));
    let tls = [711, 712].map(|id| old.tls(id));
    let nodes = [0, 1].map(|at| ports.start(at, tls[at].clone()));
    let guard = nodes[0].lock_timeout("ledger", TIMEOUT).unwrap();
    for (trusted, issuer) in [(&[&old, &new][..], &old), (&[&old, &new], &new), (&[&new], &new)] {
        for (id, tls) in (711..).zip(&tls) {
            tls.replace(&trusting(trusted, issuer.issue(id))).unwrap();
            // Long enough for the connection to be made anew.
            std::thread::sleep(Duration::from_millis(300));
            nodes.iter().for_each(|node| drop(node.lock_timeout("other", TIMEOUT).unwrap()));
        }
    }
    assert!(guard.is_valid());
    assert!(new.dial_at(711, ports.0[0].1.1, Some(old.issue(713)), 713).is_err());
}

#[cfg(unix)]
#[test]
fn the_commands_in_the_manual_make_certificates_that_work() {
    let manual = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/security.md")).unwrap();
    let script =
        String::from_iter(manual.split("```sh\n").skip(1).filter_map(|block| block.split("```").next()));
    let directory = tempfile::tempdir().unwrap();
    let mut shell = std::process::Command::new("sh");
    let output = shell.args(["-ec", &script]).current_dir(&directory).output().unwrap();
    assert!(output.status.success(), "it needs openssl: {}", String::from_utf8_lossy(&output.stderr));

    let file = |name: &str| directory.path().join(name);
    let load = |id| {
        Tls::from_files(file("ca.crt"), file(&format!("node-{id}.crt")), file(&format!("node-{id}.key")))
    };
    let ports = Ports::new(1..=3);
    let nodes = [0, 1, 2].map(|at| ports.start(at, load(at + 1).unwrap()));
    assert!(nodes.iter().map(|node| node.lock_timeout("ledger", TIMEOUT).unwrap().token()).is_sorted());

    let tls = Tls::from_files(file("ca.crt"), file("client.crt"), file("client.key")).unwrap();
    let client = Node::client(Tcp::connect([ports.0[0].1.1]).tls(tls)).cluster_name("test").start().unwrap();
    let guard = client.lock_timeout("ledger", TIMEOUT).unwrap();
    assert!(client.revoke("ledger").is_err() && guard.is_valid());

    let tls = Tls::from_files(file("ca.crt"), file("operator.crt"), file("operator.key")).unwrap();
    let operator =
        Node::operator(Tcp::connect([ports.0[0].1.1]).tls(tls)).cluster_name("test").start().unwrap();
    assert!(operator.revoke("ledger").is_ok() && !guard.is_valid());
}
