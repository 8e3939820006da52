//! Client processes share 64 shards, a periodic job and a setting, while they are added, killed and paused.
//!
//!     cargo run --features replica --example shards
//!
//! This process is the cluster's one voter, and directs. It starts copies of itself as the workers.

use std::collections::BTreeSet;
use std::process::{Child, Command, Stdio};
use std::thread::{sleep, spawn};
use std::time::Duration;

use entente::{Error, MissedTicks, Node, Operations, Table, Tcp};
use rustix::process::{Pid, Signal, kill_process};

const SETTINGS: Table<String, u64> = Table::new("settings");
/// The worker that has each shard, as that worker has written it.
const HOLDERS: Table<u32, String> = Table::new("holders");

fn work(name: String, voter: String) -> Result<(), Error> {
    let node = Node::client(Tcp::connect([voter])).start()?;
    let (mut shards, mut settings) = (node.shards("jobs", 64)?, node.mirror(SETTINGS, ..)?);
    let report = node.periodic("report", Duration::from_secs(2), MissedTicks::Skip)?;
    spawn(|| std::process::exit(std::io::stdin().lines().count() as i32)); // it ends with its director
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while let Ok(now) = settings.changed() {
                println!("  {name} sees the settings {now:?}");
            }
        });
        scope.spawn(|| {
            while let Ok(tick) = report.wait() {
                println!("  {name} runs {}, attempt {}", tick.key(), tick.attempt());
                tick.finish().unwrap_or_else(|error| println!("  {name}: {error}"));
            }
        });
        loop {
            let (shard, store, name) = (shards.wait()?, node.replica()?, &name);
            scope.spawn(move || {
                let written =
                    store.transact(|txn| txn.fence(&shard).and(HOLDERS.put(txn, &shard.index(), name)));
                written.inspect(|()| shard.wait_for_hand_over())
            });
        }
    })
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    if let [name, voter] = &Vec::from_iter(std::env::args().skip(1))[..] {
        return Ok(work(name.clone(), voter.clone())?);
    }
    let (data, address) =
        (tempfile::tempdir()?, std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string());
    let node = Node::builder(1).tcp(Tcp::listen(&address)).data_dir(data.path()).replicated().start()?;
    let set_batch = |size| node.replica()?.transact(|txn| SETTINGS.put(txn, "batch", &size));
    let start =
        |name| Command::new(std::env::current_exe()?).args([name, &*address]).stdin(Stdio::piped()).spawn();
    let signal = |worker: &Child, signal| kill_process(Pid::from_child(worker), signal);
    let mut holders = node.mirror(HOLDERS, ..)?;
    // Waits until the shards are spread evenly over these workers, and shows the holder of each.
    let mut settle = |story: &str, workers: &str| {
        println!("{story}");
        loop {
            let map = String::from_iter(holders.changed()?.iter().map(|(_, holder)| holder.as_str()));
            let is_even = workers.chars().all(|it| map.matches(it).count().abs_diff(64 / workers.len()) <= 1);
            if map.len() == 64 && is_even && BTreeSet::from_iter(map.chars()).into_iter().eq(workers.chars())
            {
                println!("  the shards from 0 to 63 are at {map}\n");
                return Ok::<_, Error>(());
            }
        }
    };

    set_batch(10)?;
    let [mut a, b] = [start("A")?, start("B")?];
    settle("Workers A and B start.", "AB")?;
    let _others = [start("C")?, start("D")?];
    settle("C and D are added, and are handed their share.", "ABCD")?;
    a.kill()?;
    settle("A is killed. Only its shards move.", "BCD")?;
    signal(&b, Signal::STOP)?;
    settle("B is paused, and loses its shards when its lease ends.", "CD")?;
    set_batch(20)?;
    signal(&b, Signal::CONT)?;
    settle("The setting changes, and B wakes.", "BCD")?;
    sleep(Duration::from_secs(1));
    Ok(())
}
