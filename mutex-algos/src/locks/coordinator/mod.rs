//! What the leader keeps around a coordinated algorithm, so that one node's failure costs only its own names.
//!
//! The algorithm knows who holds each name. This layer knows the reverse: the names of each member and each
//! client (`account.rs`). When a node is gone, it frees just those. When a node reports again, its names stay
//! its own until the report is complete, and then those that it didn't mention are freed. Meanwhile all the
//! others are served as before. It also passes on what holders announce (`subscriptions.rs`).
//!
//! A new coordinator knows nothing. It grants once every node that may have a lease has reported or is gone.

mod account;
mod subscriptions;

use std::collections::{BTreeMap, BTreeSet};

use entente_core::{NodeId, SessionEvent, View};

use self::account::{Account, Stage};
use self::subscriptions::Subscriptions;
use super::contention::Watchers;
use super::recovery::{SLICE, SLICE_PAUSE};
use super::table::Table;
use super::{Cx, Held, MAX_CLIENT_TICKETS, Message, Timer};
use crate::{Algorithm, Mode, Name};

/// How many of a node's names are freed at once, in the step that finds them stale. Thousands of nodes may go
/// in one step, so it is less than a slice.
const FREED_AT_ONCE: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Coordinator {
    accounts: BTreeMap<NodeId, Account>,
    /// The nodes that may hold locks from an earlier coordinator, and have yet to say which.
    awaited: BTreeSet<NodeId>,
    /// Whether views have said which clients are among those.
    knows_sessions: bool,
    /// The nodes with stale names that are being freed.
    purging: BTreeSet<NodeId>,
    subscriptions: Subscriptions,
    /// Each is a node that has the name in its account.
    watchers: Watchers,
}

impl Coordinator {
    pub(super) fn new(view: &View) -> Self {
        Self {
            accounts: view.ids().map(|id| (id, Account::default())).collect(),
            awaited: view.ids().collect(),
            knows_sessions: false,
            purging: BTreeSet::new(),
            subscriptions: Subscriptions::default(),
            watchers: Watchers::default(),
        }
    }

    pub(super) fn is_granting(&self) -> bool {
        self.knows_sessions && self.awaited.is_empty()
    }

    pub(super) fn has_reported(&self, node: NodeId) -> bool {
        self.accounts.get(&node).is_some_and(|it| matches!(it.stage, Stage::Reported(_) | Stage::Ready))
    }

    /// Handles a message if it is for the coordinator, and hands it back if not.
    #[inline]
    pub(super) fn on_message<A: Algorithm>(
        &mut self,
        from: NodeId,
        message: Message<A::Message>,
        table: &mut Table<A>,
        cx: &mut Cx<'_, A>,
    ) -> Option<Message<A::Message>> {
        let account = self.accounts.get_mut(&from)?;
        let stage = if table.is_exhausted() { Stage::Gone } else { account.stage };
        match (message, stage) {
            (Message::Algorithm(name, time, message), Stage::Ready) => {
                table.observe_as_coordinator(time);
                table.clock.tick();
                table.step(&name, Message::Answer, cx, |it, step| it.on_message(from, message, step));
                self.watchers.tell(&name, || table.algorithm.has_waiters(&name), cx);
                let claims = table.algorithm.claims(from, &name);
                if claims > 0 {
                    account.set(name, claims);
                } else {
                    // A node retracts before it releases, but nothing else would if it failed to.
                    self.subscriptions.unpublish_of(from, &name, cx);
                    self.watchers.remove(&name, from);
                    account.remove(&name);
                }
            }
            (Message::Algorithm(..), _) => {}
            (Message::Reporting(report), stage) if stage != Stage::Gone => {
                self.forget(from, Stage::Reporting(report), table);
            }
            (Message::Report(holds), Stage::Reporting(_)) => self.on_report(from, holds, table, cx),
            (Message::Reported, Stage::Reporting(report)) => {
                account.stage = Stage::Reported(report);
                self.purge(from, FREED_AT_ONCE, table, cx);
            }
            (Message::Inquire(query), Stage::Ready) => {
                let ahead = table.algorithm.ahead(&query.name).into_iter().filter(|node| *node != from);
                ahead.for_each(|node| cx.send(node, Message::Query(query.clone())));
            }
            (Message::Publish(name, it), Stage::Ready)
                if it.node == from && account.note_announcement(&name, &it.text) =>
            {
                table.observe_token(it.token);
                self.subscriptions.publish(&name, it, cx);
            }
            (Message::Unpublish(name, token), _) => {
                // The node may keep the name in its cache, but the text no longer counts against it.
                if self.subscriptions.unpublish(&name, token, cx) {
                    account.note_announcement(&name, "");
                }
            }
            (Message::Subscribe(name, ticket), Stage::Ready) => {
                account.subscribe(name.clone());
                self.subscriptions.subscribe(from, name, ticket, cx);
            }
            (Message::Unsubscribe(name), Stage::Ready) => {
                account.unsubscribe(&name);
                self.subscriptions.unsubscribe(from, &name);
            }
            (Message::Sync(name, ticket), Stage::Ready) => {
                cx.send(from, Message::Synced(ticket, self.subscriptions.place(&name)));
            }
            (Message::WatchWaiters(name, round), Stage::Ready) if account.has(&name) => {
                self.watchers.insert(name.clone(), from, round);
                self.watchers.tell(&name, || table.algorithm.has_waiters(&name), cx);
            }
            (Message::UnwatchWaiters(name), _) => self.watchers.remove(&name, from),
            (other, _) => return Some(other),
        }
        if from.is_client()
            && let Some(account) = self.accounts.get_mut(&from).filter(|it| it.is_over_limits())
        {
            // A client refuses such requests itself. One that doesn't is no longer heard, so its session expires.
            account.stage = Stage::Unreported;
        }
        None
    }

