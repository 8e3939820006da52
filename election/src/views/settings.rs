//! The settings that belong to the cluster, and changing them while it serves.
//!
//! They are founded from a node's [`Config`](super::Config), are part of each view's configuration, and change as the
//! roster does. A node that was set up with others takes the cluster's.
//!
//! The service's settings change with a new tenure: every member is suspended, and resumes under the new ones.
//!
//! The lease changes in two views, since leases of the old length are still running after the first:
//!
//! 1. Voters give leases of the new length. Heartbeats keep up with the shorter of the two, and timeouts allow for the
//!    longer. Each member has stored the longer before it answered, so it waits that long after a restart.
//! 2. Once every lease of the old length is over, the view is settled, and the next one forgets that length.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use entente_core::{NodeId, Service, Settings, Time, View};
use serde::{Deserialize, Serialize};

use super::change::{Change, Declined};
use super::configuration::Configuration;
use super::interface::{Event, Timer};
use super::lease::Terms;
use super::message::Hello;
use super::state::{Cx, Views};
use crate::Election;

/// The lengths that a lease may be given.
pub const LEASES: RangeInclusive<Duration> = Duration::from_millis(20)..=Duration::from_secs(3600);
/// The lengths that are taken from a peer or a disk. A shorter one would leave no time between heartbeats, and sums of
/// a longer one could overflow.
pub(super) const SOUND_LEASES: RangeInclusive<Duration> =
    Duration::from_millis(1)..=Duration::from_secs(1 << 32);

/// The name under which the settings have the [election's](Election::name).
pub const ELECTION_SETTING: &str = "election algorithm";
const LEASE_SETTING: &str = "lease";
const PREEMPT_SETTING: &str = "pre-emption";

/// What every node of a cluster runs with.
// The order of the fields is a stored format.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ClusterSettings {
    pub(super) terms: Terms,
    /// The shortest and the longest lease that may be running. They differ only while the lease is being changed.
    pub(super) shortest: Duration,
    pub(super) longest: Duration,
    pub(super) preempt: bool,
    /// The election's name, and the settings of the service.
    pub(super) named: Settings,
}

impl ClusterSettings {
    pub(super) fn new(lease: Duration, preempt: bool, named: Settings) -> Self {
        Self { terms: Terms { lease, since: 0 }, shortest: lease, longest: lease, preempt, named }
    }

    /// The length of the leases that are given.
    pub fn lease(&self) -> Duration {
        self.terms.lease
    }

    /// The longest lease that may be running. It is above [`lease`](Self::lease) for a while after that was lowered.
    pub fn longest_lease(&self) -> Duration {
        self.longest
    }

    /// Whether a node takes over from a working leader that it outranks.
    pub fn preempts(&self) -> bool {
        self.preempt
    }

    /// The [election's name](ELECTION_SETTING), and the settings of the service.
    pub fn named(&self) -> &Settings {
        &self.named
    }

    /// Whether leases of another length may still be running.
    pub fn is_changing(&self) -> bool {
        self.shortest != self.longest
    }

    pub(super) fn is_sound(&self) -> bool {
        let lengths = [self.shortest, self.lease(), self.longest];
        lengths.is_sorted() && lengths.iter().all(|length| SOUND_LEASES.contains(length))
    }

    /// The settings with no lease but the present one running.
    pub(super) fn settled(&self) -> Self {
        Self { shortest: self.lease(), longest: self.lease(), ..self.clone() }
    }

    /// Every setting as a text.
    pub fn describe(&self) -> Settings {
        let named = self.named.clone().with(PREEMPT_SETTING, self.preempt);
        named.with(LEASE_SETTING, format_args!("{:?}", self.lease()))
    }

    /// These settings, with each that `texts` has in place of their own. A views log before format 3 has them only as
    /// texts, in the form of [`describe`](Self::describe).
    pub(super) fn overridden_by(&self, texts: &Settings) -> Self {
        let lease = texts.get(LEASE_SETTING).and_then(parse_lease).unwrap_or(self.lease());
        let preempt = texts.get(PREEMPT_SETTING).and_then(|it| it.parse().ok()).unwrap_or(self.preempt);
        let of_service = |(name, _): &(&str, &str)| {
            ![LEASE_SETTING, PREEMPT_SETTING].contains(name) && Settings::default().get(name).is_none()
        };
        let named = texts.iter().filter(of_service);
        Self::new(lease, preempt, named.fold(self.named.clone(), |all, (name, value)| all.with(name, value)))
    }
}

