//! What many tests need.

use std::net::TcpListener;
use std::pin::Pin;
use std::sync::atomic::{AtomicU32, Ordering};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use entente::io::MemoryStorage;
use entente::{Builder, LocalCluster, Node, Tcp};

/// After this long a test is taken to hang. No test that passes waits for it.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

/// Repeats `look` until it finds something.
#[track_caller]
pub(crate) fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(Instant::now() < deadline, "this never happened: {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Waits until `condition` holds.
#[track_caller]
pub(crate) fn until(what: &str, mut condition: impl FnMut() -> bool) {
    eventually(what, || condition().then_some(()));
}

/// Waits until these nodes, and no others, are in one view.
#[track_caller]
pub(crate) fn together<'a>(nodes: impl IntoIterator<Item = &'a Node>) {
    let nodes: Vec<&Node> = nodes.into_iter().collect();
    until("the nodes are in one view", || {
        let views: Vec<_> = nodes.iter().map(|node| node.status().view).collect();
        views.iter().all(|it| *it == views[0] && it.as_ref().is_some_and(|it| it.ids().len() == nodes.len()))
    });
}

/// A cluster whose lease no hiccup of a busy machine outlasts, once it has formed.
pub(crate) fn steady_cluster(size: usize) -> LocalCluster {
    let cluster = Node::local_cluster_with(size, |it| it.lease(Duration::from_secs(4))).unwrap();
    together(cluster.iter());
    cluster
}

/// Polls once, with a waker that does nothing.
pub(crate) fn poll_once<F: Future + Unpin>(future: &mut F) -> Poll<F::Output> {
    Pin::new(future).poll(&mut Context::from_waker(Waker::noop()))
}

/// A loopback address that is free. Its port is below those that systems give to outgoing connections,
/// so it stays free while its node is down.
pub(crate) fn free_address() -> String {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let next = || std::process::id().wrapping_mul(211).wrapping_add(TAKEN.fetch_add(1, Ordering::Relaxed));
    eventually("a port is free", || {
        let address = format!("127.0.0.1:{}", 10_000 + next() % 22_000);
        TcpListener::bind(&address).is_ok().then_some(address)
    })
}

/// Node `id` of those that listen at `addresses`, whose ids run from 1. Its storage is in memory.
pub(crate) fn over_tcp(id: u64, addresses: &[String]) -> Builder {
    Node::builder(id).tcp(tcp_among(id, addresses)).storage(MemoryStorage::new())
}

/// The transport of such a node.
pub(crate) fn tcp_among(id: u64, addresses: &[String]) -> Tcp {
    let peers = (1..).zip(addresses).filter(|(peer, _)| *peer != id);
    peers.fold(Tcp::listen(&addresses[id as usize - 1]), |tcp, (peer, at)| tcp.peer(peer, at))
}
