//! One node's Raft, with the executor, storage and network that it runs on.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use entente_core::{Member, NodeId, Time};
use openraft::async_runtime::WatchReceiver;
use openraft::{Config, SnapshotPolicy};
use parking_lot::MutexGuard;

use super::compaction::Compaction;
use super::log::Log;
use super::machine::{Applied, Raft, StateMachine};
use super::network::Network;
use super::recovery::Recovery;
use super::rpc::{Call, CallId, Return, Rpc};
use super::server::Server;
use super::types::{Identity, LogId, Membership, Metrics, Snapshot, SnapshotMeta, StoredMembership, Vote};
use crate::executor::Executor;
use crate::limits::Tuning;
use crate::state::State;

/// A leader, and the term in which it leads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Leadership {
    pub(crate) node: NodeId,
    pub(crate) term: u64,
}

/// An append that a leader sent to this node.
#[derive(Clone, Copy)]
pub(crate) struct Contact {
    pub(crate) from: NodeId,
    pub(crate) at: Time,
    /// Whether the leader said that it has a majority and takes proposals.
    pub(crate) serving: bool,
}

pub(crate) struct Consensus {
    pub(crate) me: Identity,
    pub(crate) tuning: Tuning,
    pub(crate) network: Network,
    /// The latest append that was meant for this node's identity.
    pub(crate) contact: Option<Contact>,
    executor: Executor,
    raft: Raft,
    machine: StateMachine,
    server: Server,
    compaction: Compaction,
    /// The latest term in which this node has handed the lead to another.
    resigned: Option<u64>,
}

/// A follower starts an election once the leader's lease and then its own election timeout have passed. The
/// lease is as long as the longest election timeout, so that is set to half of the failover time.
fn config(tuning: &Tuning) -> Config {
    let failover = tuning.failover.as_millis() as u64;
    Config {
        cluster_name: "entente".into(),
        heartbeat_interval: failover / 10,
        election_timeout_min: failover / 4,
        election_timeout_max: failover / 2,
        enable_pre_vote: Some(true),
        // A leader that can send but not receive would otherwise keep the others from replacing it.
        quorum_loss_probe_interval: Some(failover),
        // A leader that restarts would otherwise start an election with no pre-vote, and depose its successor.
        enable_leader_restore: Some(false),
        // A follower that denies an entry that it acknowledged is sent it again, with a warning, as a new leader would
        // do. Otherwise the leader would go on counting that copy, and in a debug build would stop.
        allow_log_reversion: Some(true),
        // Entries vary too much in size for a count of them to say when to compact.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: tuning.spare_entries,
        ..Config::default()
    }
}

impl Consensus {
    /// Starts Raft from what was on the disk, and replays the committed entries. `was_restored` says that the
    /// node's fencing tokens are those of a restored cluster.
    pub(crate) fn start(
        member: Member,
        mut recovery: Recovery,
        was_restored: bool,
        tuning: Tuning,
        now: Time,
    ) -> Result<Self, String> {
        recovery.check()?;
        let random = member.incarnation.0;
        let me = recovery.identity().unwrap_or(Identity { node: member.id, disk: random.max(1) });
        let (machine, network) =
            (StateMachine::new(recovery, me, tuning), Network::new(CallId(random), tuning));
        machine.applied().check_origin(was_restored);
        let config = Arc::new(config(&tuning).validate().map_err(|error| error.to_string())?);

        let (mut executor, built) = (Executor::default(), Arc::new(OnceLock::new()));
        executor.seed(random);
        let building = Raft::new(me, config, network.clone(), machine.log.clone(), machine.clone());
        executor.spawn({
            let built = built.clone();
            async move { drop(built.set(building.await.map_err(|error| error.to_string()))) }
        });
        executor.run(now)?;
        let raft = built.get().ok_or("its log can't be replayed")?.clone()?;
        machine.start_slicing();
        let server = Server::new(raft.clone(), machine.log.clone());
        let compaction = Compaction::default();
        Ok(Self {
            me,
            tuning,
            network,
            contact: None,
            executor,
            raft,
            machine,
            server,
            compaction,
            resigned: None,
        })
    }

    pub(crate) fn log(&self) -> &Log {
        &self.machine.log
    }

