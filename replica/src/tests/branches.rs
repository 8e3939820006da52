//! The store as a participant and as a log of decisions.

use std::sync::Mutex;

use entente_core::wait::block_on;
use entente_core::{Incarnation, Member, NodeId};
use entente_io::MemoryStorage;
use entente_sim::conformance::check_participant;
use entente_txn::commit::{Outcome, Participant};
use entente_txn::internal::DecisionLog;
use entente_txn::{Operations, TransactionId};

use super::setup::{alone, patient};
use crate::Replica;
use crate::participant::Attached;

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
    let abort = |id| block_on(DecisionLog::abort(&log, id, true)).unwrap();
    let look_up = |id| block_on(log.look_up(id)).unwrap();

    assert_eq!([abort(committed), look_up(committed)], [Outcome::Unknown; 2], "it is another cluster's");
    block_on(log.enrol(origin)).unwrap();
    assert_eq!([commit(committed), abort(committed), look_up(committed)], [Outcome::Committed; 3]);
    assert_eq!([abort(aborted), commit(aborted), look_up(aborted)], [Outcome::Aborted; 3]);
    // It may have committed in one phase at some other participant.
    assert_eq!(block_on(log.recall(recalled)).unwrap(), Outcome::Aborted);
    assert_eq!(look_up(recalled), Outcome::Unknown);
}
