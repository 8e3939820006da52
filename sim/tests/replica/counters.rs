//! The atomic add.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use entente::txn::Error;
use entente::{Replica, Table};
use entente_sim::{Faults, now, rng, sleep};

use crate::script::{SECOND, Script, replicated, three_copies};

const COUNTS: Table<u8, u64> = Table::new("counts");

#[test]
fn an_add_whose_answer_is_lost_applies_once_and_gives_its_own_sum() {
    let simulation = replicated(3).configure(|node| node.replica(|store| store.timeout(10 * SECOND)));
    simulation.check(2, async |cluster| {
        let [leader, caller, other] = cluster.roles().await;
        cluster.replica(caller).table(COUNTS).add_async(&0, 1).await?;
        cluster.cut(leader, caller);
        let add = cluster.begin(caller, async |replica| replica.table(COUNTS).add_async(&0, 10).await);
        sleep(SECOND / 20).await;
        assert_eq!(cluster.replica(other).table(COUNTS).add_async(&0, 100).await?, 111);
        cluster.crash(leader);
        assert_eq!(add.await.unwrap()?, 11);
        assert_eq!(cluster.replica(other).table(COUNTS).add_async(&0, 0).await?, 111);
        Ok(())
    });
}

#[test]
fn an_add_that_does_not_fit_is_refused_and_changes_nothing() {
    const SMALL: Table<u8, i32> = Table::new("counts");
    const TEXTS: Table<u8, String> = Table::new("counts");
    three_copies().check(1, async |cluster| {
        let client = cluster.worker(9).await;
        client.transact_async(async |txn| TEXTS.put_async(txn, &1, &"seven".into()).await).await?;
        for replica in [cluster.replica(1), client] {
            let why = |outcome: Result<_, Error>| match outcome {
                Err(error @ Error::Encoding { .. }) => error.to_string(),
                other => panic!("{other:?}"),
            };
            assert!(why(replica.table(COUNTS).add_async(&0, -1).await).contains("would overflow its u64"));
            assert!(why(replica.table(COUNTS).add_async(&1, 1).await).contains("can't be read as u64"));
            assert!(why(replica.table(SMALL).add_async(&0, 1 << 31).await.map(|_| 0)).contains("its i32"));
            assert_eq!(replica.begin().revision_async().await?, 1);
        }
        Ok(())
    });
}

#[test]
fn an_add_is_a_write_like_any_other_to_readers_and_watches() {
    replicated(1).check(1, async |cluster| {
        cluster.ready().await;
        let replica = cluster.replica(1);
        let (mut reader, mut watch) = (replica.begin(), replica.table(COUNTS).watch(.., 0)?);
        assert_eq!(COUNTS.get_async(&mut reader, &0).await?, None);
        assert_eq!(replica.table(COUNTS).add_async(&0, 5).await?, 5);
        COUNTS.put_async(&mut reader, &0, &1).await?;
        assert!(reader.commit_async().await.is_err_and(|error| error.is_conflict()));
        assert_eq!(watch.wait_async().await.unwrap().writes, [(0, Some(5))]);
        Ok(())
    });
}

/// Adds one, in either of the two ways, and gives the sum.
async fn add_one(replica: &Replica) -> Result<u64, Error> {
    if rng().pick(&[true, false]) {
        return replica.table(COUNTS).add_async(&0, 1).await;
    }
    let add = async |txn: &mut entente::replica::Transaction| {
        let sum = COUNTS.get_for_update_async(txn, &0).await?.unwrap_or(0) + 1;
        COUNTS.put_async(txn, &0, &sum).await.map(|()| sum)
    };
    replica.transact_async(add).await
}

#[test]
fn under_random_faults_adds_and_queued_updates_each_count_once() {
    three_copies().check(3, async |cluster| {
        for id in [8, 9] {
            cluster.worker(id).await;
        }
        // The sums that callers were given, and how many calls have been made.
        let (books, end) = (Rc::new(RefCell::new((BTreeSet::new(), 0))), now() + 20 * SECOND);
        let shared = books.clone();
        cluster.serve(async move |node| {
            let Ok(replica) = node.replica() else { return };
            while now() < end {
                let acknowledged = shared.borrow().0.last().copied().unwrap_or(0);
                shared.borrow_mut().1 += 1;
                if let Ok(sum) = add_one(replica).await {
                    assert!(
                        sum > acknowledged && shared.borrow_mut().0.insert(sum),
                        "{sum} after {acknowledged}"
                    );
                }
                sleep(SECOND / 20).await;
            }
        });
        let mut faults = Faults::all(SECOND);
        faults.span = end - now();
        cluster.inject(&faults).await;
        cluster.ready().await;
        sleep(6 * SECOND).await;

        let ((sums, calls), mut txn) = (books.take(), cluster.replica(9).begin());
        let count = COUNTS.get_for_update_async(&mut txn, &0).await?.unwrap();
        assert_eq!(txn.revision_async().await?, count, "each commit has added one");
        assert!(
            sums.last().is_some_and(|last| *last <= count) && count <= calls,
            "{count} after {calls} calls"
        );
        Ok(())
    });
}
