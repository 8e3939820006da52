//! The views log, in each format.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use entente_core::internal::{Driver, Input};
use entente_core::{Incarnation, MIN_PACKET, Member, NodeId, Settings, Storage, Time};
use entente_election::AnyElection;
use entente_election::views::{ClusterSettings, Config, Views};
use entente_io::MemoryStorage;
use entente_mutex_algos::{AnyAlgorithm, Locks, locks};
use entente_sim::locks::Event;

const SAMPLE: &str = include_str!("../samples/views-1.hex");

/// What node 1 tells its user in three seconds, started on the first `records` of the sample.
fn events_after(records: usize) -> Vec<Event> {
    events_from(SAMPLE, records)
}

fn events_from(sample: &str, records: usize) -> Vec<Event> {
    let mut events = all_events_from(sample, records);
    events.retain(|event| !matches!(event, Event::Settings(_)));
    events
}

/// The settings that the node starts with.
fn settings_from(sample: &str) -> Arc<ClusterSettings> {
    let settings = |event| if let Event::Settings(settings) = event { Some(settings) } else { None };
    all_events_from(sample, 1).into_iter().find_map(settings).unwrap()
}

fn all_events_from(sample: &str, records: usize) -> Vec<Event> {
    let storage = MemoryStorage::new();
    let mut log = storage.open("views", &mut |_, _| Ok(())).unwrap();
    for record in sample.replace('\r', "").split("\n\n").skip(1).take(records) {
        let hex = record.lines().flat_map(|line| line.split_whitespace().take_while(|word| *word != "#"));
        log.append(&hex.map(|byte| u8::from_str_radix(byte, 16).unwrap()).collect::<Vec<_>>()).unwrap();
    }
    drop(log);

    let config = Config::new(ids(&[1, 2, 3]));
    let (me, settings) = (Member { id: NodeId(1), incarnation: Incarnation(1) }, Settings::default());
    let views = Views::new(
        config,
        AnyElection::default(),
        Locks::new(AnyAlgorithm::default(), locks::Config::default()),
    );
    let (mut driver, mut log) = Driver::open(me, views, settings, MIN_PACKET, &storage, "views").unwrap();
    let (mut events, mut now, mut input) = (Vec::new(), Time::ZERO, Input::Start);
    while now < Time::ZERO + 3 * Config::DEFAULT_LEASE {
        driver.step(now, input, &mut |event| events.push(event));
        (now, input) = match driver.batch() {
            Some(batch) => (now, Input::Synced(batch.write(&mut *log).unwrap())),
            None => (driver.deadline().unwrap(), Input::Tick),
        };
    }
    events
}

fn ids(ids: &[u64]) -> BTreeSet<NodeId> {
    ids.iter().copied().map(NodeId).collect()
}

#[test]
fn a_log_from_the_middle_of_a_change_of_voters_opens() {
    let events = events_after(1);
    let [Event::Roster(roster), ..] = &events[..] else { panic!("{events:?}") };
    let is_stored_address =
        |it: &Event| matches!(it, Event::Address(NodeId(2), Some(at)) if **at == *"two:7002");
    assert!(events.iter().any(is_stored_address), "{events:?}");
    assert_eq!((roster.is_joint(), roster.voters(), roster.removed()), (true, ids(&[1, 2]), &ids(&[3])));
}

#[test]
fn a_node_goes_on_from_the_epoch_in_its_log() {
    let started = events_after(2).into_iter().find_map(|event| match event {
        Event::Started(view) => Some((view.epoch(), view.ids().collect())),
        _ => None,
    });
    assert_eq!(started, Some((301, ids(&[1]))));
}

#[test]
fn a_log_with_an_impossible_epoch_starts_no_view_and_panics_nothing() {
    let events = events_from(&SAMPLE.replacen("ac 02", "ff ff ff ff ff ff ff ff ff 01", 1), 2);
    assert!(events.iter().all(|it| matches!(it, Event::Roster(_) | Event::Address(..))), "{events:?}");
}

#[test]
fn a_log_of_format_2_names_its_cluster_and_its_change_of_voters_is_finished() {
    let events = events_from(include_str!("../samples/views-2.hex"), 1);
    let [Event::Roster(stored), Event::Identified(cluster), ..] = &events[..] else { panic!("{events:?}") };
    assert_eq!((cluster.to_string(), stored.is_changing()), ("00000000000000ff".into(), true));
    assert!(events.iter().any(|it| matches!(it, Event::Roster(last) if *last.removed() == ids(&[2, 3]))));
}

#[test]
fn a_log_before_format_3_keeps_the_lease_that_it_was_written_under() {
    let sample = include_str!("../samples/views-2.hex").replacen("02 31 73", "02 37 73", 1);
    assert_eq!(settings_from(&sample).lease(), Duration::from_secs(7));
}

#[test]
fn a_log_of_format_3_has_the_settings_and_waits_out_the_lease_that_is_being_lowered() {
    let sample = include_str!("../samples/views-3.hex");
    let settings = settings_from(sample);
    assert_eq!([settings.lease(), settings.longest_lease()], [500, 5000].map(Duration::from_millis));
    assert!(settings.preempts() && settings.named().get("election algorithm") == Some("ring"));

    let has_started = |sample: &str| events_from(sample, 1).iter().any(|it| matches!(it, Event::Started(_)));
    assert!(!has_started(sample) && has_started(&sample.replace("\n05 00 ", "\n01 00 ")));
}
