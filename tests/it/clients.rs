//! Clients: nodes with no id, port or disk, which have all the locks that members have.

use std::task::Poll;
use std::time::Duration;

use entente::deadlock::Victim;
use entente::io::MemoryStorage;
use entente::mutex_algos::algorithms::AnyAlgorithm;
use entente::mutex_algos::locks::{MAX_CLIENT_BYTES, MAX_CLIENT_TICKETS};
use entente::{Builder, Declined, Election, Error, Guard, LocalCluster, Node, NodeId, block_on};
use futures_util::future::try_join_all;

use crate::deadlocks::cross;
use crate::support::{PATIENCE, eventually, poll_once, together, until};

const LEASE: Duration = Duration::from_secs(3);

/// Three voters in a view, and `N` clients.
fn cluster_with<const N: usize>(
    configure: impl Fn(Builder) -> Builder + Send + Sync + 'static,
) -> (LocalCluster, [Node; N]) {
    // The clients are set up with none of it.
    let voters_only = move |it: Builder| if it.id().is_client() { it } else { configure(it.lease(LEASE)) };
    let mut cluster = Node::local_cluster_with(3, voters_only).unwrap();
    together(cluster.iter());
    let clients = [(); N].map(|()| cluster.client().unwrap());
    (cluster, clients)
}

fn cluster<const N: usize>() -> (LocalCluster, [Node; N]) {
    cluster_with(|it| it)
}

fn leader(node: &Node) -> NodeId {
    eventually("there is a leader", || node.leader())
}

#[test]
fn a_client_excludes_members_and_other_clients_and_learns_the_settings() {
    let (cluster, [one, other]) = cluster();
    let guard = one.lock_timeout("x", Duration::ZERO).unwrap();
    for rival in [&other, &cluster[0], &cluster[2]] {
        assert!(matches!(rival.try_lock("x"), Err(Error::Busy { .. })));
        assert!(matches!(rival.lock_timeout("x", Duration::ZERO), Err(Error::Timeout { .. })));
    }
    let token = guard.token();
    drop(guard);
    assert!(other.try_lock("x").unwrap().token() > token, "a name that is only cached is free");

    assert_eq!((one.is_client(), one.lease(), one.leader()), (true, LEASE, cluster[0].leader()));
    until("it hears every voter", || one.status().missing.is_empty());
    let status = one.status();
    assert!(status.ready && status.view.is_none() && status.sessions == 1, "{status}");
    assert_eq!((status.cluster, status.voters), (cluster[0].status().cluster, cluster[0].members().voters));
    until("each voter backs both", || cluster[..3].iter().all(|voter| voter.status().sessions == 2));
}

#[test]
fn clients_share_locks_and_permits_with_members() {
    let (cluster, [one, other]) = cluster();
    let readers = [&one, &other, &cluster[0]].map(|node| node.request("x").shared().wait().unwrap());
    assert!(matches!(cluster[1].try_lock("x"), Err(Error::Busy { .. })));
    drop(readers);
    one.try_lock("x").unwrap().release();

    let held = [&one, &cluster[0]].map(|node| node.semaphore("pool", 5).acquire(2).unwrap());
    assert!(matches!(other.semaphore("pool", 5).request(2).unless_busy().wait(), Err(Error::Busy { .. })));
    assert!(other.semaphore("pool", 5).request(1).unless_busy().wait().unwrap().is_valid());
    assert!(held.iter().all(Guard::is_valid));
}

#[test]
fn a_client_that_asks_who_leads_an_election_is_told_and_an_observer_follows_it() {
    let (cluster, [winner, asker, watcher]) = cluster();
    let value = |election: Election| election.leader().unwrap().map(|it| it.value().to_owned());
    assert_eq!(value(asker.election("post")), None);
    let mut observer = watcher.election("post").observe().unwrap();

    let term = winner.election("post").campaign("first").unwrap();
    assert_eq!(value(winner.election("post")).as_deref(), Some("first"));
    assert_eq!(value(asker.election("post")).as_deref(), Some("first"));
    let seen = observer.changed().unwrap().unwrap();
    assert_eq!((seen.node(), seen.token()), (winner.id(), term.token()));
    until("a member hears of it", || value(cluster[0].election("post")).is_some());

    // The post outlasts the leader of the cluster, and not its holder.
    let old = leader(&watcher);
    cluster.crash(old);
    until("there is another leader", || watcher.leader().is_some_and(|new| new != old));
    assert_eq!(value(asker.election("post")).as_deref(), Some("first"));
    cluster.crash(winner.id());
    assert_eq!(observer.changed().unwrap(), None);
    let _term = asker.election("post").campaign("second").unwrap();
    assert_eq!(observer.changed().unwrap().unwrap().value(), "second");
}

