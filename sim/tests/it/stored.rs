//! The views log, in each format.

use std::collections::BTreeSet;

use entente_core::internal::{Driver, Input};
use entente_core::{Incarnation, MIN_PACKET, Member, NodeId, Settings, Storage, Time};
use entente_election::AnyElection;
use entente_election::views::{Config, Views};
use entente_io::MemoryStorage;
use entente_mutex_algos::{AnyAlgorithm, Locks, locks};
use entente_sim::locks::Event;

const SAMPLE: &str = include_str!("../samples/views-1.hex");

/// What node 1 tells its user in two seconds, started on the first `records` of the sample.
fn events_after(records: usize) -> Vec<Event> {
    events_from(SAMPLE, records)
}

fn events_from(sample: &str, records: usize) -> Vec<Event> {
    let storage = MemoryStorage::new();
    let mut log = storage.open("views", &mut |_, _| Ok(())).unwrap();
    for record in sample.replace('\r', "").split("\n\n").skip(1).take(records) {
        let hex = record.lines().flat_map(|line| line.split_whitespace().take_while(|word| *word != "#"));
        log.append(&hex.map(|byte| u8::from_str_radix(byte, 16).unwrap()).collect::<Vec<_>>()).unwrap();
    }
    drop(log);

    let config = Config::new(ids(&[1, 2, 3]));
    let (me, settings) =
        (Member { id: NodeId(1), incarnation: Incarnation(1) }, config.describe(Settings::default()));
    let views = Views::new(
        config,
        AnyElection::default(),
        Locks::new(AnyAlgorithm::default(), locks::Config::default()),
    );
    let (mut driver, mut log) = Driver::open(me, views, settings, MIN_PACKET, &storage, "views").unwrap();
    let (mut events, mut now, mut input) = (Vec::new(), Time::ZERO, Input::Start);
    while now < Time::ZERO + 2 * Config::DEFAULT_LEASE {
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
    let [Event::Address(NodeId(2), Some(address)), Event::Roster(roster), ..] = &events_after(1)[..] else {
        panic!("{:?}", events_after(1));
    };
    assert_eq!(&**address, "two:7002");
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
