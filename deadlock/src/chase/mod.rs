//! Deadlock across nodes: the edge chasing of Chandy, Misra and Haas, confirmed before anyone is aborted.
//!
//! 1. **Probe.** An owner that holds something and has to wait, the *initiator*, sends a probe to the owners
//!    that block it. Each of them that waits passes it on, once. If it comes back, there is a cycle.
//! 2. **Reduce.** The textbook's probe says no more than that, and with semaphores a cycle need not be a
//!    deadlock. So each node that passes a probe on also reports the edges that it saw to the initiator's
//!    node. That node reduces the graph to a *candidate*: a minimal set of waits that block each other.
//! 3. **Confirm.** Edges that were seen at different times may never have existed at once. So the victim's
//!    node asks every node of the candidate whether the very same waits and holds are still there. If each
//!    was there both before the question and after it, all were there at the moment when it was asked.
//! 4. **Abort.** All nodes rank owners alike, so all that find a candidate choose the same victim, whose
//!    node aborts it once. Candidates may overlap, so a node that confirms a wait also *pins* it: no other
//!    round of confirmation aborts that wait until this one is over. A victim ranks lowest in its candidate,
//!    so rounds never wait for each other in a cycle.
//!
//! **It guarantees** that a victim was deadlocked when its round of confirmation began, and that no other
//! wait of that deadlock has been aborted since. It does not notice a wait or a hold that its owner gives up
//! after the node has confirmed it. Once messages make a round trip within two [periods](Probes::period),
//! every deadlock of up to [`MAX_WAITS`] waits is broken.
//!
//! **It assumes** nothing of messages, which may be lost, repeated or late, and keeps nothing on disk.
//!
//! **It costs** nothing for a wait whose owner holds nothing. For others, each wait that the probe reaches
//! costs one message per other member if it is [`anywhere`](Waiter::anywhere) (and under a
//! [coordinator](Request::Coordinated), one per other node that blocks it), or up to two per blocker
//! that has a [home](Host::home), plus a report from each node that sees an edge. A candidate on K nodes
//! costs up to 3(K−1) + 2 more. A cycle of two between two nodes is broken within five message delays, with
//! no timer. A wait that lasts probes again each period, which makes up for lost messages.
//!
//! **To use it**, implement [`Host`] for the lock manager of a node. Then run [`EdgeChasing`] as a protocol
//! of its own, or make your protocol a [`Parent`].

mod confirm;
mod host;
mod message;
mod probe;
mod protocol;
mod reduction;
mod state;
#[cfg(all(test, not(entente_loom)))]
mod tests;

pub use self::host::{Blocker, Host, Verdict, Waiter};
pub use self::message::Message;
pub use self::protocol::{EdgeChasing, Parent, Request, Tick};
pub use self::state::Probes;

/// The most waits that one probe collects. Probes go breadth first, so near cycles are found first.
pub const MAX_WAITS: usize = 1024;
/// The most edges that one probe collects.
const MAX_EDGES: usize = 16 * MAX_WAITS;
/// The most entries in each table that the messages of peers can fill. A message that finds the table full
/// is dropped, and a later probe makes up for it.
const MAX_ENTRIES: usize = 1 << 16;
