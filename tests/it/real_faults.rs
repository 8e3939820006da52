//! Real processes, killed and paused.

use crate::processes::Processes;

#[test]
fn a_killed_leader_is_replaced_and_the_holder_keeps_its_lock() {
    let mut cluster = Processes::start(3, &["--lease-ms", "2000"]);
    let (leader, first_term) = cluster.leader();
    let (holder, other) = (leader % 3 + 1, (leader + 1) % 3 + 1);
    cluster[holder].lock("kept");
    let orphaned = cluster[leader].lock("orphaned");

    cluster.kill(leader);
    assert!(cluster[other].lock("orphaned") > orphaned);
    assert!(cluster.leader().1 > first_term);
    assert_eq!(cluster[other].ask("lock kept 100"), "timeout");
    assert_eq!(cluster[holder].ask("check kept"), "held");

    cluster.restart(leader);
    cluster[leader].lock("rejoined");
    assert_eq!(cluster[leader].ask("lock kept 100"), "timeout");
}

#[test]
fn tokens_rise_across_a_restart_of_every_node() {
    let mut cluster = Processes::start(3, &[]);
    let before = cluster[1].lock("ledger");
    (1..=3).for_each(|id| cluster.kill(id));
    (2..=3).for_each(|id| cluster.restart(id));
    assert!(cluster[2].lock("ledger") > before);
}

#[cfg(unix)]
#[test]
fn a_holder_that_pauses_past_its_lease_knows_at_the_first_call() {
    use rustix::process::Signal;

    let cluster = Processes::start(3, &[]);
    let stale = cluster[1].lock("ledger");
    cluster[1].signal(Signal::STOP);
    assert!(cluster[2].lock("ledger") > stale);

    // The question is waiting when it wakes, so it races every timer and packet.
    cluster[1].tell("check ledger");
    cluster[1].signal(Signal::CONT);
    assert_eq!(cluster[1].reply(), "lost");
    cluster[1].lock("rejoined");
    assert_eq!(cluster[1].ask("check ledger"), "lost");
}