    fn on_report<A: Algorithm>(
        &mut self,
        from: NodeId,
        holds: Vec<Held>,
        table: &mut Table<A>,
        cx: &mut Cx<'_, A>,
    ) {
        let is_inherited = self.awaited.contains(&from);
        let Some(account) = self.accounts.get_mut(&from) else { return };
        for Held { name, modes, announcement } in holds {
            if from.is_client() && (modes.len() > MAX_CLIENT_TICKETS || account.is_over_limits()) {
                account.stage = Stage::Unreported;
                return;
            }
            // Any other name may have been granted to another node by now.
            if !(account.take_stale(&name) || is_inherited) {
                continue;
            }
            amend(from, &name, &modes, &mut self.watchers, table, cx);
            account.set(name.clone(), modes.len().max(1));
            match announcement.filter(|it| it.node == from && account.note_announcement(&name, &it.text)) {
                Some(announcement) => self.subscriptions.publish(&name, announcement, cx),
                None => self.subscriptions.unpublish_of(from, &name, cx),
            }
        }
    }

    /// Takes all that is known of a node for stale, because it is reporting again or is gone.
    fn forget<A: Algorithm>(&mut self, node: NodeId, stage: Stage, table: &mut Table<A>) {
        let Some(account) = self.accounts.get_mut(&node) else { return };
        if account.has_names() {
            table.step_over_allowance();
        }
        self.subscriptions.forget(node, account.begin_anew(stage));
        self.purging.remove(&node);
    }

    pub(super) fn on_gap<A: Algorithm>(&mut self, node: NodeId, cx: &mut Cx<'_, A>) {
        if let Some(account) = self.accounts.get_mut(&node).filter(|it| it.stage != Stage::Gone) {
            account.stage = Stage::Unreported;
            self.purging.remove(&node);
            cx.send(node, Message::ReportAgain);
        }
    }

    pub(super) fn on_session<A: Algorithm>(
        &mut self,
        event: SessionEvent,
        table: &mut Table<A>,
        cx: &mut Cx<'_, A>,
    ) {
        match event {
            SessionEvent::Inherited(clients) => {
                clients.iter().for_each(|client| self.open(*client));
                self.awaited.extend(clients);
                self.knows_sessions = true;
                self.grant_if_recovered(cx);
            }
            SessionEvent::Opened(client) => self.open(client),
            SessionEvent::Ended(client) if client.is_client() => self.close(client, Stage::Gone, table, cx),
            SessionEvent::Ended(member) => self.close(member, Stage::Unreported, table, cx),
            _ => {}
        }
    }