    pub(crate) fn applied(&self) -> MutexGuard<'_, Applied> {
        self.machine.applied()
    }

    /// Looks at what openraft last reported of itself.
    pub(crate) fn metrics<R>(&self, look: impl FnOnce(&Metrics) -> R) -> R {
        look(&self.raft.metrics().borrow_watched())
    }

    /// Starts a task that uses Raft. It first runs in the next call of [`run`](Self::run).
    pub(crate) fn spawn<F: Future<Output = ()> + Send + 'static>(&self, task: impl FnOnce(Raft) -> F) {
        self.executor.spawn(task(self.raft.clone()));
    }

    /// Runs the tasks until all of them wait. An error says why Raft has stopped for good.
    pub(crate) fn run(&mut self, now: Time) -> Result<(), String> {
        self.executor.run(now)?;
        let mut compaction = std::mem::take(&mut self.compaction);
        if compaction.advance(self, now) {
            self.executor.run(now)?;
        }
        self.compaction = compaction;
        self.metrics(|metrics| metrics.running_state.as_ref().copied().map_err(ToString::to_string))
    }

    /// When [`run`](Self::run) must next be called, since a task's sleep ends.
    pub(crate) fn deadline(&self) -> Option<Time> {
        self.executor.deadline()
    }

    /// Takes another failover time. openraft's timeouts can't be changed, so its clock is sped up or slowed down.
    pub(crate) fn retune(&mut self, tuning: Tuning, now: Time) {
        self.executor.set_rate(self.log().tuning.failover, tuning.failover, now);
        self.tuning = tuning;
    }

    /// When a majority last acknowledged this node as its leader.
    pub(crate) fn majority_acknowledged(&self, now: Time) -> Option<Time> {
        self.metrics(|metrics| metrics.last_quorum_acked).map(|at| self.executor.time_of(*at, now))
    }

    /// How many tasks have not ended.
    #[cfg(test)]
    pub(crate) fn tasks(&self) -> usize {
        self.executor.tasks()
    }

    /// The leader, as far as this node knows, unless it is silent or is this node and has resigned.
    ///
    /// It may have lost its majority. openraft then still calls it the leader, but it takes no proposal and
    /// serves no read.
    pub(crate) fn leader(&self) -> Option<Leadership> {
        let (leader, term) = self.metrics(|metrics| Some((metrics.current_leader?, metrics.current_term)))?;
        // openraft reports a later term only once its vote is synced, which on a hung disk is never.
        let leads_here = || self.resigned != Some(term) && self.log().term() == Some(term);
        let is_there = if leader == self.me { leads_here() } else { self.network.hears(leader.node) };
        is_there.then_some(Leadership { node: leader.node, term })
    }

    /// The term in which this node leads, if it does.
    pub(crate) fn term_as_leader(&self) -> Option<u64> {
        self.leader().filter(|leader| leader.node == self.me.node && self.raft.is_leader()).map(|it| it.term)
    }

    /// Notes that a message has come from a peer. If it was silent, entries are sent to it again at once.
    pub(crate) fn hear(&self, peer: NodeId, now: Time) {
        if !self.network.hear(peer, now) {
            return;
        }
        let its: Vec<_> = self.metrics(|metrics| {
            let followers = metrics.replication.iter().flat_map(|followers| followers.keys());
            followers.copied().filter(|follower| follower.node == peer).collect()
        });
        if !its.is_empty() {
            self.spawn(async move |raft| drop(raft.trigger().reset_backoff(its).await));
        }
    }

    pub(crate) fn on_rpc(&mut self, from: NodeId, rpc: Rpc, now: Time) {
        let (id, to, delivery, call) = match rpc {
            Rpc::Call { id, to, delivery, call } => (id, to, delivery, call),
            Rpc::Return(id, value) => return self.network.on_return(from, id, value),
        };
        if to == self.me
            && let Call::Append { serving, .. } = call
        {
            self.contact = Some(Contact { from, at: now, serving });
        }
        let (serving, network) =
            ((to == self.me).then(|| self.server.serve(from, call)), self.network.clone());
        match serving.flatten() {
            Some(serving) => {
                self.executor
                    .spawn(async move { network.send(from, Rpc::Return(id, serving.await), delivery) });
            }
            None => network.send(from, Rpc::Return(id, Return::Refused), delivery),
        }
    }

    /// Gives up on silent peers. It is called once a heartbeat.
    pub(crate) fn tick(&mut self, now: Time) {
        self.network.tick(self.tuning.failover, now);
        self.server.retain_transfers(|peer| self.network.hears(peer));
    }

    /// Fails what is being sent to the followers that lack the entry at `index`, and ends their pauses. openraft
    /// then no longer keeps the log for them.
    pub(super) fn give_up_on_followers_before(&self, index: Option<u64>) {
        let behind = self.followers_before(index);
        behind.iter().for_each(|follower| self.network.fail_appends(follower.node));
        self.spawn(async move |raft| drop(raft.trigger().reset_backoff(behind).await));
    }

    /// The followers that lack the entry at `index`, if this node leads.
    pub(super) fn followers_before(&self, index: Option<u64>) -> Vec<Identity> {
        self.metrics(|metrics| {
            let followers = metrics.replication.iter().flatten();
            followers.filter(|(_, matched)| matched.map(|it| it.index) < index).map(|(it, _)| *it).collect()
        })
    }

    /// Founds a group with these voters, and starts an election. The store begins with `restored`, or empty.
    pub(crate) fn found(&self, voters: BTreeSet<Identity>, restored: Option<State>) {
        let (me, restored) = (self.me, restored.map(|state| self.log().garbage.collect_on_drop(state)));
        self.spawn(async move |raft| {
            match restored {
                None => drop(raft.initialize(voters).await),
                // The data is installed as the snapshot of an earlier leader, whose identity no node can have.
                Some(state) => {
                    let term = raft.metrics().borrow_watched().current_term + 1;
                    let vote = Vote::new_committed(term, Identity { disk: 0, ..me });
                    let last = Some(LogId::new(vote.leader_id, 0));
                    let members =
                        StoredMembership::new(last, Membership::new_with_defaults(vec![voters], []));
                    let meta = SnapshotMeta { last_log_id: last, last_membership: members };
                    drop(
                        raft.install_full_snapshot(vote, Snapshot { meta, snapshot: Arc::new(state) }).await,
                    );
                }
            }
            drop(raft.trigger().elect(false).await);
        });
    }

    /// As the leader of `term`, asks `successor` to take over.
    ///
    /// openraft then sends no more heartbeats in this term. So if the successor fails to, the others hold an
    /// ordinary election.
    pub(crate) fn resign(&mut self, term: u64, successor: Identity) {
        self.resigned = Some(term);
        self.spawn(async move |raft| drop(raft.trigger().transfer_leader(successor).await));
    }

    /// Says whether this node may start elections. It votes in those of others regardless.
    pub(crate) fn allow_elections(&self, allowed: bool) {
        if self.raft.runtime_config().is_elect_enabled() != allowed {
            self.raft.runtime_config().elect(allowed);
        }
    }
}
