//! Packets and journal batches: what is encoded decodes to the same, and no bytes cause a panic.

use entente_core::internal::Driver;
use entente_core::{MIN_PACKET, Settings, StartError, StorageError, Time};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::disk::Disk;
use crate::seeded;
use crate::wire::{BEGIN_CHECKPOINT, END_CHECKPOINT, End, Puppet, got, member, met, order, talk};

/// Numbers of every length of encoding, and those next to a power of two.
fn number() -> impl Strategy<Value = u64> {
    (prop_oneof![any::<u64>(), Just(u64::MAX)], 0..64_u32, 0..2_u64)
        .prop_map(|(bits, shift, more)| (bits >> shift).wrapping_add(more))
}

/// Bytes that are often small, as tags and lengths are.
fn bytes(most: usize) -> impl Strategy<Value = Vec<u8>> {
    vec(prop_oneof![0..4_u8, any::<u8>()], 0..most)
}

fn text(most: usize) -> impl Strategy<Value = String> {
    vec(any::<char>(), 0..most).prop_map(String::from_iter)
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn packets_carry_any_ids_incarnations_settings_and_messages(
        (id, peer) in (number(), number()).prop_filter("the ids differ", |(id, peer)| id != peer),
        incarnations in [number(), number()],
        (cluster, name, value) in (text(30), text(30), text(30)),
        max_packet in MIN_PACKET..3 * MIN_PACKET,
        messages in vec(text(1500), 1..4),
    ) {
        let settings = Settings::new(&cluster).with(&name, value);
        let mut one = End::with(member(id, incarnations[0]), settings.clone(), max_packet);
        let mut two = End::with(member(peer, incarnations[1]), settings, max_packet);
        messages.iter().for_each(|message| one.send(peer, message));
        let packets = talk(&mut one, &mut two, 100);
        prop_assert!(packets.iter().all(|packet| packet.len() <= max_packet));
        prop_assert_eq!(one.news(), [met(incarnations[1])]);
        let expected = [met(incarnations[0])].into_iter().chain(messages.iter().map(|it| got(it)));
        prop_assert_eq!(two.news(), Vec::from_iter(expected));
    }

    #[test]
    fn arbitrary_bytes_in_a_peers_name_do_not_disturb_its_link(packets in vec((any::<bool>(), bytes(80)), 0..40)) {
        let (mut one, mut two) = End::pair();
        one.send(2, "before");
        let before = one.pass_to(&mut two);
        for (has_version, bytes) in packets {
            two.receive(1, &[[&before[0][..usize::from(has_version)], &bytes].concat()]);
        }
        one.send(2, "after");
        talk(&mut one, &mut two, 100);
        prop_assert_eq!((one.news(), two.news()), (vec![], vec![got("before"), got("after")]));
        prop_assert_eq!(two.refusal(1), None);
    }

    /// Arbitrary bytes never name the right sessions, so these packets start as real ones do.
    #[test]
    fn senseless_offsets_and_payloads_stop_a_link_only_until_a_restart(
        packets in vec((number(), 0..4_u8, number(), number(), bytes(80)), 0..20),
    ) {
        let (mut one, mut two) = End::pair();
        one.signal(2, "");
        let signal = one.packets().remove(0);
        // After the sessions come the acknowledged offset, the kind of packet and the empty message.
        let sessions = signal.strip_suffix(&[0, 1, 0]).expect("the header has changed its layout");
        for (ack, kind, offset, floor, payload) in packets {
            two.send(1, "unacknowledged");
            two.packets();
            let fields = postcard::to_stdvec(&(ack, kind, offset, floor)).unwrap();
            two.receive(1, &[[sessions, &fields, &payload].concat()]);
            two.wait(30);
        }
        let mut one = End::new(1, 11);
        two.news();
        one.send(2, "afresh");
        talk(&mut one, &mut two, 100);
        prop_assert_eq!(two.news(), [met(11), got("afresh")]);
    }
}

/// Something that happens to a node's journal.
#[derive(Clone, Debug)]
enum Action {
    Persist(String),
    PersistLazily(String),
    Compact(Vec<String>),
    /// The records that have gathered are written as one batch.
    Write,
    /// The power is cut, and the node starts again.
    Crash,
}

