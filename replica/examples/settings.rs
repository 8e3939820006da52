//! Three replicas with no `Node`: one loses its disk, the leader stops, and a watch misses nothing.
//!
//! ```text
//! cargo run -p entente-replica --example settings
//! ```

use std::error::Error;

use entente_io::{LocalNetwork, MemoryStorage, SystemClock};
use entente_replica::Replica;
use entente_txn::Operations;

fn main() -> Result<(), Box<dyn Error>> {
    // Between processes, these would be `Tcp` and `FileStorage`.
    let network = LocalNetwork::new(1..=3);
    let start =
        |id: u64| Replica::builder().start(id, network.transport(id), SystemClock, MemoryStorage::new());
    let mut replicas = vec![start(1)?, start(2)?, start(3)?];

    replicas[0].transact(|txn| txn.put("settings", "colour", "green"))?;
    println!("Node 1 set the colour: {}.", replicas[0].status()?);

    replicas[2].close();
    replicas[2] = start(3)?;
    while !replicas[2].status()?.votes {
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    println!("Node 3 came back with empty storage, caught up, and has its vote again.");

    let leader = replicas[2].status()?.leader.ok_or("there is no leader")?;
    replicas.remove(leader.0 as usize - 1).close();
    let changed = replicas[0].compare_and_set("settings", "colour", Some(b"green"), Some(b"blue"))?;
    println!("The leader, node {leader}, stopped. Changing green to blue gave: {changed}.");

    let mut watch = replicas[1].watch("settings", .., 0)?;
    for _ in 0..2 {
        let change = watch.wait()?;
        for (key, value) in change.writes {
            let (key, value) = (String::from_utf8(key)?, String::from_utf8(value.unwrap_or_default())?);
            println!("A watch on node 3 sees revision {}: {key} is {value}.", change.revision);
        }
    }
    Ok(())
}
