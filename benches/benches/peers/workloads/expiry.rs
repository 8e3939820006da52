//! What a million keys that expire together cost those who hold locks.

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use entente::{Guard, Operations, Replica};

use crate::contest::Pace;
use crate::report::{Report, digits, verdict};
use crate::systems::entente::{Cluster, Holder, ports_of};
use crate::systems::{Question, Spec, Tenant};
use crate::worker::{Order, Worker};

const TABLE: &str = "expiring";
const KEYS: u32 = 1_000_000;
const KEYS_IN_A_COMMIT: u32 = 1000;
/// How many locks each voter holds, and how many clients hold one each.
const LOCKS: usize = 50;
/// The time from the first write to the deadline of all keys.
const TIME_TO_WRITE: Duration = Duration::from_secs(40);
/// For how long the bystander's waits are sampled, and the leases before the deadline.
const SPAN: Duration = Duration::from_secs(4);

/// Writes the keys, each to live until `deadline`, and gives the revision after that.
fn write(store: &Replica, deadline: Instant) -> Result<u64> {
    for first in (0..KEYS).step_by(KEYS_IN_A_COMMIT as usize) {
        let left = deadline.saturating_duration_since(Instant::now());
        ensure!(left > 2 * SPAN, "the keys could not be written in {TIME_TO_WRITE:?}");
        store.transact(|txn| {
            (first..first + KEYS_IN_A_COMMIT).map(u32::to_be_bytes).try_for_each(|key| {
                txn.put(TABLE, key, "value")?;
                txn.expire(TABLE, key, left).map(drop)
            })
        })?;
    }
    Ok(store.read(|txn| txn.revision())?)
}

/// The least that any guard has left of its lease, from now until `is_over`.
fn least_lease(guards: &[Guard], is_over: impl Fn() -> bool) -> Duration {
    let mut least = Duration::MAX;
    while !is_over() {
        least = guards.iter().map(Guard::remaining).fold(least, Duration::min);
        sleep(Duration::from_millis(2));
    }
    least
}

pub(super) fn million(name: &str, _: &Pace, report: &mut Report) -> Result<()> {
    let voters = Cluster { replicated: true, ..Cluster::of(3) }.deploy()?;
    // Asking again fails if one has been lost.
    let hold =
        || voters.workers.borrow_mut().iter_mut().try_for_each(|it| it.ask(Question::Hold(LOCKS)).map(drop));
    let ports = ports_of(&voters);
    let clients = (0..LOCKS).map(|number| Holder::connect(&ports, number)).collect::<Result<Vec<_>>>()?;
    let guards =
        clients.iter().map(|it| it.node.lock(&it.node.id().to_string())).collect::<Result<Vec<_>, _>>()?;
    let mut bystander = Worker::start(Spec::EntenteClient(ports))?;
    hold()?;

    let (store, deadline) = (clients[0].node.replica()?, Instant::now() + TIME_TO_WRITE);
    let mut watch = store.watch(TABLE, .., write(store, deadline)?)?;
    sleep(deadline.saturating_duration_since(Instant::now() + SPAN + SPAN / 4));
    bystander.send(&Order::Sample(SPAN))?;
    let quiet_lease = least_lease(&guards, || Instant::now() > deadline - SPAN / 4);
    let quiet_p99: Duration = bystander.receive()?;

    let mut deleted = watch.wait()?.writes.len();
    let first = Instant::now();
    ensure!(first >= deadline, "a key expired {:?} early", deadline - first);
    bystander.send(&Order::Sample(SPAN))?;
    let watcher = thread::spawn(move || {
        while deleted < KEYS as usize {
            deleted += watch.wait()?.writes.len();
        }
        anyhow::Ok(first.elapsed())
    });
    let busy_lease = least_lease(&guards, || watcher.is_finished());
    let (taken, busy_p99): (_, Duration) = (watcher.join().expect("it doesn't panic")?, bystander.receive()?);
    hold()?;

    let (late, rate) = (first - deadline, digits(f64::from(KEYS) / taken.as_secs_f64()));
    let lost = guards.iter().filter(|guard| !guard.is_valid()).count();
    report.note(format!(
        "{name}: a watch sees the first key go {late:.2?} late, and all in {taken:.2?}: {rate} a second"
    ));
    report.note(format!("{name}: a bystander's p99 is {quiet_p99:.1?} before, and {busy_p99:.1?} meanwhile"));
    report.note(format!(
        "{name}: the least left of a lease is {quiet_lease:.0?} before, and {busy_lease:.0?} meanwhile; {lost} are lost: {}",
        verdict(lost == 0)
    ));
    Ok(())
}
