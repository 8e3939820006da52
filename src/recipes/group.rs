//! Groups: who is there, and with what value. A member holds a random key of the topic that has the group's name.

use std::ops::Deref;
use std::time::Duration;

use crate::{Error, Guard, Holder, Node, Topic, TopicObserver, block_on};

/// The processes that have entered under one name, each with a value such as its address.
///
/// A member leaves when its [`Membership`] is dropped, or its node's lease ends. A failover takes nobody out. It
/// needs no store, and has up to [4,096](Topic::MAX_HOLDERS) members with values of [4 KiB](Topic::MAX_VALUE).
///
/// ```
/// # let cluster = entente::Node::local_cluster(3)?;
/// let first = cluster[0].group("web").enter("10.0.0.1:80")?;
/// let _second = cluster[1].group("web").enter("10.0.0.2:80")?;
/// assert_eq!(cluster[2].group("web").wait_for(2)?[0].value(), "10.0.0.1:80");
///
/// first.leave()?;
/// assert_eq!(cluster[2].group("web").members()?.len(), 1);
/// # Ok::<(), entente::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Group {
    node: Node,
    topic: Topic,
    timeout: Duration,
}

/// A place in a [`Group`]. It is a [`Guard`], and dropping it leaves the group.
///
/// Once it is [lost](Guard::lost) the others take this member for gone. To come back, enter again.
#[derive(Debug)]
#[must_use = "dropping it leaves the group"]
pub struct Membership {
    topic: Topic,
    /// It is dropped after `topic`, since a guard never blocks for its node to stop.
    guard: Guard,
}

impl Node {
    /// The group called `name`.
    pub fn group(&self, name: &str) -> Group {
        Group { node: self.clone(), topic: self.topic(name), timeout: Duration::MAX }
    }
}

impl Group {
    /// Makes each call give up after this long, or up to a second longer if the cluster doesn't answer. Unless it is
    /// set, [`enter`](Self::enter) and [`wait_for`](Self::wait_for) wait for ever, and the others for three leases.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { topic: self.topic.timeout(timeout), timeout, ..self }
    }

    /// Blocks until this process is a member, and every later listing on any node shows it with `value`.
    pub fn enter(&self, value: &str) -> Result<Membership, Error> {
        block_on(self.enter_async(value))
    }

    /// [`enter`](Self::enter) as a future.
    pub async fn enter_async(&self, value: &str) -> Result<Membership, Error> {
        let key = format!("{:016x}", self.node.runtime().random());
        Ok(Membership { guard: self.topic.hold_async(&key, value).await?, topic: self.topic.clone() })
    }

    /// Asks the cluster for the members. The oldest comes first.
    pub fn members(&self) -> Result<Vec<Holder>, Error> {
        self.topic.holders()
    }

    /// [`members`](Self::members) as a future.
    pub async fn members_async(&self) -> Result<Vec<Holder>, Error> {
        self.topic.holders_async().await
    }

    /// Follows the members and their values.
    pub fn observe(&self) -> Result<TopicObserver, Error> {
        self.topic.observe()
    }

    /// Blocks until there are at least `count` members, and returns them.
    pub fn wait_for(&self, count: usize) -> Result<Vec<Holder>, Error> {
        block_on(self.wait_for_async(count))
    }

    /// [`wait_for`](Self::wait_for) as a future.
    pub async fn wait_for_async(&self, count: usize) -> Result<Vec<Holder>, Error> {
        let name = self.topic.name();
        if count > Topic::MAX_HOLDERS {
            let limit = Topic::MAX_HOLDERS;
            return Err(Error::Invalid(format!("a group never has {count} members: the limit is {limit}")));
        }
        let mut observer = self.observe()?;
        let enough = async {
            loop {
                let members = observer.changed_async().await?;
                if members.len() >= count {
                    return Ok(members);
                }
            }
        };
        if let Some(members) = self.node.runtime().timeout(self.timeout, enough).await {
            return members;
        }
        // One last look, which also tells a small group from a cluster that doesn't answer.
        match self.topic.clone().timeout(Duration::ZERO).holders_async().await? {
            members if members.len() >= count => Ok(members),
            members => Err(Error::TooFewMembers { name: name.into(), found: members.len(), wanted: count }),
        }
    }
}

impl Membership {
    /// Its [key](Holder::key) in listings.
    pub fn key(&self) -> &str {
        self.guard.name().rsplit('/').next().unwrap_or_default()
    }

    /// Changes its value, and blocks until every later listing shows that. If the time runs out first, the value
    /// still changes once the cluster answers.
    pub fn set_value(&self, value: &str) -> Result<(), Error> {
        block_on(self.set_value_async(value))
    }

    /// [`set_value`](Self::set_value) as a future.
    pub async fn set_value_async(&self, value: &str) -> Result<(), Error> {
        self.topic.announce(&self.guard, value)?;
        self.topic.sync_async().await?;
        if self.guard.is_valid() { Ok(()) } else { Err(Error::Lost { name: self.guard.name().into() }) }
    }

    /// Leaves, as dropping does, and blocks until no later listing shows this member.
    pub fn leave(self) -> Result<(), Error> {
        block_on(self.leave_async())
    }

    /// [`leave`](Self::leave) as a future.
    pub async fn leave_async(self) -> Result<(), Error> {
        self.guard.release();
        self.topic.sync_async().await
    }
}

impl Deref for Membership {
    type Target = Guard;

    fn deref(&self) -> &Guard {
        &self.guard
    }
}
