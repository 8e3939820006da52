//! Founding a cluster again on one disk.

use std::time::{Duration, SystemTime};

use entente::{Backup, Builder, Error, FencingToken, Node, Operations, Recovery};
use entente_io::SimulatedDisk;
use entente_sim::{Cluster, Machine, Violation, cluster, demand, sleep};

use super::{staffed, take_over, until};
use crate::plan::LEASE;

fn in_2027() -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000)
}

fn recover(disk: &SimulatedDisk) -> Result<(), Error> {
    Recovery::from_surviving_storage(disk.mount()?, in_2027())?.carry_out()
}

fn restore(backup: &Backup, disk: &SimulatedDisk) -> Result<(), Error> {
    Recovery::from_backup_into(backup.clone(), disk.mount()?, 1, "entente", in_2027())?.carry_out()
}

fn copy_of(disk: &SimulatedDisk, seed: u64) -> SimulatedDisk {
    let copy = SimulatedDisk::new(seed);
    disk.files().iter().for_each(|(name, bytes)| copy.set_file(name, Some(bytes)));
    copy
}

/// Starts node 1 on `disk`, in place of the one that is there.
fn start_on(cluster: &Cluster, disk: SimulatedDisk, voters: u64) -> Result<Node, Error> {
    drop(cluster.remove(1));
    cluster.add(1, Machine::founder(1..=voters).with_disk(disk));
    cluster.start(1)
}

async fn goes_on(node: &Node, token: FencingToken) -> Result<(), Violation> {
    let row = node.replica()?.read_async(async |txn| txn.get_async("t", "k").await).await?;
    demand!(row.is_some(), "the row is lost");
    demand!(node.lock_async("x").await?.token() > token, "the tokens went back");
    Ok(())
}

#[test]
fn a_recovery_or_a_restore_that_loses_power_at_any_point_can_be_repeated() {
    cluster(3).configure(Builder::replicated).check(1, async |cluster| {
        let (operator, _) = staffed(&cluster).await?;
        operator.replica()?.transact_async(async |txn| txn.put_async("t", "k", "v").await).await?;
        let (token, backup) = (operator.lock_async("x").await?.token(), operator.backup_async().await?);
        sleep(LEASE).await;
        let [survivor, ..] = [1, 2, 3].map(|id| cluster.remove(id).disk().expect("it is a voter"));
        cluster.add(1, Machine::founder(1..=3_u64));

        for (is_restore, voters) in [(false, 3), (true, 1)] {
            let found =
                |disk: &SimulatedDisk| if is_restore { restore(&backup, disk) } else { recover(disk) };
            for operations in 0.. {
                let disk =
                    if is_restore { SimulatedDisk::new(operations) } else { copy_of(&survivor, operations) };
                disk.cut_power_after(operations);
                let is_done = found(&disk).is_ok();
                disk.power_cut();
                disk.heal();
                if !is_done {
                    // A node that is started too soon may find nothing and begin anew, but it must not find half.
                    if let Ok(node) = start_on(&cluster, copy_of(&disk, 0), voters)
                        && let Ok(early) = node.lock_timeout_async("x", 3 * LEASE).await
                        && let Ok(row) =
                            node.replica()?.read_async(async |txn| txn.get_async("t", "k").await).await
                    {
                        demand!(
                            row.is_some() == (early.token().get() > backup.token_floor()),
                            "{row:?} with {early:?}"
                        );
                    }
                    // A restore that was complete but for its answer finds the directory in use.
                    _ = found(&disk);
                }
                goes_on(&start_on(&cluster, disk, voters)?, token).await?;
                if is_done {
                    assert!(operations > 10);
                    break;
                }
            }
        }
        Ok(())
    });
}

/// The survivor has accepted the view with the longer lease, and never hears that it is installed.
#[test]
fn a_survivor_waits_out_the_longest_lease_that_it_knows_of() {
    cluster(3).clients(1).check(3, async |cluster| {
        let (operator, [leader, survivor, _]) = staffed(&cluster).await?;
        let guard = cluster.node(101).lock_async("x").await?;
        cluster.slow_disk(leader, LEASE / 5..=LEASE / 5);
        cluster.spawn_outside(async move { operator.set_lease_async(20 * LEASE).await });
        sleep(LEASE / 10).await;
        cluster.crash(survivor);
        until(|| guard.remaining() > 10 * LEASE).await;
        cluster.partition([101]);
        let machines = [1, 2, 3].map(|id| cluster.remove(id));
        let disk = machines[survivor as usize - 1].disk().expect("it is a voter");
        recover(&disk)?;
        cluster.add(survivor, Machine::founder(1..=3_u64).with_disk(disk));
        cluster.partition([101]);
        take_over(&cluster.start(survivor)?, &guard).await
    });
}
