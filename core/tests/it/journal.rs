//! What a later incarnation reads back, and which logs it refuses.

use entente_core::internal::Driver;
use entente_core::{Context, MIN_PACKET, Settings, StartError, StorageError, Time};

use crate::disk::Disk;
use crate::wire::{Puppet, member, order};

fn lease(lease: &str) -> Settings {
    Settings::default().with("lease", lease)
}

fn open(disk: &Disk, id: u64, settings: Settings) -> Result<Driver<Puppet>, StartError> {
    Ok(Driver::open(member(id, 10), Puppet::default(), settings, MIN_PACKET, disk, "votes")?.0)
}

/// Starts node 1 on `disk`, and writes one batch.
fn write(disk: &Disk, script: fn(&mut Context<'_, Puppet>)) -> Result<usize, StorageError> {
    let mut driver = open(disk, 1, lease("1s")).unwrap();
    driver.step(Time::ZERO, order(script), &mut drop);
    driver.batch().unwrap().write(&mut disk.clone())
}

fn recovered(disk: &Disk) -> Vec<String> {
    disk.power_cut();
    open(disk, 1, lease("1s")).unwrap().protocol().recovered.clone()
}

fn refusal(disk: &Disk, id: u64, settings: Settings) -> String {
    let before = disk.platter().records.clone();
    let refusal = open(disk, id, settings).unwrap_err().to_string();
    assert_eq!(disk.platter().records, before);
    refusal
}

fn used_disk() -> Disk {
    let disk = Disk::default();
    write(&disk, |cx| cx.persist("a".into())).unwrap();
    disk.platter().calls.clear();
    disk
}

#[test]
fn records_that_gather_share_one_sync_and_come_back_in_order() {
    let disk = used_disk();
    let syncs = write(&disk, |cx| {
        cx.persist("b".into());
        cx.persist_lazily("c".into());
        cx.persist("d".into());
    });
    assert_eq!((syncs.unwrap(), disk.platter().calls.clone()), (2, vec!["append", "sync"]));
    assert_eq!(recovered(&disk), ["a", "b", "c", "d"]);
}

#[test]
fn a_lazy_record_is_not_synced() {
    let disk = used_disk();
    assert_eq!(write(&disk, |cx| cx.persist_lazily("b".into())).unwrap(), 0);
    assert_eq!(recovered(&disk), ["a"]);
}

#[test]
fn a_compaction_takes_effect_wholly_or_not_at_all() {
    for (fails, survivors) in [("append", "a"), ("sync", "a"), ("trim", "xyz"), ("nothing", "xyz")] {
        let disk = used_disk();
        disk.platter().fails = Some(fails);
        let written = write(&disk, |cx| {
            cx.persist("b".into());
            cx.compact(vec!["x".into(), "y".into()]);
            cx.persist("z".into());
        });
        assert_eq!(written.ok(), (fails == "nothing").then_some(3));
        assert_eq!(recovered(&disk).concat(), survivors, "when {fails} fails");
    }
}

#[test]
fn another_nodes_log_is_refused() {
    let expected = "the storage belongs to node 1, not to node 2; give each node its own";
    assert_eq!(refusal(&used_disk(), 2, lease("1s")), expected);
}

#[test]
fn a_setting_cannot_change_once_something_rests_on_it() {
    let disk = Disk::default();
    open(&disk, 1, lease("5s")).unwrap().batch().unwrap().write(&mut disk.clone()).unwrap();
    write(&disk, |cx| cx.persist("a".into())).unwrap();
    let expected = "the lease is set to `5s`, but this node's storage was written with `1s`";
    assert_eq!(refusal(&disk, 1, lease("5s")), expected);
}

#[test]
fn a_log_that_makes_no_sense_is_refused_by_record() {
    for (record, expected) in [
        (&[2, 0][..], "log `votes` has format version 2, and this release reads up to 1; upgrade"),
        (&[], "log `votes` can't be used at record 1: it is empty"),
        (&[1, 0, 200, 1, b'x'], "log `votes` can't be used at record 1: "),
    ] {
        let disk = used_disk();
        disk.platter().records.push(record.to_vec());
        let refusal = refusal(&disk, 1, lease("1s"));
        assert!(refusal.starts_with(expected), "{refusal}");
    }
}

#[test]
fn a_log_that_has_lost_its_beginning_is_refused() {
    let disk = used_disk();
    write(&disk, |cx| cx.persist("b".into())).unwrap();
    disk.platter().trimmed = 1;
    assert!(refusal(&disk, 1, lease("1s")).ends_with("its beginning is missing"));
}
