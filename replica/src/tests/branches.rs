//! The store as a participant and as a log of decisions.

use std::sync::Mutex;

use entente_core::wait::block_on;
use entente_core::{Incarnation, Member, NodeId};
use entente_io::MemoryStorage;
use entente_sim::conformance::check_participant;
use entente_txn::commit::{Outcome, Participant};
use entente_txn::internal::DecisionLog;
use entente_txn::{Operations, TransactionId};

use super::api::{alone, patient};
use super::world::{SECOND, World, net, tiny};
use crate::Replica;
use crate::participant::Attached;
use crate::state::{Command, Verdict};

fn attached(replica: &Replica) -> Attached {
    Attached { instance: replica.instance.clone(), branches: replica.branches.clone() }
}

fn replica_of(attached: &Attached) -> Replica {
    Replica { instance: attached.instance.clone(), branches: attached.branches.clone() }
}

#[test]
fn it_passes_the_participants_conformance_suite() {
    let (storage, last) = (MemoryStorage::new(), Mutex::new(None::<Replica>));
    let open = move || {
        let mut last = last.lock().unwrap();
        last.iter().for_each(Replica::close);
        let replica = last.insert(alone(patient(), storage.clone())?);
        block_on(replica.instance.fresh())?;
        Ok(attached(replica))
    };
    check_participant(
        open,
        |it, txn, number| Ok(replica_of(it).on(txn)?.put("t", number.to_string(), "v")?),
        // Any other read would wait for the branch.
        |it, number| Ok(replica_of(it).begin_stale().get("t", number.to_string())?.is_some()),
    )
    .unwrap();
}

#[test]
fn the_first_decision_stands_and_a_recall_is_no_decision() {
    let log = attached(&alone(patient(), MemoryStorage::new()).unwrap());
    let origin = Member { id: NodeId(2), incarnation: Incarnation(7) };
    let [committed, aborted, recalled] = [1, 2, 3].map(|time| TransactionId { time, origin });
    let commit = |id| block_on(DecisionLog::commit(&log, id, b"note")).unwrap();
    let abort = |id| block_on(DecisionLog::abort(&log, id)).unwrap();
    let look_up = |id| block_on(log.look_up(id)).unwrap();

    assert_eq!([abort(committed), look_up(committed)], [Outcome::Unknown; 2], "it is another cluster's");
    block_on(log.enrol(origin)).unwrap();
    assert_eq!([commit(committed), abort(committed), look_up(committed)], [Outcome::Committed; 3]);
    assert_eq!([abort(aborted), commit(aborted), look_up(aborted)], [Outcome::Aborted; 3]);
    // It may have committed in one phase at some other site.
    assert_eq!(block_on(log.recall(recalled)).unwrap(), Outcome::Aborted);
    assert_eq!(look_up(recalled), Outcome::Unknown);
}

#[test]
fn a_prepared_branch_holds_its_keys_through_snapshots_and_wipes_until_it_is_decided() {
    let mut world = World::new(net(1, 3, 3, tiny()));
    let id = world.run(1, async |replica| {
        let mut txn = replica.begin();
        txn.get_async("t", "read").await.and(txn.put("t", "written", "v")).unwrap();
        let prepared = replica.instance.submit(Command::Prepare(txn.attempt, txn.seal().unwrap())).await;
        assert_eq!(prepared.unwrap(), Verdict::Prepared);
        txn.id()
    });
    world.churn(1);
    for node in 1..=3 {
        world.sim.wipe(node);
        world.sim.start(node);
        world.pass(5 * SECOND);
    }
    assert!(["read", "written"].iter().all(|key| world.put(2, key, "w").unwrap_err().is_conflict()));

    let reader = world.start(3, async |replica| replica.begin().get_async("t", "written").await);
    world.pass(SECOND);
    assert!(reader.borrow().is_none(), "it may have committed elsewhere, so the reader waits");
    let decide = Command::Decide { id, commit: true, note: None };
    world.run(1, async |replica| replica.instance.submit(decide).await).unwrap();
    world.pass(SECOND);
    assert_eq!(reader.take().unwrap().unwrap().unwrap(), b"v");
    world.put(2, "read", "w").unwrap();
}
