//! The recipes on real threads: their blocking calls, their streams, and what they refuse. The simulator has them
//! under faults.

use std::time::Duration;

use entente::{Error, Node, Operations, Shards, Topic, block_on, txn};
use futures_util::StreamExt;

use crate::support::{eventually, free_address, over_tcp, steady_cluster};

#[track_caller]
fn refused<T: std::fmt::Debug>(outcome: Result<T, impl Into<Error>>, words: &str) {
    let why = outcome.map_err(Into::into).unwrap_err().to_string();
    assert!(why.contains(words), "{why}");
}

#[test]
fn bad_input_to_groups_and_shards_is_refused_with_its_cause() {
    let node = &steady_cluster(1)[0];
    let (group, long) = (node.group("web"), "v".repeat(Topic::MAX_VALUE + 1));
    refused(node.group("").enter("v"), "can't be empty");
    refused(node.group(&"n".repeat(1025)).members(), "the limit is 1024");
    refused(group.enter(&long), "4097 bytes is too long");
    refused(group.wait_for(Topic::MAX_HOLDERS + 1), "the limit is 4096");
    refused(node.topic("t").hold("a/b", ""), "can't contain `/`");
    refused(node.topic("t").announce(&node.lock("t/a").unwrap(), ""), "no key of the topic");
    refused(node.shards("jobs", 0), "from 1 to 8192 shards");
    refused(node.shards("jobs", Shards::MAX_COUNT + 1), "from 1 to 8192 shards");
    refused(node.shards("", 1), "from 1 to 512 bytes");

    let member = group.enter("short").unwrap();
    refused(member.set_value(&long), "too long");
    refused(group.clone().timeout(Duration::ZERO).wait_for(2), "waiting for 2 members of `web`, which has 1");
    assert_eq!(group.members().unwrap()[0].value(), "short");
    member.end();
    refused(member.set_value("late"), "no longer held");
}

#[test]
fn any_text_is_a_name_and_groups_with_like_names_stay_apart() {
    let node = &steady_cluster(1)[0];
    let names = ["a", "a/", "a/b", "a/b/", "/", "A", "a\0", "é\n", &"n".repeat(1024)];
    let _members = names.map(|name| node.group(name).enter(name).unwrap());
    for name in names {
        assert_eq!(Vec::from_iter(node.group(name).members().unwrap().iter().map(|it| it.value())), [name]);
        assert!(node.election(name).priority(1).campaign_timeout("", Duration::ZERO).is_ok());
    }
}

#[test]
fn feeds_are_streams_that_end_when_their_node_stops() {
    let cluster = steady_cluster(2);
    let (mut members, mut leaders) =
        (cluster[1].group("web").observe().unwrap(), cluster[1].election("post").observe().unwrap());
    let mut shards = cluster[1].shards("jobs", 1).unwrap();
    block_on(async {
        assert!(members.next().await.unwrap().unwrap().is_empty());
        let _held =
            (cluster[0].group("web").enter("a").unwrap(), cluster[0].election("post").campaign("b").unwrap());
        assert_eq!(members.next().await.unwrap().unwrap()[0].value(), "a");
        assert_eq!(leaders.next().await.unwrap().unwrap().unwrap().value(), "b");
        let shard = shards.next().await.unwrap().unwrap();
        cluster[1].shutdown();
        shard.wait_for_hand_over();
        assert!(matches!(members.collect::<Vec<_>>().await[..], [Err(Error::ShutDown)]));
        assert!(matches!(leaders.collect::<Vec<_>>().await[..], [Err(Error::ShutDown)]));
        assert!(matches!(shards.collect::<Vec<_>>().await[..], [Err(Error::ShutDown)]));
    });
}

#[test]
fn the_task_of_a_set_of_shards_does_not_keep_its_node_running() {
    let addresses = [free_address()];
    let node = over_tcp(1, &addresses).start().unwrap();
    let (mut shards, stopped) = (node.shards("jobs", 100).unwrap(), node.stopped());
    let shard = shards.wait().unwrap();
    drop((node, shards));
    assert!(shard.is_valid());
    drop(shard);
    assert!(matches!(block_on(stopped), Error::ShutDown));
    over_tcp(1, &addresses).start().unwrap();
}

#[test]
fn each_kind_of_guard_is_a_fence_of_its_own_and_a_shared_one_is_none() {
    let node = &steady_cluster(1)[0];
    let (lock, term) = (node.lock("x").unwrap(), node.election("x").campaign("").unwrap());
    let (leadership, shard) = (node.lead().unwrap(), node.shards("x", 1).unwrap().wait().unwrap());
    let store = node.store();
    store
        .transact(|txn| {
            txn.fence(&term).and(txn.fence(&lock)).and(txn.fence(&leadership)).and(txn.fence(&shard))
        })
        .unwrap();
    let names = store.read(|txn| txn::FENCES.scan(txn, .., None)).unwrap().into_iter().map(|(name, _)| name);
    assert!(names.eq(["election/x", "leader", "lock/entente/shards/x/0", "lock/x"]));

    let reader = node.request("y").shared().wait().unwrap();
    refused(store.transact(|txn| txn.fence(&reader)), "held beside others");
    lock.end();
    refused(node.transact(|txn| txn.on(1).fence(&lock)), "no longer holds `lock/x`");
}

#[test]
fn the_body_of_a_transaction_needs_no_annotation_and_its_errors_come_back_as_they_were() {
    fn busy(node: &Node) -> Result<(), Error> {
        node.transact(|txn| {
            txn.on(1).put("t", "k", "v")?;
            let _guard = node.try_lock("taken")?;
            Ok(())
        })?;
        Ok(())
    }
    let node = &steady_cluster(1)[0];
    let taken = node.lock("taken").unwrap();
    assert!(matches!(busy(node), Err(Error::Busy { .. })));
    refused(node.transact(|_| Err::<(), _>(txn::Error::other("no funds"))), "no funds");
    taken.release();
    eventually("it commits", || busy(node).ok());
}

