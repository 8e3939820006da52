//! How soon shards over many clients settle when one dies.

use std::sync::Arc;
use std::thread::{self, sleep};
use std::time::Instant;

use anyhow::{Result, ensure};
use entente::Node;
use parking_lot::Mutex;

use super::clients::allow_descriptors;
use crate::contest::Pace;
use crate::report::{Report, verdict};
use crate::systems::Tenant;
use crate::systems::entente::{Cluster, Holder, ports_of};

const SHARDS: u32 = 4096;
const CLIENTS: usize = 200;

/// Runs `work` at a lower priority, since its clients stand for other machines and must not starve the voters.
fn as_other_machines<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let niced = || rustix::process::nice(10).map_err(Into::into).and_then(|_| work());
    thread::scope(|scope| scope.spawn(niced).join().expect("it doesn't panic"))
}

/// Which client has each shard.
struct Holders {
    of: Vec<Option<usize>>,
    grants: usize,
    last_grant: Instant,
}

impl Holders {
    /// Whether the first `clients` have all the shards, and none has two more than another.
    fn is_even(&self, clients: usize) -> bool {
        let mut sizes = vec![0; clients];
        let is_whole =
            self.of.iter().all(|it| it.and_then(|it| sizes.get_mut(it)).map(|size| *size += 1).is_some());
        is_whole && sizes.iter().all(|size| (0..=1).contains(&(size - SHARDS as i64 / clients as i64)))
    }
}

/// Holds each shard that a client is given until it is asked for.
async fn take_part(node: Node, client: usize, holders: Arc<Mutex<Holders>>) -> Result<()> {
    let mut shards = node.shards("bench", SHARDS)?;
    loop {
        let (shard, holders) = (shards.wait_async().await?, holders.clone());
        tokio::spawn(async move {
            let index = shard.index() as usize;
            {
                let mut holders = holders.lock();
                (holders.of[index], holders.last_grant) = (Some(client), Instant::now());
                holders.grants += 1;
            }
            shard.wait_for_hand_over_async().await;
            holders.lock().of[index].take_if(|holder| *holder == client);
        });
    }
}

pub(super) fn shards(name: &str, pace: &Pace, report: &mut Report) -> Result<()> {
    allow_descriptors(name, CLIENTS)?;
    let voters = Cluster::of(3).deploy()?;
    let ports = ports_of(&voters);
    let rounds = 2 * pace.rounds;
    let lines = as_other_machines(|| {
        let mut clients =
            (0..CLIENTS).map(|number| Holder::connect(&ports, number)).collect::<Result<Vec<_>>>()?;
        let (lease, began) = (clients[0].node.lease(), Instant::now());
        let holders =
            Arc::new(Mutex::new(Holders { of: vec![None; SHARDS as usize], grants: 0, last_grant: began }));
        let executor = tokio::runtime::Builder::new_multi_thread().worker_threads(1).build()?;
        for (number, client) in clients.iter().enumerate() {
            executor.spawn(take_part(client.node.clone(), number, holders.clone()));
        }
        // The time of the last grant, once the shards are even and none has moved for two leases.
        let settled = |clients: usize, since: Instant| loop {
            sleep(lease / 4);
            let mut holders = holders.lock();
            if holders.is_even(clients) && holders.last_grant.elapsed() > 2 * lease {
                return Ok((holders.last_grant - since, std::mem::take(&mut holders.grants)));
            }
            ensure!(since.elapsed() < 120 * lease, "the shards don't settle");
        };
        let (start, grants) = settled(CLIENTS, began)?;
        let (mut times, mut moved, mut needed) = (Vec::new(), 0, 0);
        for left in (CLIENTS - rounds..CLIENTS).rev() {
            needed += holders.lock().of.iter().filter(|holder| **holder == Some(left)).count();
            let died = Instant::now();
            clients.pop().expect("there are more clients than rounds").die();
            let (time, grants) = settled(left, died)?;
            times.push(time);
            moved += grants;
        }
        times.sort();
        let (median, worst) = (times[times.len() / 2], times[times.len() - 1]);
        Ok([
            format!(
                "{name}: {CLIENTS} clients start, and {SHARDS} shards settle in {start:.2?}, after {grants} grants"
            ),
            format!(
                "{name}: one dies, {rounds} times: settled in {median:.2?}, at worst {worst:.2?}, for two leases: {}",
                verdict(worst <= 2 * lease)
            ),
            format!("{name}: {moved} shards moved, and the dead had {needed}: {}", verdict(moved == needed)),
        ])
    })?;
    lines.into_iter().for_each(|line| report.note(line));
    Ok(())
}
