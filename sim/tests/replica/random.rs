//! Nodes without a copy, under random faults.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use entente::txn::Error;
use entente::{Replica, Table, TransactionId};
use entente_sim::{Faults, now, rng, sleep};

use crate::script::{SECOND, Script, three_copies};

/// Each commit adds one to both keys, so their value is the store's revision.
const COUNTS: Table<u8, u64> = Table::new("counts");

/// What the callers were told of their commits.
#[derive(Default)]
struct Told {
    /// The count that each commit wrote, once it is known to have committed.
    committed: BTreeMap<u64, TransactionId>,
    unknown: Vec<(u64, TransactionId)>,
}

/// Reads both keys, which must agree and be fresh, and then may add to them.
async fn count(replica: &Replica, told: &RefCell<Told>) -> Result<(), Error> {
    let acknowledged = told.borrow().committed.last_key_value().map_or(0, |(count, _)| *count);
    let mut txn = replica.begin();
    let first = COUNTS.get_async(&mut txn, &0).await?.unwrap_or(0);
    let pause = rng().pick(&[SECOND / 1000, SECOND / 1000, SECOND]);
    sleep(pause).await;
    let second = COUNTS.get_async(&mut txn, &1).await?.unwrap_or(0);
    assert!(first == second && first >= acknowledged, "it read {first} and {second} after {acknowledged}");
    for key in [0, 1] {
        COUNTS.put_async(&mut txn, &key, &(first + 1)).await?;
    }
    let id = txn.id();
    match txn.commit_async().await {
        Ok(()) => assert_eq!(told.borrow_mut().committed.insert(first + 1, id), None),
        Err(Error::Unknown { .. }) => told.borrow_mut().unknown.push((first + 1, id)),
        Err(error) => return Err(error),
    }
    Ok(())
}

#[test]
fn under_random_faults_nodes_without_a_copy_read_one_fresh_revision_and_commit_and_watch_each_once() {
    three_copies().check(2, async |cluster| {
        for id in [7, 8, 9] {
            cluster.worker(id).await;
        }
        let (told, end) = (Rc::new(RefCell::new(Told::default())), now() + 20 * SECOND);
        let (shared, watched) = (told.clone(), Rc::new(RefCell::new(0)));
        let furthest = watched.clone();
        cluster.serve(async move |node| {
            let Some(replica) = node.replica().ok().filter(|it| !it.has_copy()) else { return };
            if node.id().is_client() {
                while now() < end {
                    let began = now();
                    _ = count(replica, &shared).await;
                    sleep((SECOND / 20).saturating_sub(now() - began)).await;
                }
            }
            let mut watch = replica.table(COUNTS).watch(.., 0).unwrap();
            for revision in 1.. {
                let Ok(change) = watch.wait_async().await else { return };
                assert_eq!(
                    (change.revision, change.writes),
                    (revision, vec![(0, Some(revision)), (1, Some(revision))])
                );
                furthest.replace_with(|furthest| revision.max(*furthest));
            }
        });
        let mut faults = Faults::all(SECOND);
        faults.span = end - now();
        cluster.inject(&faults).await;
        cluster.ready().await;
        sleep(6 * SECOND).await;

        let Told { mut committed, unknown } = told.take();
        for (count, id) in unknown {
            if cluster.replica(9).has_committed_async(id).await? {
                assert_eq!(committed.insert(count, id), None);
            }
        }
        // A client that dies in the middle of a commit tells nobody, so the store may have counted further.
        let revision = cluster.write(9, 0).await;
        assert!(committed.last_key_value().is_some_and(|(count, _)| *count <= revision), "{committed:?}");
        assert_eq!(*watched.borrow(), revision);
        Ok(())
    });
}
