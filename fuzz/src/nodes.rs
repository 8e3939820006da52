//! Whole nodes with a replicated store, and users who do a little of everything.

use std::time::Duration;

use entente::mutex_algos::AnyAlgorithm;
use entente::{Builder, Error, MissedTicks, Node, NodeId, Operations, SettingsChange, Table};
use entente_io::MemoryStorage;
use entente_replica::internal::with_small_limits;

use crate::World;

/// How many kinds of [`work`] there are.
pub const KINDS_OF_WORK: usize = 20;
const BRIEFLY: Duration = Duration::from_millis(200);

/// A voter on `storage`. Its limits are small, so that it soon takes a snapshot.
pub fn voter(world: &World, id: NodeId, storage: &MemoryStorage) -> Builder {
    let builder = Node::builder(id).transport(world.system(id)).runtime(world.system(id));
    builder.storage(storage.clone()).replica(with_small_limits)
}

/// Does one kind of work, on one of two names.
pub async fn work(node: Node, kind: usize, flag: bool) -> Result<(), Error> {
    let (name, other) = if flag { ("a", "b") } else { ("b", "a") };
    let (replica, counts) = (node.replica()?, Table::<String, u64>::new("counts"));
    let linger = || node.runtime().sleep(BRIEFLY);
    match kind {
        0 => {
            let owner = node.owner();
            let _first = owner.lock_async(name).await?;
            linger().await;
            owner.lock_async(other).await?.release();
        }
        1 => {
            let guard = node.lock_async(name).await?;
            guard.wanted().await;
        }
        2 => drop(node.try_lock_async(name).await?),
        3 => {
            let _term = node.election(name).priority(flag.into()).campaign_async("here").await?;
            node.election(name).leader_async().await?;
        }
        4 => {
            let membership = node.group(name).enter_async("here").await?;
            membership.set_value_async("there").await?;
            node.group(name).wait_for_async(2).await?;
        }
        5 => {
            let mut shards = node.shards("work", 3)?;
            shards.wait_async().await?.wait_for_hand_over_async().await;
            shards.leave_async().await;
        }
        6 => drop((node.lock_state_async(name).await, node.list_locks_async("", None).await)),
        7 => drop(node.revoke_async(name).await?),
        8 => drop(node.cluster_status_async().await?),
        9 => node.set_lease_async(Duration::from_secs(1 + u64::from(flag))).await?,
        10 => {
            let algorithm: AnyAlgorithm = if flag { "lamport" } else { "centralized" }.parse().unwrap();
            node.change_settings_async(SettingsChange::new().mutex(algorithm)).await?;
        }
        11 if flag => node.remove_node_async(3).await?,
        11 => node.readmit_async(3).await.and(node.add_voter_async(3).await)?,
        12 => drop(replica.compare_and_set_async("t", name, None, Some(other.as_bytes())).await?),
        13 => {
            let mut txn = replica.begin();
            txn.scan_async("t", ..).await?;
            txn.put_async("t", name, name.repeat(99)).await?;
            txn.expire_async("t", name, BRIEFLY).await?;
            txn.commit_async().await?;
        }
        14 => drop(replica.table(counts).add_async(name, 1).await?),
        15 => {
            let mut txn = node.begin();
            txn.on(1).put_async("t", name, other).await?;
            replica.on(&mut txn)?.put_async("t", other, name).await?;
            txn.commit_async().await?;
        }
        16 => drop(replica.watch("t", .., 0)?.wait_async().await),
        17 => drop(node.mirror_async(counts, ..).await?.changed_async().await?),
        18 => {
            node.periodic(name, Duration::from_secs(1), MissedTicks::Skip)?
                .wait_async()
                .await?
                .finish_async()
                .await?
        }
        _ => drop(node.backup_async().await?),
    }
    Ok(())
}
