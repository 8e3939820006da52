//! Winning an election, by priority.
//!
//! The post is a lock, whose holder announces its value. A queue alone can't keep to priorities: after a failover it
//! is built again from nothing, and the first request to arrive would win. So a candidate with a priority shows that
//! in a topic, which outlasts failovers. Whoever gets the lock looks there first, and lets go if a higher one waits.

use std::ops::Deref;
use std::pin::pin;
use std::time::Duration;

use entente_core::Time;
use entente_core::wait::block_on;
use futures_util::future::{Either, select};
use parking_lot::Mutex;

use super::acquire::LockRequest;
use super::elections::Election;
use super::guard::Guard;
use super::holder::{Holder, TopicObserver};
use super::kind::LockKind;
use super::topic::{Topic, check_value, within};
use crate::error::Error;
use crate::node::Node;

/// A won [`Election`]. It is a [`Guard`], and dropping it resigns.
#[derive(Debug)]
#[must_use = "dropping a term resigns"]
pub struct Term {
    guard: Guard,
    priority: u8,
    /// It is set when the holder first asks whether it is outranked.
    rivals: Mutex<Option<TopicObserver>>,
    /// Its handle doesn't keep the node running, since dropping that could block.
    candidates: Topic,
}

impl Term {
    /// Hands the post to the next who campaigns, as dropping does.
    pub fn resign(self) {}

    /// Whether a candidate with a higher [priority](Election::priority) waits, as far as this node has heard. A client
    /// begins to hear of them at the first call, which takes a round trip.
    pub fn is_outranked(&self) -> bool {
        // The mutex isn't held during a turn, which ends by waking callers who may ask this same term.
        let kept = self.rivals.lock().take();
        let mut rivals = kept.or_else(|| self.candidates.observe().ok());
        rivals.take_if(TopicObserver::is_refused);
        let waiting = rivals.as_ref().and_then(|rivals| rivals.holders().ok());
        let _replaced = std::mem::replace(&mut *self.rivals.lock(), rivals);
        self.guard.is_valid() && waiting.is_some_and(|waiting| outranks(&waiting, self.priority))
    }

    /// Blocks until it [is outranked](Self::is_outranked) or is lost: either way it is time to resign.
    pub fn outranked(&self) {
        block_on(self.outranked_async());
    }

    /// [`outranked`](Self::outranked) as a future. It doesn't borrow the term.
    pub fn outranked_async(&self) -> impl Future<Output = ()> + Send + use<> {
        let (candidates, priority, lost) = (self.candidates.clone(), self.priority, self.guard.lost());
        let outranked = async move {
            // A client is refused while its session is full.
            while async { until_outranked_is(true, priority, &mut candidates.observe()?).await }
                .await
                .is_err()
            {
                candidates.node().runtime().sleep(candidates.node().lease()).await;
            }
        };
        async { _ = select(pin!(outranked), lost).await }
    }
}

impl Deref for Term {
    type Target = Guard;

    fn deref(&self) -> &Guard {
        &self.guard
    }
}

fn outranks(waiting: &[Holder], priority: u8) -> bool {
    waiting.iter().any(|rival| rival.value().parse().is_ok_and(|theirs: u8| theirs > priority))
}

async fn until_outranked_is(wanted: bool, priority: u8, rivals: &mut TopicObserver) -> Result<(), Error> {
    while outranks(&rivals.changed_async().await?, priority) != wanted {}
    Ok(())
}

/// One call that campaigns.
struct Campaign {
    /// It is taken only by `drop`.
    node: Option<Node>,
    name: String,
    priority: u8,
    /// When it gives up.
    deadline: Option<Time>,
    /// Its handle doesn't keep the node running.
    candidates: Topic,
}

pub(super) async fn campaign(
    election: Election,
    value: String,
    timeout: Option<Duration>,
) -> Result<Term, Error> {
    let Election { node, name, priority } = election;
    let candidates = Topic::new(&node.weak_clone(), LockKind::Candidate, &name);
    let deadline = timeout.map(|timeout| node.runtime().now() + timeout);
    let campaign = Campaign { node: Some(node), name, priority, deadline, candidates };
    check_value(&value)?;
    within(campaign.node(), timeout.unwrap_or(Duration::MAX), campaign.run(&value)).await
}

impl Campaign {
    fn node(&self) -> &Node {
        self.node.as_ref().expect("it is taken only by `drop`")
    }

    fn time_left(&self) -> Option<Duration> {
        self.deadline.map(|deadline| deadline - self.node().runtime().now())
    }

    async fn run(&self, value: &str) -> Result<Term, Error> {
        if self.priority == 0 {
            return self.win(value).await;
        }
        loop {
            let key = format!("{:016x}", self.node().runtime().random());
            let candidacy = self.candidates.hold_async(&key, &self.priority.to_string()).await?;
            // A wait for the lock outlasts this node's lease. Its place among the candidates must be taken again.
            if let Either::Right((won, _)) = select(candidacy.lost(), pin!(self.win(value))).await {
                return won;
            }
        }
    }

    async fn win(&self, value: &str) -> Result<Term, Error> {
        let Self { name, priority, candidates, .. } = self;
        loop {
            let request = LockRequest::new(self.node(), LockKind::Election, name);
            let guard = request.with(|it| it.timeout = self.time_left()).await?;
            let mut rivals = candidates.observe()?;
            if outranks(&rivals.changed_async().await?, *priority) {
                guard.release();
                let gone = until_outranked_is(false, *priority, &mut rivals);
                match self.node().runtime().timeout(self.time_left().unwrap_or(Duration::MAX), gone).await {
                    Some(gone) => gone?,
                    // The round trip fails if what this node knows of the candidates is old.
                    None => {
                        return candidates.sync_async().await.and(Err(Error::Timeout { name: name.clone() }));
                    }
                }
            } else if guard.is_valid() {
                guard.announce(value)?;
                let (priority, candidates) = (*priority, candidates.clone());
                return Ok(Term { guard, priority, candidates, rivals: Mutex::default() });
            }
        }
    }
}

impl Drop for Campaign {
    fn drop(&mut self) {
        self.node.take().into_iter().for_each(Node::drop_without_waiting);
    }
}
