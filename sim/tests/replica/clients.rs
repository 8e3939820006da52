//! Two-phase commit from clients, which have no disk and never return.

use entente::txn::Error;
use entente::{Concurrency, Node, Operations, Outcome, Transaction};
use entente_sim::{Cluster, sleep, timeout};

use crate::script::{SECOND, Script, three_copies};

const CLIENT: u64 = 9;

/// Writes one value to the replicated store, and to the stores of nodes 1 and 2.
async fn write_all(node: &Node, txn: &mut Transaction, value: &str) -> Result<(), Error> {
    node.replica()?.on(txn)?.put_async("t", "k", value).await?;
    txn.on(1).put_async("t", "k", value).await?;
    txn.on(2).put_async("t", "k", value).await
}

/// What those three have. It takes their locks, so it waits for any branch that is left.
async fn read_all(node: Node) -> Result<[Option<Vec<u8>>; 3], Error> {
    let read = async |txn: &mut Transaction| {
        let own = [
            txn.on(1).get_for_update_async("t", "k").await?,
            txn.on(2).get_for_update_async("t", "k").await?,
        ];
        let [first, second] = own;
        Ok([node.replica()?.on(txn)?.get_async("t", "k").await?, first, second])
    };
    node.transact_async(read).await
}

/// Fails unless the voters fall silent towards the clients that have ended.
async fn assert_forgotten(cluster: &Cluster) {
    sleep(15 * SECOND).await;
    let before = cluster.packets().to_ended_clients;
    sleep(3 * SECOND).await;
    assert_eq!(cluster.packets().to_ended_clients, before);
    assert!((1..=3).all(|id| cluster.node(id).status().in_doubt.is_empty()), "{}", cluster.status());
}

#[test]
fn a_client_that_dies_at_any_moment_of_its_commit_leaves_all_or_nothing_and_blocks_nobody() {
    three_copies().check(1, async |cluster| {
        let mut outcomes = Vec::new();
        for step in 0..14 {
            let (machine, value) = (101 + 2 * step, step.to_string());
            cluster.worker(machine).await;
            let node = cluster.node(machine);
            node.transact_async(async |txn| write_all(&node, txn, "before").await).await?;
            sleep(SECOND / 10).await;
            let mut txn = node.begin();
            write_all(&node, &mut txn, &value).await?;
            let id = txn.id();
            drop(txn.commit_async());
            sleep(SECOND * step as u32 / 500).await;
            drop(cluster.remove(machine));

            let found = timeout(8 * SECOND, read_all(cluster.node(3))).await??;
            assert!(found.iter().all(|it| *it == found[0]), "{found:?}");
            let outcome = Outcome::from(Some(found[0] == Some(value.into_bytes())));
            let said = cluster.node(3).outcome_async(id).await;
            assert!(said == outcome || (said, outcome) == (Outcome::Unknown, Outcome::Aborted), "{said:?}");
            outcomes.push(outcome);
        }
        assert!(
            outcomes.contains(&Outcome::Committed) && outcomes.contains(&Outcome::Aborted),
            "{outcomes:?}"
        );
        assert_forgotten(&cluster).await;
        Ok(())
    });
}

#[test]
fn with_no_replicated_store_a_client_writes_at_one_site_and_is_told_why_not_at_two() {
    entente_sim::cluster(3).check(1, async |cluster| {
        cluster.worker(CLIENT).await;
        let node = cluster.node(CLIENT);
        let write = async |sites: &[u64]| {
            let mut txn = node.begin();
            for site in sites {
                txn.on(*site).put_async("t", "k", "v").await?;
            }
            txn.commit_async().await
        };
        for _ in 0..2 {
            let refusal = timeout(SECOND / 2, write(&[1, 2])).await?.unwrap_err();
            let is_clear =
                |why: &str| why.contains("one site only") && why.contains("has no replicated store");
            assert!(matches!(&refusal, Error::Invalid(why) if is_clear(why)), "{refusal}");
            write(&[1]).await?;
        }

        let mut open = node.begin();
        open.on(2).get_for_update_async("t", "k").await?;
        cluster.crash(CLIENT);
        let read = async |txn: &mut Transaction| txn.on(2).get_for_update_async("t", "k").await;
        assert_eq!(timeout(3 * SECOND, cluster.node(1).transact_async(read)).await??, None);
        // The question goes to the client, which is gone.
        sleep(12 * SECOND).await;
        assert_eq!(cluster.node(1).outcome_async(open.id()).await, Outcome::Unknown);
        assert_forgotten(&cluster).await;
        Ok(())
    });
}

#[test]
fn a_client_takes_the_stores_concurrency_control_as_it_is_unless_they_differ() {
    let configure = |node: entente::Builder| match node.id().0 {
        1 | 2 => node.concurrency(Concurrency::Optimistic),
        _ => node,
    };
    three_copies().configure(configure).check(1, async |cluster| {
        cluster.worker(CLIENT).await;
        let node = cluster.node(CLIENT);
        node.transact_async(async |txn| write_all(&node, txn, "v").await).await?;
        let mixed = async |txn: &mut Transaction| {
            txn.on(1).put_async("t", "k", "mixed").await.and(txn.on(3).put_async("t", "k", "mixed").await)
        };
        let refusal = node.transact_async(mixed).await.unwrap_err().to_string();
        assert_eq!(refusal, "the concurrency control is Optimistic on node 1 but Locking on node 3");
        assert!(read_all(node).await?.iter().all(|it| it.as_deref() == Some(b"v")));
        Ok(())
    });
}

#[test]
fn a_deadlock_between_two_clients_is_broken() {
    three_copies().check(2, async |cluster| {
        let mut tasks = Vec::new();
        for machine in [7, CLIENT] {
            cluster.worker(machine).await;
        }
        for (machine, sites) in [(7, [1, 2]), (CLIENT, [2, 1])] {
            let claim_both = async move |txn: &mut Transaction| {
                for site in sites {
                    txn.on(site).get_for_update_async("t", "k").await?;
                    txn.on(site).put_async("t", "k", "v").await?;
                    sleep(SECOND / 5).await;
                }
                Ok::<_, Error>(())
            };
            tasks.push(cluster.spawn(machine, async move |node| node.transact_async(claim_both).await));
        }
        for task in tasks {
            timeout(3 * SECOND, task).await?.unwrap()?;
        }
        Ok(())
    });
}

#[test]
fn a_client_that_was_idle_for_longer_than_voters_keep_its_link_commits_at_the_first_try() {
    three_copies().check(1, async |cluster| {
        cluster.worker(CLIENT).await;
        let node = cluster.node(CLIENT);
        for revision in 1..=2 {
            let mut txn = node.begin();
            write_all(&node, &mut txn, "v").await?;
            timeout(SECOND, txn.commit_async()).await??;
            assert_eq!(cluster.write(CLIENT, 0).await, revision);
            sleep(25 * SECOND).await;
        }
        Ok(())
    });
}
