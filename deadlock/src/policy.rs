//! What to do when one owner would wait for another, and whom to abort.
//!
//! Detection lets everyone wait, and aborts one owner of each cycle that forms. Prevention aborts
//! early, so that none can form. Under wait-die only the old wait for the young, and under wound-wait
//! only the young wait for the old (or for one that is already being aborted): either way age only
//! falls or only rises along a path of waits, so no path is a cycle. An owner that keeps its age when it
//! retries is the oldest in the end, and then nothing aborts it.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::hash::Hash;

use serde::{Deserialize, Serialize};

use crate::report::Quoted;
use crate::{Deadlock, WaitForGraph};

/// What a policy knows of an owner. Of two born at the same time, the one that compares lower is older.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Standing {
    /// When it first began, on any rising scale. A retry keeps it.
    pub born: u64,
    /// How much an abort would throw away, in any unit.
    pub work: u64,
    /// How much it matters. Of two owners, the one with the lower priority is aborted.
    pub priority: i32,
    /// How often it has been aborted already.
    pub aborts: u32,
}

impl Standing {
    /// An owner that first began at `born`, with all else zero.
    pub const fn new(born: u64) -> Self {
        Self { born, work: 0, priority: 0, aborts: 0 }
    }

    /// Sets [`work`](Self::work).
    #[must_use]
    pub const fn with_work(self, work: u64) -> Self {
        Self { work, ..self }
    }

    /// Sets [`priority`](Self::priority).
    #[must_use]
    pub const fn with_priority(self, priority: i32) -> Self {
        Self { priority, ..self }
    }

    /// Sets [`aborts`](Self::aborts).
    #[must_use]
    pub const fn with_aborts(self, aborts: u32) -> Self {
        Self { aborts, ..self }
    }
}

/// Which owner on a cycle is aborted. In a tie it is the younger.
///
/// Nobody is chosen for ever, whatever the rule. An owner that has been aborted
/// [`SPARED_AFTER`](Self::SPARED_AFTER) times is chosen only if all on the cycle have been, and then the
/// youngest is. So the oldest of them always gets through.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(
    unpredictable_function_pointer_comparisons,
    reason = "two rules of the user's own may count as different"
)]
pub enum Victim {
    /// The one that began last.
    #[default]
    Youngest,
    /// The one that has done least.
    LeastWork,
    /// The one that matters least.
    LowestPriority,
    /// The one for which your function gives the lowest cost. It runs inside the lock manager, so it
    /// should only compute.
    LowestCost(fn(&Standing) -> i64),
}

impl Victim {
    /// The number of aborts after which an owner is spared.
    pub const SPARED_AFTER: u32 = 3;

    /// Rotates `cycle` so that the owner whom this rule picks is its victim.
    pub fn choose<O: Ord, R>(
        self,
        cycle: Deadlock<O, R>,
        mut standing: impl FnMut(&O) -> Standing,
    ) -> Deadlock<O, R> {
        let waits = cycle.waits().iter().enumerate();
        let chosen = waits.min_by_key(|(_, wait)| self.rank(&wait.owner, &standing(&wait.owner)));
        let at = chosen.map_or(0, |(at, _)| at);
        cycle.starting_at(at)
    }

    /// Picks victims until `search`, which ignores those picked so far, finds no more cycles.
    pub(crate) fn break_all<O: Clone + Ord, R>(
        self,
        mut standing: impl FnMut(&O) -> Standing,
        mut search: impl FnMut(&BTreeSet<O>) -> Option<Deadlock<O, R>>,
    ) -> Vec<Deadlock<O, R>> {
        let (mut victims, mut found) = (BTreeSet::new(), Vec::new());
        while let Some(cycle) = search(&victims) {
            let deadlock = self.choose(cycle, &mut standing);
            victims.insert(deadlock.victim().clone());
            found.push(deadlock);
        }
        if found.len() > 1 {
            // A later victim may lie on all the cycles of an earlier one, which is then spared.
            found.retain(|deadlock| {
                victims.remove(deadlock.victim());
                search(&victims).is_some() && victims.insert(deadlock.victim().clone())
            });
        }
        found
    }

    /// A total order of owners, in which the victim is least.
    pub(crate) fn rank<O: Ord>(self, owner: O, standing: &Standing) -> (bool, i128, Reverse<(u64, O)>) {
        let spared = standing.aborts >= Self::SPARED_AFTER;
        let cost = match self {
            _ if spared => 0,
            Self::Youngest => 0,
            Self::LeastWork => standing.work.into(),
            Self::LowestPriority => standing.priority.into(),
            Self::LowestCost(cost) => cost(standing).into(),
        };
        (spared, cost, Reverse((standing.born, owner)))
    }
}

/// How a lock manager deals with deadlock.
///
/// ```
/// use entente_deadlock::{Policy, Standing, WaitForGraph};
///
/// let (mut graph, age) = (WaitForGraph::new(), |owner: &u64| Standing::new(*owner));
/// assert!(Policy::WoundWait.decide(&mut graph, 2, "row", [1], age).is_empty());
/// assert_eq!(Policy::WoundWait.decide(&mut graph, 1, "row", [2], age)[0].victim, 2);
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Policy {
    /// Everyone waits, and a cycle is broken as it closes. It causes the fewest aborts, and is the default.
    Detect(Victim),
    /// An owner aborts the younger ones in its way, and waits for older ones.
    WoundWait,
    /// An owner waits for younger ones, and aborts itself if an older one is in its way.
    WaitDie,
    /// An owner aborts itself if anyone is in its way. Only backoff keeps it from starving.
    NoWait,
}

