//! The two servers, each with one account that starts at 100.

use std::env;
use std::fs::File;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use entente_txn::commit::postgres::Postgres;
use entente_txn::commit::postgres::driver::{Client, NoTls};
use entente_txn::commit::{Fault, Transaction};

pub(super) fn address(server: usize) -> String {
    env::var(format!("ENTENTE_POSTGRES_{}", server + 1)).unwrap()
}

pub(super) fn connect(server: usize) -> Client {
    Client::connect(&address(server), NoTls).unwrap()
}

pub(super) fn databases() -> [Postgres; 2] {
    [0, 1].map(|at| {
        Postgres::new(["north", "south"][at], move || Client::connect(&address(at), NoTls)).unwrap()
    })
}

pub(super) const MOVES: [&str; 2] =
    ["UPDATE account SET money = money - 10", "UPDATE account SET money = money + 10"];

pub(super) fn transfer(databases: &[Postgres; 2], txn: &mut Transaction) -> Result<(), Fault> {
    databases.iter().zip(MOVES).try_for_each(|(database, sql)| Ok(database.on(txn)?.batch_execute(sql)?))
}

/// The use of both servers, which one test has at a time.
pub(super) struct Servers(#[expect(dead_code, reason = "it is the lock")] File);

impl Servers {
    pub(super) fn get() -> Option<Self> {
        let Some(directory) = env::var_os("ENTENTE_POSTGRES_DIR") else {
            assert!(env::var_os("CI").is_none(), "in CI there must be servers: see `.ci/postgres`");
            super::skip("there are no PostgreSQL servers; see `.ci/postgres`");
            return None;
        };
        let lock = File::create(Path::new(&directory).join("lock")).unwrap();
        lock.lock().unwrap();
        let servers = Self(lock);
        for server in [0, 1] {
            // A test that failed may have left it down, or with something prepared.
            if Client::connect(&address(server), NoTls).is_err() {
                servers.control("restart", server, None);
            }
            let mut sql: Vec<_> =
                servers.prepared(server).iter().map(|it| format!("ROLLBACK PREPARED '{it}'")).collect();
            sql.push("DROP TABLE IF EXISTS account, mark; CREATE TABLE mark (number bigint)".into());
            sql.push(
                "CREATE TABLE account (money int CHECK (money >= 0)); INSERT INTO account VALUES (100)"
                    .into(),
            );
            let mut client = connect(server);
            sql.iter().for_each(|sql| client.batch_execute(sql).unwrap());
        }
        Some(servers)
    }

    pub(super) fn control(&self, verb: &str, server: usize, setting: Option<&str>) {
        let mut script = Command::new(env::var_os("ENTENTE_POSTGRES_SCRIPT").unwrap());
        assert!(script.arg(verb).arg((server + 1).to_string()).args(setting).status().unwrap().success());
    }

    pub(super) fn money(&self) -> [i32; 2] {
        [0, 1].map(|server| connect(server).query_one("SELECT money FROM account", &[]).unwrap().get(0))
    }

    pub(super) fn prepared(&self, server: usize) -> Vec<String> {
        let rows = connect(server).query("SELECT gid FROM pg_prepared_xacts ORDER BY gid", &[]).unwrap();
        rows.iter().map(|row| row.get(0)).collect()
    }

    #[track_caller]
    pub(super) fn until_nothing_is_prepared(&self) {
        until(|| self.prepared(0).is_empty() && self.prepared(1).is_empty());
    }
}

#[track_caller]
pub(super) fn until(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::sleep(Duration::from_millis(10));
    }
}
