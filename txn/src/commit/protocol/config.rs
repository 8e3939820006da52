//! What the protocol is told at the start.

use std::collections::BTreeMap;
use std::time::Duration;

use entente_core::NodeId;

use crate::Concurrency;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::commit) struct Config {
    pub(in crate::commit) concurrency: Concurrency,
    /// How long a peer may be silent.
    pub(in crate::commit) patience: Duration,
    /// How long outcomes are remembered.
    pub(in crate::commit) retention: Duration,
    /// Whether there is a shared log of decisions.
    pub(in crate::commit) shared: bool,
    /// Whether this node's logs are gone when it stops.
    pub(in crate::commit) diskless: bool,
    /// The nodes to greet at the start. One that knew our last life would otherwise find out at the cost of
    /// its next transaction here.
    pub(in crate::commit) peers: Vec<NodeId>,
    /// The outside participants, and whether each commits in one phase.
    pub(in crate::commit) outside: BTreeMap<String, bool>,
    #[cfg(test)]
    pub(in crate::commit) flaw: Option<Flaw>,
}

/// A rule left out on purpose, to show that the tests would notice.
#[cfg(test)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::commit) enum Flaw {
    DecisionNotForced,
    EmptyLogPresumesAbort,
    RunningIsPresumedAborted,
    DoubtIsGuessed,
    ForgottenMeansAborted,
    ReadersLetGoEarly,
    DelegatesNotAsked,
    NoInquiry,
}

macro_rules! flawed {
    ($protocol:expr, $flaw:ident) => {{
        #[cfg(test)]
        let flawed = $protocol.config.flaw == Some($crate::commit::protocol::Flaw::$flaw);
        #[cfg(not(test))]
        let flawed = false;
        flawed
    }};
}
pub(super) use flawed;
