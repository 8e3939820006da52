//! Whom the link won't meet, and what strangers and garbage can do to it.

use entente_core::{MIN_PACKET, Settings};
use fastrand::Rng;

use crate::wire::{End, GAP, got, member, met, talk};

fn with_lease(id: u64, incarnation: u64, lease: &str) -> End {
    End::with(member(id, incarnation), Settings::default().with("lease", lease), MIN_PACKET)
}

#[test]
fn other_settings_are_refused_by_name_at_both_ends_until_they_are_corrected() {
    let (mut one, mut two) = (with_lease(1, 10, "1s"), with_lease(2, 20, "5s"));
    one.send(2, "hello");
    talk(&mut one, &mut two, 1000);
    assert_eq!((one.news(), two.news()), (vec![], vec![]));
    let reason = Some("the lease is `5s` on node 2 but `1s` on node 1");
    assert_eq!((one.refusal(2), two.refusal(1)), (reason, reason));

    let mut two = with_lease(2, 21, "1s");
    talk(&mut one, &mut two, 1000);
    assert_eq!(two.news(), [met(10), got("hello")]);
    assert_eq!(one.refusal(2), None);
}

#[test]
fn another_cluster_is_refused_and_a_setting_that_one_side_lacks_is_not() {
    let (mut one, mut two) = (End::new(1, 10), End::with(member(2, 20), Settings::new("test"), MIN_PACKET));
    one.send(2, "hello");
    talk(&mut one, &mut two, 100);
    assert_eq!(one.refusal(2), Some("the cluster name is `test` on node 2 but `entente` on node 1"));

    let mut two = with_lease(2, 21, "1s");
    talk(&mut one, &mut two, 1000);
    assert_eq!(two.news(), [met(10), got("hello")]);
}

#[test]
fn the_wrong_node_at_an_address_is_named() {
    let (mut one, mut three) = (End::new(1, 10), End::new(3, 30));
    one.send(2, "hello");
    talk(&mut one, &mut three, 1000);
    assert_eq!(three.news(), []);
    assert_eq!(one.refusal(3), Some("node 1 looks for node 2 at the address of node 3"));
}

#[test]
fn another_wire_version_is_named() {
    for version in [2, 4] {
        let (mut one, mut two) = (End::new(1, 10), End::new(2, 20));
        one.send(2, "hello");
        let mut packets = one.packets();
        packets[0][0] = version;
        two.receive(1, &packets);
        assert_eq!(two.refusal(1), Some(&*format!("it speaks wire version {version}, and this node 3")));
    }
}

#[test]
fn a_process_that_claims_our_own_id_is_named() {
    let (mut one, mut twin) = (End::new(1, 10), End::new(1, 11));
    twin.send(2, "hello");
    twin.pass_to(&mut one);
    assert_eq!(one.refusal(1), Some("id 1 is used twice: another process claims it"));
}

/// Both processes with id 2 send heartbeats, and both get whatever node 1 sends to that id.
fn quarrel(one: &mut End, twos: &mut [&mut End], millis: u64) {
    for _ in 0..millis / 10 {
        for two in &mut *twos {
            two.wait(10);
            two.signal(1, "beat");
            two.pass_to(one);
        }
        one.wait(10);
        let answers = one.packets();
        twos.iter_mut().for_each(|two| two.receive(1, &answers));
    }
}

#[test]
fn of_two_processes_with_one_id_the_elder_keeps_the_link() {
    let ((mut one, mut elder), mut younger) = (End::pair(), End::new(2, 21));
    quarrel(&mut one, &mut [&mut elder, &mut younger], 5000);
    let changes: Vec<_> = one.news().into_iter().filter(|news| *news != got("beat")).collect();
    assert_eq!(changes, [met(21), met(20)], "the younger passes for a restart, but only once");
    assert_eq!(elder.news(), [GAP]);
    let reason = Some("id 2 is used twice: node 1 hears two processes that claim it");
    assert_eq!((one.refusal(2), younger.refusal(1)), (reason, reason));

    // The operator stops the younger, and the complaint goes away.
    quarrel(&mut one, &mut [&mut elder], 3000);
    assert_eq!(one.refusal(2), None);
}

#[test]
fn the_younger_of_two_gets_the_id_once_the_elder_is_gone() {
    let ((mut one, mut elder), mut younger) = (End::pair(), End::new(2, 21));
    quarrel(&mut one, &mut [&mut elder, &mut younger], 1000);
    quarrel(&mut one, &mut [&mut younger], 3000);
    drop(one.news());
    younger.send(1, "my turn");
    talk(&mut younger, &mut one, 100);
    assert!(one.news().contains(&got("my turn")));
}

/// A transport must not alter packets. If one does, the link may stick, but only until a restart.
#[test]
fn altered_packets_cause_no_panic() {
    for seed in 0..300 {
        let ((mut one, mut two), mut rng) = (End::pair(), Rng::with_seed(seed));
        for _ in 0..20 {
            one.send(2, "x".repeat(rng.usize(0..3000)));
            two.send(1, "answer");
            let mut packets = one.packets();
            for packet in &mut packets {
                let at = rng.usize(0..packet.len().min(32));
                match rng.u8(0..4) {
                    0 => packet[at] = rng.u8(..),
                    1 => packet.truncate(at),
                    2 => drop(packet.splice(at..at, vec![0xff; rng.usize(1..10)])),
                    _ => {}
                }
            }
            two.receive(1, &packets);
            two.pass_to(&mut one);
            one.wait(30);
        }
        let mut one = End::new(1, 11);
        drop(two.news());
        one.send(2, "afresh");
        talk(&mut one, &mut two, 100);
        assert_eq!(two.news(), [met(11), got("afresh")], "seed {seed}");
    }
}

#[test]
fn a_flood_of_strangers_is_not_remembered_and_keeps_no_peer_out() {
    let (mut one, mut two) = (End::new(1, 10), End::new(2, 20));
    one.send(2, "queued before the flood");
    let mut strangers = 100..;
    for _ in 0..3 {
        strangers.by_ref().take(1100).for_each(|stranger| one.receive(stranger, &[b"GET /".to_vec()]));
        talk(&mut one, &mut two, 10);
    }
    assert!(one.driver.refusals().count() <= 1024);
    assert_eq!(two.news(), [met(10), got("queued before the flood")]);
}
