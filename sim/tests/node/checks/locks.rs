//! Mutual exclusion and rising tokens, judged in true time.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use entente::mutex_algos::Mode;
use entente::{FencingToken, NodeId};
use entente_sim::{Violation, demand};

/// A guard that a task has: of a lock, a semaphore, an election, or the cluster's leadership.
#[derive(Debug)]
pub(crate) struct Hold {
    pub(crate) node: NodeId,
    pub(crate) name: String,
    pub(crate) mode: Mode,
    pub(crate) token: FencingToken,
    pub(crate) validity: Validity,
}

pub(crate) enum Validity {
    /// The guard itself is asked.
    Ask(Box<dyn Fn() -> bool>),
    /// Its process has crashed. The work that it covered may be on its way until this true time.
    Until(Duration),
}

/// Checks that the guards of a name that are valid at one moment fit together, that their tokens rise, and that no
/// guard comes back to life.
#[derive(Default)]
pub(crate) struct LockChecker {
    /// Each hold by its number, and whether it has been found invalid.
    holds: BTreeMap<u64, (Hold, bool)>,
    /// The token of each name's last exclusive guard.
    last_tokens: BTreeMap<String, FencingToken>,
    /// The highest token of the cluster that this one was restored from.
    floor: Option<FencingToken>,
    grants: u64,
    grants_to_clients: u64,
}

impl LockChecker {
    pub(crate) fn above(floor: Option<FencingToken>) -> Self {
        Self { floor, ..Self::default() }
    }

    pub(crate) fn grants(&self) -> u64 {
        self.grants
    }

    pub(crate) fn grants_to_clients(&self) -> u64 {
        self.grants_to_clients
    }

    pub(crate) fn highest_token(&self) -> Option<FencingToken> {
        self.last_tokens.values().max().copied()
    }

    /// Takes a guard that a task has just been given, and returns its number.
    pub(crate) fn granted(&mut self, now: Duration, new: Hold) -> Result<u64, Violation> {
        for (hold, has_ended) in self.holds.values_mut() {
            let is_valid = hold.is_valid(now);
            demand!(!(is_valid && *has_ended), "a guard came back to life: {hold:?}");
            *has_ended = !is_valid;
        }
        // A task that was paused may get its guard only after others have come and gone.
        let is_valid = new.is_valid(now);
        if is_valid {
            let rivals = self.holds.values().filter(|(old, has_ended)| old.name == new.name && !has_ended);
            let rivals: Vec<_> = rivals.map(|(old, _)| old).collect();
            let fit = Mode::fit(rivals.iter().map(|old| old.mode).chain([new.mode]));
            demand!(fit, "two holders at once: {new:?} beside {rivals:?}");
            let last = self.last_tokens.get(&new.name).copied().max(self.floor);
            demand!(last < Some(new.token), "the token did not rise: {new:?} after {last:?}");
            if new.mode.is_exclusive() {
                self.last_tokens.insert(new.name.clone(), new.token);
            }
        }
        self.grants += 1;
        self.grants_to_clients += u64::from(new.node.is_client());
        self.holds.insert(self.grants, (new, !is_valid));
        Ok(self.grants)
    }

    /// The number, the node and the token of each guard of `name` that is valid now.
    pub(crate) fn valid_holds(&self, name: &str, now: Duration) -> Vec<(u64, NodeId, FencingToken)> {
        let valid = self.holds.iter().filter(|(_, (hold, _))| hold.name == name && hold.is_valid(now));
        valid.map(|(number, (hold, _))| (*number, hold.node, hold.token)).collect()
    }

    /// Those of them whose processes haven't crashed.
    pub(crate) fn running_holds(&self, name: &str) -> Vec<(u64, NodeId, FencingToken)> {
        self.valid_holds(name, Duration::MAX)
    }

    pub(crate) fn released(&mut self, number: u64) {
        self.holds.remove(&number);
    }

    /// Is told that a guard's process has crashed, when the guard would have lasted until `end`.
    pub(crate) fn crashed(&mut self, number: u64, end: Duration) {
        self.holds.entry(number).and_modify(|(hold, _)| hold.validity = Validity::Until(end));
    }
}

impl Hold {
    fn is_valid(&self, now: Duration) -> bool {
        match &self.validity {
            Validity::Ask(is_valid) => is_valid(),
            Validity::Until(end) => now < *end,
        }
    }
}

impl fmt::Debug for Validity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ask(_) => f.write_str("running"),
            Self::Until(end) => write!(f, "crashed, until {end:?}"),
        }
    }
}
