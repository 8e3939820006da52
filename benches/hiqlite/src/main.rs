//! One member of a hiqlite cluster that syncs each commit.
//!
//! `hiqlite-member ID DIRECTORY RAFT_PORT:API_PORT...` takes orders on standard input, and answers each with a line:
//!
//! | Order | Answer |
//! |---|---|
//! | `count` | The number of rows, once the cluster works |
//! | `put TASKS MICROSECONDS` | The time that each put took, in nanoseconds |

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use hiqlite::macros::params;
use hiqlite::{Client, LogSync, Node, NodeConfig};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::task::JoinSet;

#[tokio::main]
async fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [id, directory, ports @ ..] = &arguments[..] else { bail!("it needs an id, a directory and ports") };
    let node = |(id, ports): (u64, &String)| {
        let (raft, api) = ports.split_once(':').context("a member has two ports")?;
        anyhow::Ok(Node { id, addr_raft: format!("127.0.0.1:{raft}"), addr_api: format!("127.0.0.1:{api}") })
    };
    let client = hiqlite::start_node(NodeConfig {
        node_id: id.parse()?,
        nodes: (1..).zip(ports).map(node).collect::<Result<_>>()?,
        listen_addr_api: "127.0.0.1".into(),
        listen_addr_raft: "127.0.0.1".into(),
        data_dir: directory.clone().into(),
        wal_sync: LogSync::Immediate,
        secret_raft: "only for a benchmark".into(),
        secret_api: "only for a benchmark".into(),
        ..NodeConfig::default()
    })
    .await?;

    let mut orders = BufReader::new(tokio::io::stdin()).lines();
    while let Some(order) = orders.next_line().await? {
        match Vec::from_iter(order.split(' '))[..] {
            ["count"] => println!("{}", count(&client).await?),
            ["put", tasks, micros] => {
                let end = Instant::now() + Duration::from_micros(micros.parse()?);
                let tasks = JoinSet::from_iter((0..tasks.parse()?).map(|_: u32| put(client.clone(), end)));
                let latencies = tasks.join_all().await.into_iter().collect::<Result<Vec<_>>>()?;
                println!("{}", latencies.concat().join(" "));
            }
            _ => bail!("{order:?} is no order"),
        }
    }
    Ok(())
}

async fn count(client: &Client) -> Result<i64> {
    client.wait_until_healthy_db().await;
    client.execute("CREATE TABLE IF NOT EXISTS bench (key TEXT PRIMARY KEY, value BLOB)", params!()).await?;
    let mut rows = client.query_consistent("SELECT COUNT(*) AS count FROM bench", params!()).await?;
    Ok(rows.first_mut().context("a count has a row")?.get("count"))
}

/// Puts 256 bytes under new keys until `end`.
async fn put(client: Client, end: Instant) -> Result<Vec<String>> {
    static KEYS: AtomicU64 = AtomicU64::new(0);
    let mut latencies = Vec::new();
    while let Some(began) = Some(Instant::now()).filter(|now| *now < end) {
        let key = format!("{:011x}-{:x}", std::process::id(), KEYS.fetch_add(1, Relaxed));
        client.execute("INSERT INTO bench VALUES ($1, $2)", params!(key, vec![7_u8; 256])).await?;
        latencies.push(began.elapsed().as_nanos().to_string());
    }
    Ok(latencies)
}