impl Default for Policy {
    fn default() -> Self {
        Self::Detect(Victim::default())
    }
}

impl Policy {
    /// Says who must be aborted now that `owner` would wait on `resource` for `blockers`. Unless it is
    /// a victim itself, `owner` then waits. Ask again whenever a wait gains a blocker, as when an
    /// upgrade jumps the queue.
    ///
    /// Only [`Detect`](Self::Detect) uses `graph`. It records the wait, and ends those of the victims.
    pub fn decide<O: Clone + Ord + Hash, R: Clone + Eq>(
        self,
        graph: &mut WaitForGraph<O, R>,
        owner: O,
        resource: R,
        blockers: impl IntoIterator<Item = O>,
        standing: impl FnMut(&O) -> Standing,
    ) -> Vec<Abort<O, R>> {
        let Self::Detect(victim) = self else { return self.prevent(&owner, &resource, blockers, standing) };
        graph.set_wait(owner.clone(), resource, blockers);
        graph.resolve(&owner, victim, standing).into_iter().map(Abort::from).collect()
    }

    /// [`decide`](Self::decide) for the policies that need no graph, and so no lock around one. Under
    /// [`Detect`](Self::Detect) it aborts nobody.
    pub fn prevent<O: Clone + Ord, R: Clone>(
        self,
        owner: &O,
        resource: &R,
        blockers: impl IntoIterator<Item = O>,
        mut standing: impl FnMut(&O) -> Standing,
    ) -> Vec<Abort<O, R>> {
        let mut others = blockers.into_iter().filter(|blocker| blocker != owner);
        let born = standing(owner).born;
        let mut is_older = |other: &O| (standing(other).born, other) < (born, owner);
        let own = |reason| Abort { victim: owner.clone(), reason };
        match self {
            Self::Detect(_) => Vec::new(),
            Self::WoundWait => {
                let mut younger: Vec<O> = others.filter(|other| !is_older(other)).collect();
                younger.sort_unstable();
                younger.dedup();
                let reason = || Reason::Wounded { by: owner.clone(), resource: resource.clone() };
                younger.into_iter().map(|victim| Abort { victim, reason: reason() }).collect()
            }
            Self::WaitDie => Vec::from_iter(
                others.find(is_older).map(|behind| own(Reason::Died { behind, resource: resource.clone() })),
            ),
            Self::NoWait => Vec::from_iter(
                others.next().map(|behind| own(Reason::Busy { behind, resource: resource.clone() })),
            ),
        }
    }
}

/// An owner that must give up what it holds, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Abort<O, R> {
    /// The owner to abort.
    pub victim: O,
    /// Why it is aborted.
    pub reason: Reason<O, R>,
}

impl<O: Clone, R> From<Deadlock<O, R>> for Abort<O, R> {
    fn from(deadlock: Deadlock<O, R>) -> Self {
        Self { victim: deadlock.victim().clone(), reason: Reason::Deadlock(deadlock) }
    }
}

/// Why a [`Policy`] aborts an owner.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Reason<O = String, R = String> {
    /// It was chosen from this cycle.
    Deadlock(Deadlock<O, R>),
    /// Wound-wait: it was in the way of an older owner.
    Wounded {
        /// The older owner.
        by: O,
        /// What that one asked for.
        resource: R,
    },
    /// Wait-die: it would have waited for an older owner.
    Died {
        /// The older owner.
        behind: O,
        /// What it asked for.
        resource: R,
    },
    /// No-wait: it would have waited.
    Busy {
        /// An owner that was in its way.
        behind: O,
        /// What it asked for.
        resource: R,
    },
}

impl<O, R> Reason<O, R> {
    /// The same reason, with other names for the owners and resources.
    pub fn map<P, S>(self, mut owner: impl FnMut(O) -> P, mut name: impl FnMut(R) -> S) -> Reason<P, S> {
        match self {
            Self::Deadlock(deadlock) => Reason::Deadlock(deadlock.map(owner, name)),
            Self::Wounded { by, resource } => Reason::Wounded { by: owner(by), resource: name(resource) },
            Self::Died { behind, resource } => {
                Reason::Died { behind: owner(behind), resource: name(resource) }
            }
            Self::Busy { behind, resource } => {
                Reason::Busy { behind: owner(behind), resource: name(resource) }
            }
        }
    }
}

impl<O: Display, R: Display> Display for Reason<O, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Deadlock(deadlock) => deadlock.fmt(f),
            Self::Wounded { by, resource } => {
                write!(f, "wounded by the older {}, which wants {}", Quoted(by), Quoted(resource))
            }
            Self::Died { behind, resource } => {
                write!(f, "may not wait for {} behind the older {}", Quoted(resource), Quoted(behind))
            }
            Self::Busy { behind, resource } => {
                write!(f, "may not wait for {} behind {}", Quoted(resource), Quoted(behind))
            }
        }
    }
}

impl<O: Display + fmt::Debug, R: Display + fmt::Debug> std::error::Error for Reason<O, R> {}