#[test]
fn every_error_of_the_library_converts() {
    use entente::{deadlock, election, mutex_algos, protocol};

    fn converts<E: Into<Error>>() {}
    converts::<txn::Error>();
    converts::<txn::Conflict>();
    converts::<txn::commit::Fault>();
    converts::<txn::commit::Heuristic>();
    converts::<deadlock::BadRequest>();
    converts::<deadlock::Deadlock>();
    converts::<deadlock::Reason>();
    converts::<deadlock::Violation>();
    converts::<entente::Declined>();
    converts::<mutex_algos::NameError>();
    converts::<mutex_algos::local::Overflow>();
    converts::<protocol::StartError>();
    converts::<protocol::StorageError>();
    converts::<protocol::TransportError>();
    converts::<protocol::runtime::Failure>();
    refused("nobody".parse::<mutex_algos::AnyAlgorithm>(), "nobody");
    refused("nothing".parse::<election::AnyElection>(), "nothing");
    refused(entente::FencingToken::try_from(1), "not a fencing token");
    refused(Err::<(), _>(deadlock::Error::Busy), "without waiting");
    refused(Err::<(), _>(mutex_algos::local::PushError::Full(std::rc::Rc::new(1))), "full");
    refused(Err::<(), _>(mutex_algos::local::PopError::Closed), "closed");
}

#[cfg(feature = "replica")]
mod on_the_replicated_store {
    use entente::{Builder, MissedTicks, Table, Tcp};

    use super::*;

    const KEYS: Table<u32, u32> = Table::new("keys");

    #[test]
    fn bad_periods_and_times_to_live_are_refused_and_write_nothing() {
        let cluster = Node::local_cluster_with(1, Builder::replicated).unwrap();
        let (node, store) = (&cluster[0], cluster[0].replica().unwrap());
        for bad in
            [Duration::ZERO, Duration::MAX, entente::replica::MAX_TIME_TO_LIVE + Duration::from_secs(1)]
        {
            refused(store.table(KEYS).put_expiring(&1, &1, bad), "at most 100 years");
            refused(node.periodic("job", bad, MissedTicks::Skip), "from 1 ms to 10 years");
        }
        refused(node.periodic("job", Duration::from_micros(1500), MissedTicks::Skip), "whole milliseconds");
        refused(store.read(|txn| txn.expire("keys", "k", Duration::from_secs(1))), "read-only");
        assert_eq!(store.begin().revision().unwrap(), 0);
        store.table(KEYS).put_expiring(&1, &1, entente::replica::MAX_TIME_TO_LIVE).unwrap();
        refused(store.watch("keys", .., 99).unwrap().wait(), "never reached");
    }

    #[test]
    fn without_a_store_a_job_and_a_mirror_say_so() {
        let node = &steady_cluster(1)[0];
        refused(
            node.periodic("job", Duration::from_secs(1), MissedTicks::Skip).unwrap().wait(),
            "replicated",
        );
        refused(node.mirror(KEYS, ..), "replicated");
    }

    #[test]
    fn a_mirror_over_tcp_follows_its_cluster_through_a_restore() {
        let addresses = [free_address()];
        let voter = over_tcp(1, &addresses).replicated().start().unwrap();
        let put = |node: &Node, key| node.replica()?.transact(|txn| KEYS.put(txn, &key, &0));
        put(&voter, 1).unwrap();
        let backup = voter.backup().unwrap();
        put(&voter, 2).unwrap();
        let connect = {
            let at = addresses.clone();
            move || Node::client(Tcp::connect(at.clone())).start()
        };
        let mirror = connect().unwrap().mirror(KEYS, ..).unwrap().reconnect_with(connect);
        let keys = || Vec::from_iter(mirror.snapshot().unwrap().iter().map(|(key, _)| *key));
        assert_eq!(keys(), [1, 2]);

        voter.shutdown();
        let restored = over_tcp(1, &addresses).restore(backup).start().unwrap();
        eventually("the restored store takes a write", || put(&restored, 3).ok());
        eventually("the mirror has the restored rows", || (keys() == [1, 3]).then_some(()));
    }

    #[test]
    fn ticks_watches_and_mirrors_are_streams_that_end_when_their_node_stops() {
        let cluster =
            Node::local_cluster_with(1, |it| it.replicated().lease(Duration::from_secs(4))).unwrap();
        let (node, store) = (&cluster[0], cluster[0].replica().unwrap());
        let mut ticks = node.periodic("job", Duration::from_millis(5), MissedTicks::CatchUp).unwrap();
        let (mut typed, mut raw) =
            (store.table(KEYS).watch(.., 0).unwrap(), store.watch("keys", .., 0).unwrap());
        let mut mirror = node.mirror(KEYS, ..).unwrap();
        block_on(ticks.next()).unwrap().unwrap().finish_with(|txn| KEYS.put(txn, &1, &2)).unwrap();
        block_on(async {
            assert_eq!(typed.next().await.unwrap().unwrap().writes, [(1, Some(2))]);
            assert_eq!(raw.next().await.unwrap().unwrap().writes.len(), 1);
            while mirror.next().await.unwrap().unwrap().get(&1) != Some(&2) {}
            node.shutdown();
            assert!(matches!(ticks.collect::<Vec<_>>().await[..], [Err(Error::ShutDown)]));
            assert!(matches!(mirror.collect::<Vec<_>>().await[..], [Err(Error::ShutDown)]));
            assert_eq!((typed.count().await, raw.count().await), (1, 1));
        });
    }
}
