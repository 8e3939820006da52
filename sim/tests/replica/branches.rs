//! The store as one participant of a distributed transaction.

use std::sync::Arc;

use entente::txn::Vote;
use entente::txn::commit::{Fault, Part, Participant};
use entente::{Operations, TransactionId};
use entente_core::wait::{After, Watch};
use entente_sim::{Machine, sleep};

use crate::script::{SECOND, Script, finished, replicated};

/// A participant that doesn't vote until it is told to, which keeps the others prepared.
#[derive(Clone)]
struct Gate(Arc<Watch<bool>>);

impl Part for Gate {
    fn seal(self: Box<Self>) {}
}

impl Participant for Gate {
    fn name(&self) -> &str {
        "gate"
    }

    async fn prepare(&self, _: TransactionId) -> Result<Vote, Fault> {
        Ok(self.0.until(|is_open| is_open.then_some(Vote::Prepared)).await)
    }

    async fn commit(&self, _: TransactionId) -> Result<(), Fault> {
        Ok(())
    }

    async fn abort(&self, _: TransactionId) -> Result<(), Fault> {
        Ok(())
    }

    async fn prepared(&self) -> Result<Vec<TransactionId>, Fault> {
        Ok(Vec::new())
    }
}

#[test]
fn a_prepared_branch_holds_its_keys_through_snapshots_and_wipes_until_it_is_decided() {
    let simulation = replicated(3).configure(|node| node.coordinator(|it| it.patience(1000 * SECOND)));
    simulation.check(1, async |cluster| {
        let gate = Gate(Arc::new(Watch::new(false)));
        let (registered, part) = (gate.clone(), gate.clone());
        cluster.add(4, Machine::joiner().configure(move |node| node.participant(registered.clone())));
        cluster.start(4)?;
        cluster.ready().await;
        let commit = cluster.spawn(4, async move |node| {
            let mut txn = node.begin();
            txn.part("gate", |_| part)?;
            let branch = node.replica()?.on(&mut txn)?;
            branch.get_async("t", "read").await?;
            branch.put_async("t", "written", "v").await?;
            txn.commit_async().await
        });
        cluster.churn(1).await;
        for id in 1..=3 {
            cluster.wipe(id);
            cluster.start(id)?;
            sleep(8 * SECOND).await;
        }
        for key in ["read", "written"] {
            assert!(cluster.put(2, key, "w").await.unwrap_err().is_conflict());
        }

        let mut reader = cluster.begin(3, async |replica| replica.begin().get_async("t", "written").await);
        sleep(SECOND).await;
        assert!(
            finished(&mut reader).await.is_none(),
            "it may have committed elsewhere, so the reader waits"
        );
        gate.0.set(true, &mut After::new());
        commit.await.unwrap()?;
        assert_eq!(reader.await.unwrap()?.unwrap(), b"v");
        cluster.put(2, "read", "w").await?;
        Ok(())
    });
}
