//! What several of these tests need, beside the two servers.

use std::ops::{Deref, DerefMut};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;
use std::{env, thread};

use entente_io::MemoryStorage;
use entente_txn::commit::postgres::driver::{Client, Config, NoTls, SimpleQueryMessage};
use entente_txn::commit::postgres::{AsyncPostgres, Postgres, async_driver};
use entente_txn::commit::{Builder, Coordinator, Fault, Participant};
use tokio::runtime::Handle;

use super::servers::{Servers, address};

pub(super) fn port(server: usize) -> u16 {
    address(server).parse::<Config>().unwrap().get_ports()[0]
}

/// The connection string of `server`, with another port.
pub(super) fn address_at(server: usize, other: u16) -> String {
    address(server).replace(&format!("port={}", port(server)), &format!("port={other}"))
}

/// Starts a `standby` or a `pgbouncer` for the first server, and returns its port.
pub(super) fn beside(_: &Servers, what: &str) -> u16 {
    let mut script = Command::new(env::var_os("ENTENTE_POSTGRES_SCRIPT").unwrap());
    let output = script.args([what, "1"]).stderr(Stdio::inherit()).output().unwrap();
    assert!(output.status.success());
    String::from_utf8(output.stdout).unwrap().trim().parse().unwrap()
}

/// The first value that `sql` returns, as text.
pub(super) fn value(client: &mut Client, sql: &str) -> String {
    let first = client.simple_query(sql).unwrap().into_iter().find_map(|message| match message {
        SimpleQueryMessage::Row(row) => Some(row.get(0).unwrap_or_default().to_owned()),
        _ => None,
    });
    first.unwrap()
}

pub(super) fn north(address: String) -> Postgres {
    Postgres::new("north", move || Client::connect(&address, NoTls)).unwrap()
}

/// A runtime that runs for as long as the process does.
pub(super) fn runtime() -> Handle {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let handle = runtime.handle().clone();
    thread::spawn(move || runtime.block_on(std::future::pending::<()>()));
    handle
}

pub(super) async fn connect_async(address: String) -> Result<async_driver::Client, Fault> {
    let (client, connection) = async_driver::connect(&address, NoTls).await?;
    tokio::spawn(connection);
    Ok(client)
}

pub(super) fn async_north(address: String) -> AsyncPostgres {
    let runtime = runtime();
    let _inside = runtime.enter();
    AsyncPostgres::new("north", move || connect_async(address.clone())).unwrap()
}

pub(super) fn builder<P: Participant + Clone>(databases: &[P]) -> Builder {
    databases.iter().cloned().fold(Coordinator::builder(), Builder::participant)
}

pub(super) fn coordinator<P: Participant + Clone>(databases: &[P]) -> Coordinator {
    builder(databases).open(MemoryStorage::new()).unwrap()
}

/// A connection that goes back to its pool when it is dropped.
pub(super) struct Lent<C>(pub(super) Option<C>, pub(super) Arc<Mutex<Vec<C>>>);

impl<C> Deref for Lent<C> {
    type Target = C;

    fn deref(&self) -> &C {
        self.0.as_ref().unwrap()
    }
}

impl<C> DerefMut for Lent<C> {
    fn deref_mut(&mut self) -> &mut C {
        self.0.as_mut().unwrap()
    }
}

impl<C> Drop for Lent<C> {
    fn drop(&mut self) {
        self.1.lock().unwrap().extend(self.0.take());
    }
}

/// Runs what might hang, and fails the test if it does.
#[track_caller]
pub(super) fn returns<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> T {
    let (done, result) = mpsc::channel();
    thread::spawn(move || done.send(call()));
    result.recv_timeout(Duration::from_secs(60)).expect("it never returned")
}
