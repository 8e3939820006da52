//! Single keys of the replicated store, which must be linearizable under gets, puts and compare-and-sets.

use std::collections::{BTreeMap, BTreeSet};

use entente::{Outcome, TransactionId};
use entente_sim::{Violation, demand};
use stateright::semantics::{ConsistencyTester, LinearizabilityTester, SequentialSpec};

/// The time that the linearizability checker takes grows steeply with this.
const CALLS_PER_KEY: usize = 8;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Call {
    Get,
    Put(u64),
    CompareAndSet(Option<u64>, u64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Return {
    Value(Option<u64>),
    Set(bool),
}

/// A call or its return. The number names the call, and is the value that it writes.
#[derive(Clone, Copy, Debug)]
enum Moment {
    Call(u64, Call),
    Return(u64, Return),
}

#[derive(Default)]
pub(crate) struct Registers {
    /// Each key's moments, by the number of its first call.
    keys: BTreeMap<u64, Vec<Moment>>,
    /// Each write's outcome, with its id if that can be asked about.
    writes: BTreeMap<u64, (Option<TransactionId>, Outcome)>,
}

impl Registers {
    /// The key for the call with this number, and the last value that was seen to be set there.
    pub(crate) fn key_for(&self, number: u64) -> (u64, Option<u64>) {
        let calls = |moments: &[Moment]| moments.iter().filter(|it| matches!(it, Moment::Call(..))).count();
        let Some((key, moments)) = self.keys.last_key_value().filter(|(_, it)| calls(it) < CALLS_PER_KEY)
        else {
            return (number, None);
        };
        let set = |moment: &Moment| match *moment {
            Moment::Return(number, Return::Set(true)) => Some(number),
            _ => None,
        };
        (*key, moments.iter().rev().find_map(set))
    }

    pub(crate) fn called(&mut self, key: u64, number: u64, call: Call, id: Option<TransactionId>) {
        self.keys.entry(key).or_default().push(Moment::Call(number, call));
        if !matches!(call, Call::Get) {
            self.writes.insert(number, (id, Outcome::Unknown));
        }
    }

    pub(crate) fn returned(&mut self, key: u64, number: u64, value: Return) {
        self.keys.entry(key).or_default().push(Moment::Return(number, value));
        self.ended(number, Some(value == Return::Set(true)).into());
    }

    /// Takes the outcome of a call, if it is one that writes.
    pub(crate) fn ended(&mut self, number: u64, outcome: Outcome) {
        self.writes.entry(number).and_modify(|write| write.1 = outcome);
    }

    /// The writes whose outcomes are unknown, and can be asked about.
    pub(crate) fn unknown(&self) -> Vec<(u64, TransactionId)> {
        let open = self.writes.iter().filter(|(_, (_, outcome))| *outcome == Outcome::Unknown);
        open.filter_map(|(number, (id, _))| Some((*number, (*id)?))).collect()
    }

    /// Judges every key, given the numbers of the writes that the store has applied.
    pub(crate) fn verdict(&self, applied: &BTreeSet<u64>) -> Result<(), Violation> {
        for (number, (_, outcome)) in &self.writes {
            let is_there = applied.contains(number);
            demand!(is_there || *outcome != Outcome::Committed, "write {number} was committed, and is lost");
            demand!(!is_there || *outcome != Outcome::Aborted, "write {number} was aborted, and is there");
        }
        for (key, moments) in &self.keys {
            let mut tester = LinearizabilityTester::new(Register(None));
            let returned = |call| moments.iter().any(|it| matches!(it, Moment::Return(of, _) if *of == call));
            for moment in moments {
                match *moment {
                    // One that never returned and did nothing would only slow the search down.
                    Moment::Call(number, _) if !returned(number) && !applied.contains(&number) => continue,
                    Moment::Call(number, call) => tester.on_invoke(number, call),
                    Moment::Return(number, value) => tester.on_return(number, value),
                }
                .map_err(Violation::new)?;
            }
            demand!(tester.is_consistent(), "register {key} is not linearizable: {moments:?}");
        }
        Ok(())
    }
}

/// What a key does when calls come one at a time.
#[derive(Clone, Debug)]
struct Register(Option<u64>);

impl SequentialSpec for Register {
    type Op = Call;
    type Ret = Return;

    fn invoke(&mut self, call: &Call) -> Return {
        match *call {
            Call::Get => return Return::Value(self.0),
            Call::CompareAndSet(expected, _) if expected != self.0 => return Return::Set(false),
            Call::Put(new) | Call::CompareAndSet(_, new) => self.0 = Some(new),
        }
        Return::Set(true)
    }
}