/// Reads a duration as `Debug` writes it, such as `1.5s` or `250ms`.
fn parse_lease(text: &str) -> Option<Duration> {
    let (number, unit) =
        text.strip_suffix("ms").map(|it| (it, 1e6)).or(Some((text.strip_suffix('s')?, 1e9)))?;
    let lease = Duration::from_nanos((number.parse::<f64>().ok()? * unit).round() as u64);
    SOUND_LEASES.contains(&lease).then_some(lease)
}

/// The spans that follow from the lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Timing {
    /// The longest lease that may be running. Timeouts are counted in it.
    pub(super) lease: Duration,
    /// The shortest, which heartbeats must keep up with.
    pub(super) shortest: Duration,
    heartbeats: u32,
}

impl Timing {
    pub(super) fn of(settings: &ClusterSettings, heartbeats: u32) -> Self {
        Self { lease: settings.longest, shortest: settings.shortest, heartbeats }
    }

    /// The time between heartbeats.
    pub(super) fn beat(&self) -> Duration {
        self.shortest / self.heartbeats
    }

    /// The silence after which a peer is taken for dead. It is short of a lease, so that the next
    /// view is ready by the time the dead node's lease is over.
    pub(super) fn silence(&self) -> Duration {
        self.lease * 7 / 10
    }

    /// How long a node tries to get a change made: ten leases, and at least ten seconds.
    pub(super) fn change_timeout(&self) -> Duration {
        Duration::from_secs(10).max(10 * self.lease)
    }
}

impl<E: Election, S: Service> Views<E, S> {
    /// The settings of the newest view that this node knows to have been installed, or else its own.
    pub fn settings(&self) -> &Arc<ClusterSettings> {
        &self.stored.configuration.settings
    }

    /// Acts on the settings in this node's configuration, at the start and whenever they have changed.
    pub(super) fn follow_settings(&mut self, cx: &mut Cx<'_, E, S>) {
        let settings = self.settings().clone();
        self.timing = Timing::of(&settings, self.config.heartbeats);
        cx.emit_now(Event::Settings(settings.clone()));
        // A member's service that is running goes on as it is until its tenure ends.
        if self.tenure.is_none() || cx.id().is_client() {
            self.in_service(cx, |service, cx| service.configure(&settings.named, cx));
        }
        if cx.id().is_client() {
            return;
        }
        let name = settings.named.get(ELECTION_SETTING).filter(|name| *name != self.election.name());
        if let Some(election) = name.and_then(E::named) {
            self.election = election;
            (self.campaign.electorate, self.campaign.electing) = Default::default();
        }
        if self.next_beat > cx.now() + self.timing.beat() {
            self.next_beat = cx.now() + self.timing.beat();
            cx.set_timer_at(Timer::Beat, self.next_beat);
        }
        self.unfit = self.objection_to_settings(&settings, &self.given_settings.named);
        self.review_soon(cx);
    }

    /// Says which of this node's own settings the cluster's have taken the place of, if any.
    pub(super) fn overridden_settings(&self) -> Option<String> {
        let (own, cluster) = (self.given_settings.describe(), self.settings().describe());
        let differences = own.iter().filter_map(|(name, own)| {
            let theirs = cluster.get(name).filter(|theirs| *theirs != own)?.escape_debug();
            Some(format!("the cluster's {name} is `{theirs}`, in place of this node's `{own}`"))
        });
        Some(differences.collect::<Vec<_>>().join("; ")).filter(|text| !text.is_empty())
    }

    pub(super) fn warn_of_overridden_settings(&self, cx: &Cx<'_, E, S>) {
        if let Some(differences) = self.overridden_settings() {
            tracing::warn!(node = %cx.id(), "{differences}");
        }
    }

