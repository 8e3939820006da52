//! Transactions across nodes.
//!
//! They run on a channel, a runner and logs of their own, so that they hold up no heartbeat, and they
//! know nothing of views, so that they need no majority.

use entente_txn::commit::{self, Coordinator, Outcome, Participant, Transaction};
use entente_txn::{Concurrency, Error, Store, TransactionId};

use crate::locks::owner::Owner;
use crate::node::Node;
use crate::node::builder::Builder;

/// Settings for transactions.
impl Builder {
    /// How transactions are kept apart: by two-phase locking unless set. Set the same on every node.
    pub fn concurrency(self, concurrency: Concurrency) -> Self {
        self.store(|store| store.concurrency(concurrency))
    }

    /// Sets up this node's store: its constraints, its timeout, its deadlock policy.
    pub fn store(self, configure: impl FnOnce(entente_txn::Builder) -> entente_txn::Builder) -> Self {
        self.coordinator(|coordinator| coordinator.store(configure))
    }

    /// Registers a database that this node's transactions can take in.
    pub fn participant(self, participant: impl Participant) -> Self {
        self.coordinator(|coordinator| coordinator.participant(participant))
    }

    /// Sets up this node's end of two-phase commit. Its patience is two leases unless set here, but from half
    /// a second to 8 seconds.
    pub fn coordinator(mut self, configure: impl FnOnce(commit::Builder) -> commit::Builder) -> Self {
        self.coordinator = configure(self.coordinator);
        self
    }
}

/// Transactions. Every node has a store, and a transaction can use any of them.
impl Node {
    /// Runs `body` in a transaction and commits it, on every node that it used or on none. After a conflict,
    /// such as a deadlock among keys, it runs `body` again. An error from `body` aborts it.
    ///
    /// ```
    /// use entente::{Node, Operations};
    ///
    /// let cluster = Node::local_cluster(3)?;
    /// cluster[0].transact(|txn| {
    ///     txn.on(2).put("accounts", "ann", "90")?;
    ///     txn.on(3).put("accounts", "bob", "110")
    /// })?;
    /// let ann = cluster[2].transact(|txn| txn.on(2).get("accounts", "ann"))?;
    /// assert_eq!(ann.as_deref(), Some(&b"90"[..]));
    /// # Ok::<(), entente::Error>(())
    /// ```
    pub fn transact<T>(&self, body: impl FnMut(&mut Transaction) -> Result<T, Error>) -> Result<T, Error> {
        self.try_transact(body)
    }

    /// [`transact`](Self::transact) for a `body` with an error type of your own.
    pub fn try_transact<T, E: From<Error>>(
        &self,
        body: impl FnMut(&mut Transaction) -> Result<T, E>,
    ) -> Result<T, E> {
        self.coordinator().try_transact(body)
    }

    /// [`transact`](Self::transact) as a future. Dropping it aborts, unless the commit has begun.
    ///
    /// Each try runs a clone of `body`, so it may borrow, but not mutably. That lets the future be `Send`.
    ///
    /// ```
    /// use entente::{Error, Node, Operations};
    ///
    /// async fn greet(node: &Node, name: &str) -> Result<(), Error> {
    ///     Ok(node.transact_async(async |txn| txn.on(1).put_async("guests", name, "hello").await).await?)
    /// }
    /// # fn spawn<T>(task: impl Future<Output = T> + Send + 'static) -> T { entente::block_on(task) }
    /// # let cluster = Node::local_cluster(1)?;
    /// # let node = cluster[0].clone();
    /// spawn(async move { greet(&node, "ann").await })?;
    /// # Ok::<(), Error>(())
    /// ```
    pub async fn transact_async<T>(
        &self,
        body: impl AsyncFnOnce(&mut Transaction) -> Result<T, Error> + Clone,
    ) -> Result<T, Error> {
        self.try_transact_async(body).await
    }

    /// [`try_transact`](Self::try_transact) as a future, like [`transact_async`](Self::transact_async).
    pub async fn try_transact_async<T, E: From<Error>>(
        &self,
        body: impl AsyncFnOnce(&mut Transaction) -> Result<T, E> + Clone,
    ) -> Result<T, E> {
        self.coordinator().try_transact_async(body).await
    }

    /// Begins a transaction that you commit, and retry, yourself.
    pub fn begin(&self) -> Transaction {
        self.coordinator().begin()
    }

    /// Asks how a transaction ended, whichever node began it. See [`Coordinator::outcome`].
    pub fn outcome(&self, id: TransactionId) -> Outcome {
        self.coordinator().outcome(id)
    }

    /// [`outcome`](Self::outcome) as a future.
    pub async fn outcome_async(&self, id: TransactionId) -> Outcome {
        self.coordinator().outcome_async(id).await
    }

    /// This node's own store. Transactions on it alone are quickest there, and serializable with the rest.
    pub fn store(&self) -> &Store {
        self.coordinator().store()
    }

    /// This node's end of two-phase commit, which lists what is in doubt or half done, and can force a decision.
    pub fn coordinator(&self) -> &Coordinator {
        &self.parts().coordinator
    }
}

/// Transactions that are part of an owner's work, so that a deadlock through its keys and its locks is found.
impl Owner {
    /// Like [`Node::transact`], for this owner.
    ///
    /// If a cycle runs through locks and keys, one of its owners gets [`Deadlock`](crate::Error::Deadlock) from
    /// the call in which it waits. `body` is not run again for that, since the owner must first let go of what it
    /// holds. It is never an owner whose commit has begun, unless the cycle has no other.
    ///
    /// ```
    /// use entente::{Error, Node, Operations};
    ///
    /// let cluster = Node::local_cluster(2)?;
    /// let job = cluster[0].owner().named("invoice 17");
    /// job.transact(|txn| {
    ///     let last = txn.on(2).get_for_update("numbers", "invoice")?;
    ///     let _printer = job.lock("printer")?;
    ///     txn.on(2).put("numbers", "invoice", last.map_or("1", |_| "2"))
    /// })?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn transact<T>(&self, body: impl FnMut(&mut Transaction) -> Result<T, Error>) -> Result<T, Error> {
        self.try_transact(body)
    }

    /// [`transact`](Self::transact) for a `body` with an error type of your own.
    pub fn try_transact<T, E: From<Error>>(
        &self,
        body: impl FnMut(&mut Transaction) -> Result<T, E>,
    ) -> Result<T, E> {
        self.node.parts().commit().try_transact(&self.handle(), body)
    }

    /// [`transact`](Self::transact) as a future, like [`Node::transact_async`].
    pub async fn transact_async<T>(
        &self,
        body: impl AsyncFnOnce(&mut Transaction) -> Result<T, Error> + Clone,
    ) -> Result<T, Error> {
        self.try_transact_async(body).await
    }

    /// [`try_transact`](Self::try_transact) as a future, like [`transact_async`](Self::transact_async).
    pub async fn try_transact_async<T, E: From<Error>>(
        &self,
        body: impl AsyncFnOnce(&mut Transaction) -> Result<T, E> + Clone,
    ) -> Result<T, E> {
        self.node.parts().commit().try_transact_async(&self.handle(), body).await
    }

    /// Like [`Node::begin`], for this owner.
    pub fn begin(&self) -> Transaction {
        self.node.parts().commit().begin(&self.handle())
    }
}
