//! `settings`, and the flags that it shares with `serve`.

use std::time::Duration;

use clap::builder::BoolishValueParser;
use entente::deadlock::Victim;
use entente::election::AnyElection;
use entente::mutex_algos::algorithms::AnyAlgorithm;
use entente::{Builder, ClusterSettings, SettingsChange};
use serde_json::{Value, json};

use crate::cluster::insist;
use crate::connection::{Connection, parse_time};
use crate::failure::{Done, Exit, Failure};
use crate::output::{Output, table, text};

#[derive(clap::Args)]
pub(crate) struct Settings {
    #[command(subcommand)]
    change: Option<Change>,
}

#[derive(clap::Subcommand)]
enum Change {
    /// Change settings while the cluster serves. A new lease takes as long as the old one to come into force
    Set(Values),
}

#[derive(clap::Args, Clone, Default, PartialEq)]
#[command(next_help_heading = "The cluster's settings")]
pub(crate) struct Values {
    /// How long a silent node keeps its locks, from 20ms to 1h
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    lease: Option<Duration>,
    /// centralized, lamport, ricart-agrawala, token-ring, suzuki-kasami, naimi-trehel or maekawa
    #[arg(long, value_name = "ALGORITHM")]
    mutex: Option<AnyAlgorithm>,
    /// bully, ring or race
    #[arg(long, value_name = "ALGORITHM")]
    election: Option<AnyElection>,
    /// Whether a node takes over from a working leader that it outranks
    #[arg(long, value_name = "on|off", value_parser = BoolishValueParser::new())]
    preempt: Option<bool>,
    /// Who gives way in a deadlock: youngest, least-work or lowest-priority
    #[arg(long, value_name = "RULE", value_parser = parse_victim)]
    deadlock_victim: Option<Victim>,
    /// Whether nodes keep released locks, to grant them again with no message
    #[arg(long, value_name = "on|off", value_parser = BoolishValueParser::new())]
    lock_cache: Option<bool>,
}

fn parse_victim(text: &str) -> Result<Victim, &'static str> {
    match &*text.trim().to_lowercase().replace([' ', '_'], "-") {
        "youngest" => Ok(Victim::Youngest),
        "least-work" => Ok(Victim::LeastWork),
        "lowest-priority" => Ok(Victim::LowestPriority),
        _ => Err("choose from youngest, least-work, lowest-priority"),
    }
}

impl Values {
    /// Has a node found its cluster with these.
    pub(crate) fn found(self, builder: Builder) -> Builder {
        let builder = self.lease.into_iter().fold(builder, Builder::lease);
        let builder = self.mutex.into_iter().fold(builder, Builder::mutex);
        let builder = self.election.into_iter().fold(builder, Builder::election);
        let builder = self.preempt.into_iter().fold(builder, Builder::preempt);
        let builder = self.deadlock_victim.into_iter().fold(builder, Builder::deadlock_victim);
        if self.lock_cache == Some(false) { builder.lock_cache(0) } else { builder }
    }

    fn into_change(self) -> SettingsChange {
        let change = self.lease.into_iter().fold(SettingsChange::new(), SettingsChange::lease);
        let change = self.mutex.into_iter().fold(change, SettingsChange::mutex);
        let change = self.election.into_iter().fold(change, SettingsChange::election);
        let change = self.preempt.into_iter().fold(change, SettingsChange::preempt);
        let change = self.deadlock_victim.into_iter().fold(change, SettingsChange::deadlock_victim);
        self.lock_cache.into_iter().fold(change, SettingsChange::lock_cache)
    }
}

pub(crate) fn settings_json(settings: &ClusterSettings) -> Value {
    json!({
        "lease_seconds": settings.lease.as_secs_f64(),
        "mutex": settings.mutex,
        "election": settings.election,
        "preempt": settings.preempt,
        "deadlock_victim": settings.deadlock_victim,
        "lock_cache": settings.lock_cache,
        "changing": settings.changing,
    })
}

pub(crate) fn settings_rows(settings: &ClusterSettings) -> [[String; 2]; 6] {
    let (lease, on_or_off) = (humantime::format_duration(settings.lease), |on| if on { "on" } else { "off" });
    let meanwhile = if settings.changing { " (leases of the old length are still running)" } else { "" };
    let rows = [
        ["lease", &format!("{lease}{meanwhile}")],
        ["mutex", &settings.mutex],
        ["election", &settings.election],
        ["preempt", on_or_off(settings.preempt)],
        ["deadlock-victim", &settings.deadlock_victim.replace(' ', "-")],
        ["lock-cache", on_or_off(settings.lock_cache)],
    ];
    rows.map(|row| row.map(text))
}

impl Settings {
    pub(crate) fn run(self, connection: &Connection, out: Output) -> Done {
        let values = self.change.map(|Change::Set(values)| values);
        if values == Some(Values::default()) {
            return Err(Failure::new(
                Exit::Usage,
                "say what to set, as in `entente settings set --lease 3s`",
            ));
        }
        let node = connection.connect()?;
        if let Some(change) = values.map(Values::into_change) {
            insist(connection, || node.change_settings(change.clone()))?;
        }
        let settings = node.settings();
        out.either(|| settings_json(&settings), || table(None, settings_rows(&settings)))
    }
}