#[test]
fn a_deadlock_through_clients_has_the_victim_that_the_clusters_rule_picks() {
    let (cluster, [one, other]) = cluster_with(|it| it.deadlock_victim(Victim::LowestPriority));
    for (first, second) in [(&one, &other), (&one, &cluster[0]), (&cluster[2], &other)] {
        // The default rule would pick the second, which is younger.
        let (low, high) = (first.owner().named("low"), second.owner().named("high"));
        high.set_priority(1);
        assert_eq!(cross([&low, &high]).victim(), "low");
    }
}

#[test]
fn a_dead_client_costs_only_its_own_locks_and_one_that_shuts_down_not_even_those() {
    let (cluster, [dying, leaving, bystander]) = cluster();
    let (view, kept) = (cluster[0].status().view, bystander.lock("kept").unwrap());
    let (orphan, left) = (dying.lock("x").unwrap(), leaving.lock("y").unwrap());
    cluster.crash(dying.id());
    leaving.shutdown();
    let mut waiting = bystander.lock_async("x");
    assert!(poll_once(&mut waiting).is_pending());
    assert!(bystander.lock("y").unwrap().token() > left.token());
    bystander.lock("fresh").unwrap().release();
    assert!(poll_once(&mut waiting).is_pending(), "those came before the dead client's lease was over");

    assert!(block_on(waiting).unwrap().token() > orphan.token());
    assert!(kept.is_valid() && cluster[0].status().view == view);
    until("the voters have forgotten both", || cluster[..3].iter().all(|it| it.status().sessions == 1));
}

#[test]
fn when_the_leader_dies_clients_keep_their_locks_and_their_waits() {
    let (cluster, [holder, waiter]) = cluster();
    let guard = holder.lock("x").unwrap();
    let mut waiting = waiter.lock_async("x");
    assert!(poll_once(&mut waiting).is_pending());
    waiter.lock("a round trip").unwrap().release();
    cluster.crash(leader(&holder));
    waiter.lock("fresh").unwrap().release();
    assert!(guard.is_valid() && poll_once(&mut waiting).is_pending());

    let token = guard.token();
    drop(guard);
    assert!(block_on(waiting).unwrap().token() > token);
}

#[test]
fn a_client_that_is_cut_off_says_why_and_opens_a_new_session_by_itself() {
    let (cluster, [client]) = cluster();
    let stale = client.lock("x").unwrap();
    cluster.isolate([client.id()]);
    stale.lost().wait();
    until("it isn't ready", || !client.is_ready());
    let error = client.lock_timeout("y", Duration::ZERO).unwrap_err();
    assert!(matches!(&error, Error::NoMajority { missing, .. } if missing.len() == 3), "{error}");
    assert!(error.to_string().contains("has no majority of nodes 1, 2, 3"), "{error}");

    cluster.heal();
    assert!(client.lock("x").unwrap().token() > stale.token() && !stale.is_valid());
}

#[test]
fn a_client_keeps_its_lock_while_its_voters_are_replaced() {
    let (mut cluster, [client]) = cluster();
    let guard = client.lock("x").unwrap();
    for old in 1..=2 {
        cluster.join(old + 3).unwrap().lock("joined").unwrap().release();
        cluster.node(3).replace_voter(old, old + 3).unwrap();
    }
    until("it hears the new voters", || client.status().hears[&client.id()] == [3, 4, 5].map(NodeId));
    cluster.crash(3);
    client.lock("y").unwrap().release();
    assert!(guard.is_valid());
}

#[test]
fn the_peer_algorithms_refuse_clients() {
    for name in &AnyAlgorithm::NAMES[1..] {
        let (_cluster, [client]) = cluster_with(|it| it.mutex(name.parse::<AnyAlgorithm>().unwrap()));
        // The first is made before the client knows, and the others after.
        let errors =
            [client.lock("x").err(), client.try_lock("x").err(), client.election("post").leader().err()];
        for error in errors {
            assert!(
                matches!(&error, Some(Error::Unsupported { algorithm, .. }) if algorithm == name),
                "{error:?}"
            );
        }
    }
}

