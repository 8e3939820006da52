//! Starts three copies of the service, restarts and pauses them under load, and checks the ledger.

use std::cell::Cell;
use std::net::TcpListener;
use std::process::Stdio;
use std::time::Duration;

use entente::FencingToken;
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};
use tokio::time::{sleep, timeout};
use tokio_postgres::Client;

use crate::{Fallible, service};

const NO_DATABASE: &str = "\
Set ENTENTE_POSTGRES_1 to a PostgreSQL database, such as `host=127.0.0.1 user=me dbname=scratch`. The example
replaces the schema `entente_example` there. For a throwaway server: eval \"$(.ci/postgres start)\"";

/// After this long the run is taken to hang.
const PATIENCE: Duration = Duration::from_secs(90);

#[tokio::main(flavor = "current_thread")]
pub(crate) async fn main() -> Fallible {
    let database = std::env::var("ENTENTE_POSTGRES_1").map_err(|_| NO_DATABASE)?;
    let mut client = service::connect(&database).await?;
    let schema = "DROP SCHEMA IF EXISTS entente_example CASCADE; CREATE SCHEMA entente_example;
                  SET search_path = entente_example;";
    client.batch_execute(&format!("{schema}{}", service::TABLES)).await?;

    let paid = timeout(PATIENCE, direct(&database, &client)).await.map_err(|_| "the run hangs")??;
    check(&mut client, paid).await?;
    Ok(client.batch_execute("DROP SCHEMA entente_example CASCADE").await?)
}

/// Returns the sum of all payments, once they have been booked and the copies have ended.
async fn direct(database: &str, client: &Client) -> Fallible<i64> {
    let data = tempfile::tempdir()?;
    let ports = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0"));
    let addresses = ports.into_iter().map(|port| Ok(port?.local_addr()?.to_string()));
    let addresses = addresses.collect::<Fallible<Vec<_>>>()?.join(",");
    let start = |id: usize| {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("copy").env("ID", id.to_string()).env("DATA_DIR", data.path().join(id.to_string()));
        Process::start(command.env("COPIES", &addresses).env("DATABASE", database))
    };
    let mut copies = [start(1)?, start(2)?, start(3)?];

    let done = Cell::new(false);
    let story = async {
        for copy in &mut copies {
            copy.leader().await?;
        }
        println!("Three copies are up, and payments are coming in.");
        let mut leader = 0;
        for (id, copy) in (1..).zip(&mut copies) {
            progress(client, 0).await?;
            copy.terminate().await?;
            *copy = start(id)?;
            leader = copy.leader().await?;
            println!("Copy {id} has ended on SIGTERM, started again and rejoined. Copy {leader} leads.");
        }

        let token = progress(client, 0).await?;
        copies[leader - 1].signal(Signal::STOP)?;
        println!("Copy {leader} is paused in its work, with token {token}.");
        println!("Another takes over, with token {}.", progress(client, token).await?);
        copies[leader - 1].signal(Signal::CONT)?;
        println!("Copy {leader} wakes.");
        progress(client, token).await?;
        done.set(true);
        Ok(())
    };
    let (paid, ()) = tokio::try_join!(pay(client, &done), story)?;

    while number(client, "SELECT count(*) FROM payments").await? > 0 {
        sleep(Duration::from_millis(20)).await;
    }
    for copy in &mut copies {
        copy.terminate().await?;
    }
    Ok(paid)
}

/// The load. Returns the sum that it has paid.
async fn pay(client: &Client, done: &Cell<bool>) -> Fallible<i64> {
    let mut paid = 0;
    for amount in (1..100_i64).cycle().take_while(|_| !done.get()) {
        client.execute("INSERT INTO payments VALUES ($1)", &[&amount]).await?;
        paid += amount;
        sleep(Duration::from_millis(2)).await;
    }
    Ok(paid)
}

/// Waits for ten more lines in the ledger under tokens above `stale`, and returns the highest token.
async fn progress(client: &Client, stale: i64) -> Fallible<i64> {
    let lines = format!("SELECT count(*) FROM ledger WHERE token > {stale}");
    let goal = number(client, &lines).await? + 10;
    while number(client, &lines).await? < goal {
        sleep(Duration::from_millis(20)).await;
    }
    number(client, "SELECT max(token) FROM ledger").await
}

async fn check(client: &mut Client, paid: i64) -> Fallible {
    let balance = number(client, "SELECT balance FROM ledger ORDER BY line DESC LIMIT 1").await?;
    if balance != paid {
        return Err(format!("{paid} was paid, but the balance is {balance}").into());
    }
    let late =
        "SELECT count(*) FROM (SELECT token, max(token) OVER (ORDER BY line) AS highest FROM ledger) lines
        WHERE token < highest";
    if number(client, late).await? > 0 {
        return Err("the ledger has a line that was written with a stale token".into());
    }
    // The paused copy mostly learns of its loss before it writes, so a late write is also made on purpose.
    let first = number(client, "SELECT min(token) FROM ledger WHERE token > 0").await?;
    if service::book(client, FencingToken::try_from(u64::try_from(first)?)?).await? {
        return Err("the first leader's token was still accepted".into());
    }
    let terms = number(client, "SELECT count(DISTINCT token) FROM ledger WHERE token > 0").await?;
    println!("\nThe balance is {balance}, as paid, over {terms} terms. No stale write got through.");
    Ok(())
}

async fn number(client: &Client, query: &str) -> Fallible<i64> {
    Ok(client.query_one(query, &[]).await?.try_get(0)?)
}

struct Process {
    child: Child,
    output: Lines<BufReader<ChildStdout>>,
}

impl Process {
    fn start(command: &mut Command) -> Fallible<Self> {
        let mut child = command.stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
        let output = BufReader::new(child.stdout.take().ok_or("no pipe")?).lines();
        Ok(Self { child, output })
    }

    /// The next leader that it reports.
    async fn leader(&mut self) -> Fallible<usize> {
        let line = self.output.next_line().await?.ok_or("a copy has ended by itself")?;
        Ok(line.trim_start_matches("led by copy ").parse()?)
    }

    fn signal(&self, signal: Signal) -> Fallible {
        let pid = self.child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
        Ok(kill_process(pid.ok_or("the copy has ended already")?, signal)?)
    }

    async fn terminate(&mut self) -> Fallible {
        self.signal(Signal::TERM)?;
        let status = self.child.wait().await?;
        if status.success() { Ok(()) } else { Err(format!("a copy ended with {status}").into()) }
    }
}
