//! Each checker passes a sound history, and fails one that differs from it by one wrong result.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use entente::mutex_algos::Mode;
use entente::txn::Store;
use entente::{FencingToken, NodeId, Outcome};
use entente_sim::Violation;

use super::{Call, Hold, Kind, Ledger, LockChecker, Registers, Return, Revisions, Rows, Site, Validity};
use crate::plan::Role;

const HERE: Site = Site::Store(NodeId(1));
const THERE: Site = Site::Store(NodeId(2));
const SECOND: Duration = Duration::from_secs(1);

#[track_caller]
fn fails<T: std::fmt::Debug>(result: Result<T, Violation>, words: &str) {
    let text = result.unwrap_err().to_string();
    assert!(text.contains(words), "{text}");
}

fn hold(mode: Mode, time: u64, validity: Validity) -> Hold {
    Hold { node: NodeId(1), name: "x".into(), mode, token: FencingToken::new(1, time).unwrap(), validity }
}

#[test]
fn the_lock_checker_catches_two_holders_a_low_token_and_a_revived_guard() {
    let exclusive = |time, end| hold(Mode::EXCLUSIVE, time, Validity::Until(end * SECOND));
    let mut checker = LockChecker::above(FencingToken::new(1, 3));
    fails(checker.granted(Duration::ZERO, exclusive(2, 1)), "did not rise");
    checker.granted(Duration::ZERO, exclusive(5, 1)).unwrap();
    fails(checker.granted(SECOND / 2, exclusive(6, 2)), "two holders");
    fails(checker.granted(SECOND, exclusive(5, 2)), "did not rise");

    let is_valid = Rc::new(Cell::new(true));
    let asked = is_valid.clone();
    checker.granted(SECOND, hold(Mode::SHARED, 6, Validity::Ask(Box::new(move || asked.get())))).unwrap();
    checker.granted(SECOND, hold(Mode::SHARED, 6, Validity::Until(2 * SECOND))).unwrap();
    fails(checker.granted(2 * SECOND, exclusive(7, 3)), "two holders");
    is_valid.set(false);
    checker.granted(2 * SECOND, exclusive(7, 3)).unwrap();
    is_valid.set(true);
    fails(checker.granted(3 * SECOND, exclusive(8, 4)), "came back to life");
}

/// Begins a try that finds `found` at `read`, and then commits a write at each of `sites`.
fn try_to_commit(ledger: &mut Ledger, read: Site, found: Option<u64>, sites: &[Site]) -> u64 {
    let (id, role) =
        (Store::builder().in_memory().begin().id(), Role { votes: true, has_disk: true, has_copy: false });
    let number = ledger.begin(id, Kind::Distributed, role);
    ledger.read(number, (read, 0), found);
    for &site in sites {
        ledger.writes_at(number, site);
        ledger.write(number, (site, 0));
    }
    ledger.commits(number);
    number
}

#[test]
fn the_ledger_catches_half_a_commit_a_lost_one_and_a_stale_read() {
    let mut ledger = Ledger::default();
    let first = try_to_commit(&mut ledger, HERE, None, &[HERE, THERE]);
    ledger.told(first, Outcome::Committed).unwrap();
    assert_eq!(ledger.verdict(&[(HERE, first), (THERE, first)].into()), Ok(1));
    fails(ledger.verdict(&[(HERE, first)].into()), "but not at");
    fails(ledger.verdict(&BTreeSet::new()), "has Aborted, and was said to have Some(Committed)");
    fails(ledger.said(first, Outcome::Aborted), "and then Aborted");

    let second = try_to_commit(&mut ledger, THERE, None, &[]);
    fails(ledger.told(second, Outcome::Committed), "missed a commit");
}

#[test]
fn the_ledger_catches_write_skew() {
    let mut ledger = Ledger::default();
    let one = try_to_commit(&mut ledger, HERE, None, &[THERE]);
    let other = try_to_commit(&mut ledger, THERE, None, &[HERE]);
    assert_eq!(ledger.verdict(&[(THERE, one)].into()), Ok(1));
    fails(ledger.verdict(&[(THERE, one), (HERE, other)].into()), "write skew");
}

#[test]
fn the_registers_catch_a_stale_read_and_a_lost_write() {
    let verdict = |read, applied: &[u64]| {
        let mut registers = Registers::default();
        registers.called(1, 1, Call::Put(1), None);
        registers.returned(1, 1, Return::Set(true));
        registers.called(1, 2, Call::Get, None);
        registers.returned(1, 2, Return::Value(read));
        registers.called(1, 3, Call::CompareAndSet(None, 3), None);
        registers.returned(1, 3, Return::Set(false));
        registers.verdict(&applied.iter().copied().collect())
    };
    verdict(Some(1), &[1]).unwrap();
    fails(verdict(None, &[1]), "not linearizable");
    fails(verdict(Some(1), &[]), "is lost");
    fails(verdict(Some(1), &[1, 3]), "aborted, and is there");
}

#[test]
fn the_revisions_catch_a_gap_a_difference_and_a_repeat() {
    let write = |value: &str| vec![(b"register 1".to_vec(), Some(value.into()))];
    let mut revisions = Revisions::new(None, Rows::new());
    revisions.watched(NodeId(1), 1, write("1")).unwrap();
    fails(revisions.watched(NodeId(1), 3, write("3")), "went from 1 to 3");
    fails(revisions.watched(NodeId(2), 1, write("2")), "nodes differ");
    assert_eq!(revisions.applied(), Ok([1].into()));
    revisions.watched(NodeId(1), 2, write("1")).unwrap();
    fails(revisions.applied(), "applied twice");
}

#[test]
fn observers_that_differ_or_go_back_are_caught() {
    let (mut seen, token) = (super::Observations::default(), |time| FencingToken::new(1, time));
    seen.won(token(2).unwrap(), NodeId(1)).unwrap();
    assert!(seen.won(token(2).unwrap(), NodeId(2)).is_err());
    seen.saw(NodeId(3), token(2)).unwrap();
    assert!(seen.dissent(token(2)).is_none() && seen.dissent(None).is_some());
    seen.saw(NodeId(3), None).unwrap();
    assert!(seen.saw(NodeId(3), token(1)).is_err());
}