#[test]
fn a_client_caches_nothing_in_a_cluster_that_does_not() {
    let (cluster, [client]) = cluster_with(|it| it.lock_cache(0));
    client.lock("x").unwrap().release();
    cluster[0].lock_timeout("x", PATIENCE).unwrap().release();
}

#[test]
fn what_only_members_may_do_gets_a_clear_error() {
    let (cluster, [client]) = cluster();
    assert!(matches!(client.remove_node(1), Err(Error::Change(Declined::Client))));
    assert!(client.lead().unwrap_err().to_string().contains("a client never leads"));
    assert_eq!(cluster[0].members().voters.len(), 3);

    let refusal = |builder: Builder| builder.storage(MemoryStorage::new()).start().unwrap_err().to_string();
    assert!(refusal(Node::client(cluster.network().client())).contains("a client keeps no data"));
    assert!(refusal(Node::builder(client.id())).contains("are for clients"));
    assert!(refusal(Node::builder(1).max_clients(1 << 20)).contains("the limit is 16384"));
}

#[test]
fn a_client_of_another_cluster_is_refused_by_name() {
    let (cluster, []) = cluster();
    let stranger = Node::client(cluster.network().client()).cluster_name("other").start().unwrap();
    until("it says why", || stranger.status().summary.contains("the cluster name is `entente` on node"));
    assert!(matches!(stranger.lock_timeout("x", Duration::ZERO), Err(Error::NoMajority { .. })));
}

#[test]
fn past_the_limit_of_sessions_a_client_is_refused_until_another_leaves() {
    let (_cluster, [first, second]) = cluster_with(|it| it.max_clients(1));
    let guard = first.lock("x").unwrap();
    assert!(matches!(second.lock("y"), Err(Error::TooManyClients)));
    assert!(guard.is_valid());
    first.shutdown();
    eventually("there is room", || second.lock("y").ok()).release();
}

#[test]
fn past_the_limits_of_its_session_a_client_is_refused_at_once_and_loses_nothing() {
    let (_cluster, [client]) = cluster();
    let held = client.lock("held").unwrap();
    let is_full = |name: &str| {
        matches!(poll_once(&mut client.lock_async(name)), Poll::Ready(Err(Error::SessionFull { .. })))
    };
    let mut waits: Vec<_> = (1..MAX_CLIENT_TICKETS).map(|_| client.lock_async("held")).collect();
    assert!(waits.iter_mut().all(|wait| poll_once(wait).is_pending()) && is_full("one more"));
    waits.into_iter().rev().for_each(drop);

    let long = "n".repeat(1024);
    let _long = client.lock(&long).unwrap();
    let mut waits: Vec<_> = (2..MAX_CLIENT_BYTES / 1024).map(|_| client.lock_async(&long)).collect();
    assert!(waits.iter_mut().all(|wait| poll_once(wait).is_pending()) && is_full(&long));
    assert!(client.lock("a short name fits").unwrap().is_valid() && held.is_valid());
}

/// Has a follower hold `count` locks while a worker joins, and then while the leader dies.
fn no_lock_is_lost_by_a_node_with(count: usize, lease: Duration) {
    let mut cluster = Node::local_cluster_with(3, move |it| it.lease(lease)).unwrap();
    together(cluster.iter());
    let leader = leader(&cluster[0]);
    let holder = cluster.iter().find(|node| node.id() != leader).unwrap().clone();
    let batch =
        |first| try_join_all((first..first + 1000).map(|at: usize| holder.lock_async(&at.to_string())));
    let guards: Vec<_> = (0..count).step_by(1000).flat_map(|first| block_on(batch(first)).unwrap()).collect();

    let worker = cluster.join(4).unwrap().clone();
    let other = worker.lock("fresh").unwrap();
    cluster.crash(leader);
    worker.lock("fresh after the failover").unwrap().release();
    assert!(matches!(worker.try_lock(&(count - 1).to_string()), Err(Error::Busy { .. })));
    assert!(other.is_valid() && guards.iter().all(Guard::is_valid));
}

#[test]
fn no_lock_is_lost_when_a_worker_joins_or_the_leader_dies_beside_many_locks() {
    no_lock_is_lost_by_a_node_with(50_000, LEASE);
}

#[test]
#[ignore = "with the default lease it needs an optimised build"]
fn no_lock_is_lost_when_a_worker_joins_or_the_leader_dies_beside_a_million_locks() {
    no_lock_is_lost_by_a_node_with(1_000_000, Duration::from_secs(1));
}