    /// Founders that were set up differently all take the settings with the longest lease. They might otherwise never
    /// hear each other for long enough to agree on a view.
    pub(super) fn agree_with_founder(&mut self, from: NodeId, hello: &Hello, cx: &mut Cx<'_, E, S>) {
        let (ours, theirs) = (&self.stored.configuration, &hello.configuration);
        let is_founder = theirs.epoch == 0 && theirs.roster == ours.roster && ours.roster.is_voter(from);
        if ours.epoch == 0 && is_founder && hello.disk.is_some() && theirs.settings > ours.settings {
            self.set_configuration(Configuration { settings: theirs.settings.clone(), ..ours.clone() }, cx);
            self.send_hello_to_all(cx);
        }
    }

    /// Why a node that was set up with `own` can't run under `settings`, if it can't.
    fn objection_to_settings(&self, settings: &ClusterSettings, own: &Settings) -> Option<String> {
        let is_unknown = |name: &&str| own.get(ELECTION_SETTING) != Some(name) && E::named(name).is_none();
        match settings.named.get(ELECTION_SETTING).filter(is_unknown) {
            Some(name) => Some(format!("it has no election called `{}`", name.escape_debug())),
            None => self.service.objection_to(&settings.named, own),
        }
    }

    /// The settings after the first step of `change`, if every member of `view` can run with them.
    pub(super) fn changed_settings(
        &self,
        change: &Change,
        view: &View,
        cx: &Cx<'_, E, S>,
    ) -> Result<ClusterSettings, Declined> {
        let mut new = ClusterSettings::clone(self.settings());
        if let Some(lease) = change.lease {
            if !LEASES.contains(&lease) {
                return Err(Declined::Lease(lease));
            }
            (new.terms.lease, new.shortest, new.longest) =
                (lease, lease.min(new.shortest), lease.max(new.longest));
        }
        new.preempt = change.preempt.unwrap_or(new.preempt);
        for (name, value) in &change.named {
            if new.named.get(name).is_none() {
                return Err(Declined::UnknownSetting(name.clone()));
            }
            new.named = new.named.with(name, value);
        }
        for id in view.ids() {
            let own = self.hello_of(id).filter(|_| id != cx.id());
            let own = own.map_or(&self.given_settings.named, |hello| &hello.given);
            self.objection_to_settings(&new, own).map_or(Ok(()), |why| Err(Declined::Unfit(id, why)))?;
        }
        match self.sessions.open() {
            clients @ 1.. if !self.service.is_coordinated_under(&new.named) => {
                Err(Declined::Sessions(clients))
            }
            _ => Ok(new),
        }
    }

    /// The longest lease in any view that one of `nodes` has accepted since this node's configuration. Such a view may
    /// have been installed at nodes that are absent, and they may have given leases that long.
    pub(super) fn longest_accepted(&self, nodes: &[NodeId], cx: &Cx<'_, E, S>) -> Duration {
        let graph = self.graph(cx);
        let later = nodes.iter().filter_map(|id| graph.summary(*id));
        let later = later.filter(|it| it.epoch > self.stored.configuration.epoch);
        later.map(|it| it.longest_lease).max().unwrap_or_default()
    }

    /// The same for this node, by what it has stored.
    pub(super) fn longest_accepted_since(&self, epoch: u64) -> Duration {
        if self.stored.epoch > epoch { self.stored.longest_lease } else { Duration::ZERO }
    }

    /// Whether every lease that an earlier incarnation of this node may have given is over, if none is above `longest`.
    pub(super) fn has_waited(&self, longest: Duration, now: Time) -> bool {
        let own = self.longest_accepted_since(self.stored.configuration.epoch).max(self.timing.lease);
        self.waiting_since.is_none_or(|start| start + longest.max(own) <= now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_is_read_as_it_was_written() {
        for nanos in [20_000_000, 20_500_001, 999_999_999, 1_000_000_000, 1_500_000_000, 3_599_999_999_999] {
            let lease = Duration::from_nanos(nanos);
            assert_eq!(parse_lease(&format!("{lease:?}")), Some(lease));
        }
        assert!(["", "s", "1", "-1s", "NaNs", "1e99s", "5µs"].iter().all(|it| parse_lease(it).is_none()));
    }
}
