//! The expiry clock, and deadlines through a rewrite.

use std::sync::Arc;
use std::time::Duration;

use entente_core::wait::block_on;
use entente_core::{Incarnation, Member, NodeId};
use entente_io::MemoryStorage;
use entente_txn::internal::Key;
use entente_txn::{Attempt, Operations, Table, TransactionId};

use super::setup::{alone, patient};
use crate::state::{Command, Footprint, Reading, State, expiry_of};

const ORIGIN: Member = Member { id: NodeId(1), incarnation: Incarnation(1) };

/// Gives a key 100 ms at the first reading, and says whether it is still there after the others.
fn survives(readings: &[(u64, u64, u64)]) -> bool {
    let (mut state, key) = (State::default(), Key::new("t", b"k").unwrap());
    let writes = Arc::new([(key.clone(), Some(b"v"[..].into())), expiry_of(&key, 100)].into());
    let id = TransactionId { time: 1, origin: ORIGIN };
    let mut put =
        Some(Command::Commit(Attempt::new(id), Arc::new(Footprint { writes, ..Footprint::default() })));
    for &(term, run, millis) in readings {
        state.execute(&Command::Reading(Reading { term, run, millis }));
        state.execute(&put.take().unwrap_or(Command::Expire(9)));
    }
    state.data.rows.get(&key).is_some()
}

#[test]
fn only_the_time_between_two_readings_of_one_leader_counts_and_only_once() {
    assert!(survives(&[(1, 7, 500), (1, 7, 599)]) && !survives(&[(1, 7, 500), (1, 7, 600)]));
    assert!(!survives(&[(1, 7, 500), (1, 7, 560), (2, 8, 0), (2, 8, 40)]));
    // Another leader, and the same one after a restart.
    assert!(survives(&[(1, 7, 500), (2, 8, 9000)]) && survives(&[(1, 7, 500), (1, 8, 9000)]));
    // Readings that reach the log out of order, within a term and across terms.
    assert!(survives(&[(1, 7, 500), (1, 7, 0), (1, 7, 510)]));
    assert!(survives(&[(2, 8, 500), (1, 7, 0), (1, 7, 400)]));
}

#[test]
fn a_rewrite_keeps_deadlines() {
    const OLD: Table<u8, u8> = Table::new("old");
    let replica = alone(patient(), MemoryStorage::new()).unwrap();
    let put = replica.transact(|txn| {
        // A row of format 1 is plain postcard.
        txn.put("old", [1], [7])?;
        txn.expire_row(OLD, &1, Duration::from_secs(3600))
    });
    assert!(put.unwrap() && replica.rewrite(OLD).unwrap() == 1);
    assert!(block_on(replica.instance.fresh()).unwrap().next_expiry().is_some());
}

#[test]
fn one_key_that_a_prepared_transaction_needs_is_put_off_briefly_however_many_have_deadlines() {
    let (mut state, key) = (State::default(), |number: u32| Key::new("t", &number.to_be_bytes()).unwrap());
    let attempt = |time| Attempt::new(TransactionId { time, origin: ORIGIN });
    let writing = |writes| Arc::new(Footprint { writes: Arc::new(writes), ..Footprint::default() });
    let put = |number| {
        [(key(number), Some(b"v"[..].into())), expiry_of(&key(number), 100 + 9000 * u64::from(number))]
    };
    let expire_at = |state: &mut State, millis| {
        state.execute(&Command::Reading(Reading { term: 1, run: 1, millis }));
        state.execute(&Command::Expire(1000));
    };
    expire_at(&mut state, 0);
    state.execute(&Command::Commit(attempt(1), writing((0..2000).flat_map(put).collect())));
    state.execute(&Command::Prepare(attempt(2), writing([(key(0), None)].into())));
    expire_at(&mut state, 100);
    assert_eq!(state.data.next_expiry().unwrap().0, Duration::from_millis(250));
}