fn action() -> impl Strategy<Value = Action> {
    let record =
        || prop_oneof![4 => text(60), 1 => Just(BEGIN_CHECKPOINT.into()), 1 => Just(END_CHECKPOINT.into())];
    prop_oneof![
        4 => record().prop_map(Action::Persist),
        3 => record().prop_map(Action::PersistLazily),
        1 => vec(text(60), 0..4).prop_map(Action::Compact),
        5 => Just(Action::Write),
        1 => Just(Action::Crash),
    ]
}

fn open(disk: &Disk) -> Result<Driver<Puppet>, StartError> {
    Ok(Driver::open(member(1, 10), Puppet::default(), Settings::default(), MIN_PACKET, disk, "votes")?.0)
}

/// The records from the beginning of the last complete checkpoint on, or all if there is none.
fn needed(records: &[String]) -> &[String] {
    let end = records.iter().rposition(|it| it == END_CHECKPOINT).unwrap_or(0);
    &records[records[..end].iter().rposition(|it| it == BEGIN_CHECKPOINT).unwrap_or(0)..]
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_journal_gives_back_what_was_synced_in_any_batches(actions in vec(action(), 0..60)) {
        let disk = Disk::default();
        let mut driver = open(&disk).unwrap();
        let (mut records, mut durable, mut awaited) = (Vec::new(), Vec::new(), 0);
        for action in actions.into_iter().chain([Action::Write, Action::Crash]) {
            awaited += usize::from(matches!(action, Action::Persist(_) | Action::Compact(_)));
            match action {
                Action::Persist(record) => {
                    records.push(record.clone());
                    driver.step(Time::ZERO, order(|cx| cx.persist(record)), &mut drop);
                }
                Action::PersistLazily(record) => {
                    records.push(record.clone());
                    driver.step(Time::ZERO, order(|cx| cx.persist_lazily(record)), &mut drop);
                }
                Action::Compact(all) => {
                    records = all.clone();
                    driver.step(Time::ZERO, order(|cx| cx.compact(all)), &mut drop);
                }
                Action::Write => {
                    let acknowledged = driver.batch().map_or(0, |it| it.write(&mut disk.clone()).unwrap());
                    prop_assert_eq!(acknowledged, std::mem::take(&mut awaited));
                    let platter = disk.platter();
                    if acknowledged > 0 || platter.synced == platter.records.len() {
                        durable = records.clone();
                    }
                }
                Action::Crash => {
                    disk.power_cut();
                    driver = open(&disk).unwrap();
                    let recovered = driver.protocol().recovered.clone();
                    prop_assert!(durable.ends_with(&recovered), "{recovered:?} came back of {durable:?}");
                    prop_assert!(recovered.ends_with(needed(&durable)), "{recovered:?} is left of {durable:?}");
                    (records, durable, awaited) = (recovered.clone(), recovered, 0);
                }
            }
        }
    }

    #[test]
    fn an_arbitrary_batch_is_read_or_refused_by_its_index(start in 0..3_usize, rest in bytes(12)) {
        let disk = Disk::default();
        let mut driver = open(&disk).unwrap();
        for record in ["first", "second"] {
            driver.step(Time::ZERO, order(|cx| cx.persist(record.into())), &mut drop);
            driver.batch().unwrap().write(&mut disk.clone()).unwrap();
        }
        // A real batch starts with two bytes: its version, and a tag that says that it replaces nothing.
        let real_start = disk.platter().records[1][..2].to_vec();
        let batch = [&real_start[..start], &rest[..]].concat();
        disk.platter().records.push(batch.clone());
        match open(&disk) {
            Ok(driver) if batch.starts_with(&real_start) => {
                prop_assert_eq!(&driver.protocol().recovered[..2], ["first", "second"]);
            }
            Ok(_) => prop_assert!(batch.len() >= 2 && batch[0] <= real_start[0]),
            Err(StartError::Storage(StorageError::Unreadable { index, .. })) => prop_assert_eq!(index, 2),
            Err(StartError::Storage(StorageError::NewerFormat { .. })) => prop_assert!(batch[0] > real_start[0]),
            Err(error) => prop_assert!(matches!(error, StartError::OtherNode { .. }), "{error}"),
        }
    }
}
