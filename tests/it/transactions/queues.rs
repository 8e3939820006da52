//! Many distributed transactions that queue for one key.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use entente::txn::Error;
use entente::{Operations, block_on};
use futures_util::future::join_all;

use super::{MONEY, cluster};
use crate::support::{poll_once, until};

#[test]
fn five_hundred_that_queue_for_one_key_commit_at_their_first_try() {
    let (cluster, tries) = (cluster(|it| it), &AtomicU32::new(0));
    let add = |nth: usize| {
        cluster[nth % 3].transact_async(async move |txn| {
            tries.fetch_add(1, Relaxed);
            let count = MONEY.get_for_update_async(&mut txn.on(3), &0).await?.unwrap_or(0);
            MONEY.put_async(&mut txn.on(3), &0, &(count + 1)).await
        })
    };
    block_on(join_all((0..512).map(add))).into_iter().collect::<Result<(), Error>>().unwrap();
    assert_eq!(cluster[0].transact(|txn| MONEY.get(&mut txn.on(3), &0)).unwrap(), Some(512));
    assert_eq!(tries.load(Relaxed), 512);
}

#[test]
fn a_cycle_across_nodes_through_the_middle_of_a_queue_has_one_victim() {
    let cluster = cluster(|it| it);
    let mut holder = cluster[0].begin();
    holder.on(3).get_for_update("t", "hot").unwrap();
    let mut waiters = Vec::from_iter((0..200).map(|nth| {
        let mut txn = cluster[nth % 2].begin();
        txn.on(2).get_for_update("t", nth.to_string()).unwrap();
        let mut waiter = Box::pin(async move { txn.on(3).get_for_update_async("t", "hot").await });
        assert!(poll_once(&mut waiter).is_pending());
        waiter
    }));
    until("they all wait", || cluster[2].store().waits().len() == waiters.len());

    let closing = async move { holder.on(2).get_for_update_async("t", "100").await };
    let (closing, ends) = block_on(futures_util::future::join(closing, join_all(waiters.drain(..))));
    let victims = Vec::from_iter(ends.iter().chain([&closing]).enumerate().filter(|(_, end)| end.is_err()));
    assert!(matches!(victims[..], [(100 | 200, Err(error))] if error.is_conflict()), "{victims:?}");
}
