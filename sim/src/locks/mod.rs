//! Locks and leaders in the simulator: the conformance suite for mutual exclusion algorithms and elections.

mod checker;
mod clients;
mod harness;
mod scenarios;
mod suite;

use entente_election::views::{self, Views};
use entente_mutex_algos::{Locks, locks};

pub use self::checker::{Checker, Tally};
pub use self::clients::Clients;
pub use self::suite::{Order, Passed, Suite};

/// Locks granted by the algorithm `A`, in views whose leader the election `E` picks.
pub type Stack<E, A> = Views<E, Locks<A>>;
/// What a [`Stack`] is asked.
pub type Request = views::Request<locks::Request>;
/// What a [`Stack`] tells its user.
pub type Event = views::Event<locks::Event>;
