//! What the users saw, and whether it could be so.

use std::collections::BTreeMap;

use entente_sim::history::{History, Outcome, Record};
use entente_sim::{Violation, demand};
use entente_txn::TransactionId;
use stateright::semantics::{ConsistencyTester, LinearizabilityTester, SequentialSpec};

use crate::Change;

#[derive(Clone, Copy, Debug)]
pub(super) enum Op {
    Get,
    Put(u64),
    CompareAndSet(Option<u64>, u64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Ret {
    Value(Option<u64>),
    Set(bool),
}

#[derive(Clone, Debug)]
struct Register(Option<u64>);

impl SequentialSpec for Register {
    type Op = Op;
    type Ret = Ret;

    fn invoke(&mut self, op: &Op) -> Ret {
        match *op {
            Op::Get => return Ret::Value(self.0),
            Op::CompareAndSet(expected, _) if expected != self.0 => return Ret::Set(false),
            Op::Put(new) | Op::CompareAndSet(_, new) => self.0 = Some(new),
        }
        Ret::Set(true)
    }
}

/// A single-key operation's call or return. The number names the operation, and is the value that it writes.
#[derive(Clone, Copy, Debug)]
pub(super) enum Moment {
    Call(u64, Op),
    Return(u64, Ret),
}

pub(super) struct Write {
    pub(super) id: Option<TransactionId>,
    pub(super) outcome: Outcome,
    pub(super) record: Option<Record<String>>,
}

#[derive(Default)]
pub(super) struct Judge {
    pub(super) registers: BTreeMap<String, Vec<Moment>>,
    /// By the value, which only that transaction writes.
    pub(super) writes: BTreeMap<u64, Write>,
    pub(super) readers: Vec<Record<String>>,
    /// Every revision, as the first watch to come to it saw it.
    pub(super) revisions: Vec<Change>,
    pub(super) complaint: Option<String>,
}

pub(super) fn number(bytes: &[u8]) -> u64 {
    std::str::from_utf8(bytes).unwrap().parse().unwrap()
}

impl Judge {
    /// Takes what a watch gave next after `after`.
    pub(super) fn watched(&mut self, after: u64, change: Change) {
        match self.revisions.get(after as usize) {
            _ if change.revision != after + 1 => {
                self.complaint = Some(format!("a gap after {after}: {change:?}"))
            }
            Some(seen) if *seen != change => {
                self.complaint = Some(format!("nodes differ: {seen:?}, {change:?}"))
            }
            Some(_) => {}
            None => self.revisions.push(change),
        }
    }

    /// How many times each value was written.
    fn applied(&self) -> BTreeMap<u64, usize> {
        let mut applied = BTreeMap::new();
        for change in &self.revisions {
            *applied.entry(number(change.writes[0].1.as_ref().unwrap())).or_default() += 1;
        }
        applied
    }

    pub(super) fn verdict(&self) -> Result<(), Violation> {
        let (applied, mut history) = (self.applied(), History::new());
        for (value, Write { outcome, record, .. }) in &self.writes {
            let times = applied.get(value).copied().unwrap_or(0);
            demand!(times <= 1, "write {value} was applied {times} times");
            demand!(times == 1 || *outcome != Outcome::Committed, "write {value} was committed, and is lost");
            demand!(times == 0 || *outcome != Outcome::Aborted, "write {value} was aborted, and is there");
            let outcome = if times == 1 { Outcome::Committed } else { Outcome::Aborted };
            record.iter().for_each(|record| history.add(record.clone(), outcome));
        }
        self.readers.iter().for_each(|record| history.add(record.clone(), Outcome::Committed));
        history.check().map_err(|anomaly| Violation::new(format!("not serializable: {anomaly}")))?;

        for (key, moments) in &self.registers {
            let mut tester = LinearizabilityTester::new(Register(None));
            let returned =
                |op: u64| moments.iter().any(|it| matches!(it, Moment::Return(of, _) if *of == op));
            for moment in moments {
                match *moment {
                    // One that never returned and did nothing would only slow the search down.
                    Moment::Call(op, _) if !returned(op) && !applied.contains_key(&op) => continue,
                    Moment::Call(op, call) => tester.on_invoke(op, call),
                    Moment::Return(op, value) => tester.on_return(op, value),
                }
                .map_err(Violation::new)?;
            }
            demand!(tester.is_consistent(), "{key} is not linearizable: {moments:?}");
        }
        Ok(())
    }
}
