//! A proxy that is started when it is first needed. Until then it has no task, timer or link.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use entente_core::runtime::Handle;
use entente_core::wait::After;
use entente_core::{Environment, Member, NodeId, Runner, Settings, Storage, Time, Transport};
use entente_txn::{Error, TransactionId};
use parking_lot::Mutex;

use super::chooser::Chooser;
use super::proxy::{Proxy, Request};
use super::serving::NO_BACKUP;
use super::wire::Call;
use crate::host::{PendingResponse, ReplicaHost, why_stopped};
use crate::limits::Tuning;
use crate::protocol::RequestId;
use crate::queue::ToQueue;
use crate::status::Status;

pub(crate) struct Remote {
    me: Member,
    runtime: Handle,
    transport: Arc<dyn Transport>,
    /// The proxy keeps no records, so this may be anything that doesn't block.
    storage: Arc<dyn Storage>,
    settings: Settings,
    tuning: Tuning,
    /// The voters, and the version of their roster. It is locked while the proxy starts, so no change is missed.
    voters: Mutex<Option<(u64, BTreeSet<NodeId>)>>,
    /// It is an error if the proxy could not start, or was stopped before it did.
    runner: OnceLock<Result<Runner<Proxy, ReplicaHost>, Error>>,
    snapshots: AtomicU64,
}

impl Remote {
    pub(crate) fn new(
        me: Member,
        runtime: Handle,
        (transport, storage): (Arc<dyn Transport>, Arc<dyn Storage>),
        settings: Settings,
        tuning: Tuning,
    ) -> Self {
        let (voters, runner, snapshots) = Default::default();
        Self { me, runtime, transport, storage, settings, tuning, voters, runner, snapshots }
    }

    fn started(&self) -> Option<&Runner<Proxy, ReplicaHost>> {
        self.runner.get()?.as_ref().ok()
    }

    pub(crate) fn is_started(&self) -> bool {
        self.started().is_some()
    }

    fn start(&self) -> Result<&Runner<Proxy, ReplicaHost>, Error> {
        let runner = self.runner.get().unwrap_or_else(|| {
            let voters = self.voters.lock();
            self.runner.get_or_init(|| {
                let Self { me, runtime, transport, storage, settings, tuning, .. } = self;
                let mut chooser =
                    Chooser::new(me.id, me.incarnation.0, transport.peers().into_iter().collect());
                voters.iter().for_each(|(_, voters)| chooser.set_voters(voters.clone()));
                let environment = Environment::on(runtime.clone(), me.id, transport.clone(), storage)
                    .incarnation(me.incarnation)
                    .settings(settings.clone())
                    .own_thread()
                    .pooled();
                let proxy = Proxy::new(chooser, tuning.failover, tuning.timeout);
                Runner::start(proxy, ReplicaHost::new(runtime.clone()), environment).map_err(|error| {
                    Error::Unavailable(format!("the replicated store can't be reached: {error}"))
                })
            })
        });
        runner.as_ref().map_err(Error::clone)
    }

    /// Makes a call, whether or not the future is polled. Its timeout counts from `since`, or else from now.
    pub(crate) fn call(&self, call: Call, since: Option<Time>, watch: Option<Weak<()>>) -> PendingResponse {
        let decides = if let Call::Submit(command) = &call { command.decides() } else { None };
        self.request(decides, |id, now| Request::Call(id, call, since.unwrap_or(now), watch))
    }

    pub(crate) fn queue(&self, message: ToQueue) -> PendingResponse {
        self.request(None, |id, _| Request::Queue(id, message))
    }

    fn request(
        &self,
        decides: Option<TransactionId>,
        request: impl FnOnce(RequestId, Time) -> Request,
    ) -> PendingResponse {
        match self.start() {
            Ok(runner) => runner.turn(|turn| {
                let (host, after) = turn.host_and_after();
                let (id, response) = host.register(decides, after);
                turn.request(request(id, turn.now()));
                response
            }),
            Err(error) => {
                let (reply, response) = entente_core::wait::oneshot();
                drop(reply.send(Err(error), &mut After::new()));
                response
            }
        }
    }

    /// A number for a transaction's snapshot. A later transaction gets a higher one.
    pub(super) fn next_snapshot(&self) -> u64 {
        self.snapshots.fetch_add(1, Ordering::Relaxed)
    }

    pub(super) fn release(&self, snapshot: u64) {
        self.started().into_iter().for_each(|runner| runner.request(Request::Release(snapshot)));
    }

    pub(crate) fn check_right_to_back_up(&self) -> Result<(), Error> {
        if self.me.id.may_operate() { Ok(()) } else { Err(Error::Invalid(NO_BACKUP.into())) }
    }

    /// Says who the voters are, unless a later roster is known. A voter starts its proxy at once, since other
    /// proxies must be told that it has no copy.
    pub(crate) fn set_voters(&self, version: u64, voters: BTreeSet<NodeId>) {
        let mut known = self.voters.lock();
        if voters.is_empty() || known.as_ref().is_some_and(|(known, _)| *known > version) {
            return;
        }
        *known = Some((version, voters.clone()));
        drop(known);
        let runner = if voters.contains(&self.me.id) { self.start().ok() } else { self.started() };
        runner.into_iter().for_each(|runner| runner.request(Request::SetVoters(voters.clone())));
    }

    pub(crate) fn set_refusals(&self, text: Option<String>) {
        self.started().into_iter().for_each(|runner| runner.request(Request::SetRefusals(text.clone())));
    }

    /// What the gateway last said. It asks again, for the next time.
    pub(crate) fn status(&self) -> Result<Status, Error> {
        self.start()?.turn(|turn| {
            turn.request(Request::Probe);
            turn.host().stopped.clone().map_or_else(|| turn.protocol().status(), Err)
        })
    }

    /// Like [`status`](Self::status), but it asks nobody, and is `None` unless a voter's copy has been used.
    pub(crate) fn status_if_used(&self) -> Option<Status> {
        self.started()?.turn(|turn| {
            let is_in_use = turn.is_running() && turn.protocol().has_found_store;
            is_in_use.then(|| turn.protocol().status().ok()).flatten()
        })
    }

    pub(crate) fn halt(&self) {
        self.runner.get_or_init(|| Err(why_stopped(None, &self.runtime))).iter().for_each(Runner::halt);
    }

    /// Waits until the proxy's tasks have ended, once it has been halted.
    pub(crate) async fn stopped(&self) {
        if let Some(runner) = self.started() {
            runner.stopped().await;
        }
    }
}