    pub(super) fn change_view<A: Algorithm>(
        &mut self,
        before: &View,
        view: &View,
        table: &mut Table<A>,
        cx: &mut Cx<'_, A>,
    ) {
        let was_exhausted = table.is_exhausted();
        table.begin_epoch(view.epoch());
        if was_exhausted {
            // While it was out of tokens it dropped every message, so each node must report again.
            self.accounts.keys().copied().collect::<Vec<_>>().into_iter().for_each(|it| self.on_gap(it, cx));
        }
        for member in before.members().iter().filter(|member| !view.contains(**member)) {
            self.close(member.id, Stage::Gone, table, cx);
        }
        view.members().iter().filter(|member| !before.contains(**member)).for_each(|it| self.open(it.id));
        self.purge_slice(table, cx);
    }

    /// Begins to expect a report. The names that an earlier incarnation or session left stay stale.
    fn open(&mut self, node: NodeId) {
        self.accounts.entry(node).or_default().stage = Stage::Unreported;
    }

    /// Frees all the names of a node whose guards have ended.
    fn close<A: Algorithm>(&mut self, node: NodeId, stage: Stage, table: &mut Table<A>, cx: &mut Cx<'_, A>) {
        self.forget(node, stage, table);
        self.purge(node, FREED_AT_ONCE, table, cx);
    }

    /// Shares one slice among the nodes whose names are being freed.
    pub(super) fn purge_slice<A: Algorithm>(&mut self, table: &mut Table<A>, cx: &mut Cx<'_, A>) {
        let nodes: Vec<_> = self.purging.iter().copied().take(SLICE / FREED_AT_ONCE).collect();
        nodes.iter().for_each(|node| self.purge(*node, SLICE / nodes.len(), table, cx));
        if !self.purging.is_empty() && !table.is_exhausted() {
            cx.set_timer(Timer::Purge, SLICE_PAUSE);
        }
    }

    /// Frees up to `most` of a node's stale names. When none is left, the table is right about that node.
    fn purge<A: Algorithm>(&mut self, node: NodeId, most: usize, table: &mut Table<A>, cx: &mut Cx<'_, A>) {
        let Some(account) = self.accounts.get_mut(&node) else { return };
        let most = if table.is_exhausted() { 0 } else { most };
        for name in std::iter::from_fn(|| account.pop_stale()).take(most) {
            self.subscriptions.unpublish_of(node, &name, cx);
            amend(node, &name, &[], &mut self.watchers, table, cx);
        }
        if account.has_stale() {
            if self.purging.insert(node) {
                cx.set_timer(Timer::Purge, SLICE_PAUSE);
            }
            return;
        }
        self.purging.remove(&node);
        if account.stage == Stage::Gone {
            self.accounts.remove(&node);
        }
        if self.awaited.remove(&node) {
            self.grant_if_recovered(cx);
        } else if self.is_granting() {
            self.make_ready(node, cx);
        }
    }

    fn grant_if_recovered<A: Algorithm>(&mut self, cx: &mut Cx<'_, A>) {
        if self.is_granting() {
            self.accounts
                .keys()
                .copied()
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|it| self.make_ready(it, cx));
        }
    }

    /// Lets a node ask for names, if the table agrees with its report.
    fn make_ready<A: Algorithm>(&mut self, node: NodeId, cx: &mut Cx<'_, A>) {
        let Some(account) = self.accounts.get_mut(&node).filter(|it| !it.has_stale()) else { return };
        if let Stage::Reported(report) = account.stage {
            account.stage = Stage::Ready;
            if !node.is_client() {
                self.subscriptions.add_member(node, report, cx);
            }
            cx.send(node, Message::Ready(report));
        }
    }
}

/// Leaves a node with just these holds of a name and no wait for it, and grants the name to the next if it can.
fn amend<A: Algorithm>(
    node: NodeId,
    name: &Name,
    holds: &[(Mode, u32)],
    watchers: &mut Watchers,
    table: &mut Table<A>,
    cx: &mut Cx<'_, A>,
) {
    table.clock.tick();
    table.step(name, Message::Answer, cx, |algorithm, step| algorithm.amend(node, holds, step));
    watchers.remove(name, node);
    watchers.tell(name, || table.algorithm.has_waiters(name), cx);
}
