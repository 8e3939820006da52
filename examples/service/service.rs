//! One copy of a service. Whichever copy leads adds incoming payments to a balance.
//!
//! | Variable | Example |
//! |---|---|
//! | `ID` | `1` |
//! | `COPIES` | `127.0.0.1:7001,127.0.0.1:7002,127.0.0.1:7003`, the same for all, in order of id |
//! | `LISTEN` | `0.0.0.0:7001` in a pod. If it isn't set, the copy listens on loopback. |
//! | `DATA_DIR` | `state-1` |
//! | `DATABASE` | `host=127.0.0.1 user=me dbname=shop` |

use std::net::SocketAddr;
use std::time::Duration;

use entente::{Election, FencingToken, Node, Tcp};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;
use tokio_postgres::{Client, NoTls};

type Fallible<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// The name of the election, and of its row in `fences`.
const JOB: &str = "bookkeeper";

pub(crate) const TABLES: &str = "
    CREATE TABLE fences (name TEXT PRIMARY KEY, token BIGINT NOT NULL);
    CREATE TABLE payments (amount BIGINT NOT NULL);
    CREATE TABLE ledger (line BIGSERIAL PRIMARY KEY, balance BIGINT NOT NULL, token BIGINT NOT NULL);
    INSERT INTO ledger (balance, token) VALUES (0, 0);";

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn main() -> Fallible {
    let mut terminate = signal(SignalKind::terminate())?;
    let database = setting("DATABASE")?;
    let node = start()?;
    let election = node.election(JOB);

    // The first to end drops the others, and with them the term and any open transaction.
    let outcome = tokio::select! {
        failure = campaign(&election, &database) => failure,
        failure = report(&election) => failure,
        why = node.stopped() => Err(why.into()),
        _ = terminate.recv() => Ok(()),
    };
    node.shutdown_async().await; // The others go on at once, and don't wait out the lease.
    outcome
}

fn setting(name: &str) -> Fallible<String> {
    Ok(std::env::var(name).map_err(|error| format!("{name}: {error}"))?)
}

fn start() -> Fallible<Node> {
    let (id, copies) = (setting("ID")?.parse::<u64>()?, setting("COPIES")?);
    let (own, peers): (Vec<_>, Vec<_>) = (1..).zip(copies.split(',')).partition(|(copy, _)| *copy == id);
    let (_, address) = own.first().ok_or("COPIES has no address for this ID")?;
    // A copy never listens on its own name, which may not resolve until it is ready. It only tells others of it.
    let port = address.rsplit(':').next().unwrap_or_default();
    let loopback =
        address.parse::<SocketAddr>().map_or_else(|_| format!("127.0.0.1:{port}"), |it| it.to_string());
    // Across machines, add `.tls(..)`.
    let tcp = Tcp::listen(setting("LISTEN").unwrap_or(loopback)).advertise(address);
    let tcp = peers.into_iter().fold(tcp, |tcp, (peer, address)| tcp.peer(peer, address));
    Ok(Node::builder(id).tcp(tcp).data_dir(setting("DATA_DIR")?).start()?)
}

/// Does the job whenever this copy wins it. It returns only if the node has stopped for good.
async fn campaign(election: &Election, database: &str) -> Fallible {
    loop {
        let term = election.campaign_async("").await?;
        tokio::select! {
            () = term.lost() => eprintln!("the term with token {} is lost", term.token()),
            Err(error) = work(database, term.token()) => eprintln!("resigning: {error:?}"),
        }
        term.resign();
        sleep(Duration::from_millis(200)).await; // If the database is down, don't spin.
    }
}

/// Says who leads. The first line also shows that this copy has joined the others.
async fn report(election: &Election) -> Fallible {
    let mut observer = election.observe()?;
    loop {
        if let Some(leader) = observer.changed_async().await? {
            println!("led by copy {}", leader.node());
        }
    }
}

/// Each term has a connection of its own, so that nothing of the last one is left open on it.
async fn work(database: &str, token: FencingToken) -> Fallible {
    let mut client = connect(database).await?;
    while book(&mut client, token).await? {
        sleep(Duration::from_millis(10)).await;
    }
    Err("the database has seen a higher token".into())
}

pub(crate) async fn connect(database: &str) -> Fallible<Client> {
    let (client, connection) = tokio_postgres::connect(database, NoTls).await?;
    tokio::spawn(connection); // If it fails, so does the client's next call.
    Ok(client)
}

/// One round of the job, or `false` if the token is stale. It reads the balance and then writes it, so
/// two at once would lose payments.
pub(crate) async fn book(client: &mut Client, token: FencingToken) -> Fallible<bool> {
    let (txn, token) = (client.transaction().await?, token.as_i64());
    // Without the timeout, a leader that hangs in a transaction would keep the fence's row from the next.
    // The settings are local, since a pooler such as PgBouncer may run each transaction in another session.
    txn.batch_execute(
        "SET LOCAL idle_in_transaction_session_timeout = '2s'; SET LOCAL search_path = entente_example",
    )
    .await?;
    let raise_fence = "INSERT INTO fences (name, token) VALUES ($1, $2)
        ON CONFLICT (name) DO UPDATE SET token = EXCLUDED.token WHERE fences.token <= EXCLUDED.token";
    if txn.execute(raise_fence, &[&JOB, &token]).await? == 0 {
        return Ok(false);
    }

    let payments = txn.query("DELETE FROM payments RETURNING amount", &[]).await?;
    if !payments.is_empty() {
        let last = txn.query_one("SELECT balance FROM ledger ORDER BY line DESC LIMIT 1", &[]).await?;
        let balance: i64 = payments.iter().chain([&last]).map(|row| row.get::<_, i64>(0)).sum();
        txn.execute("INSERT INTO ledger (balance, token) VALUES ($1, $2)", &[&balance, &token]).await?;
    }
    txn.commit().await?;
    Ok(true)
}
