//! A server that acknowledges what it is sent, and never answers.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use entente_core::wait::{block_for, block_on};
use entente_io::MemoryStorage;
use entente_txn::commit::postgres::driver::{Client, NoTls};
use entente_txn::commit::postgres::{AsyncPostgres, Postgres};
use entente_txn::commit::{Builder, Coordinator, Fault, Participant, Transaction};

use super::proxy::Proxy;
use super::servers::{MOVES, Servers, address, connect, until};
use super::support::{Lent, async_north, builder, connect_async, north, port, returns, runtime, value};

const SHORT: Duration = Duration::from_secs(1);

/// Either kind of participant.
trait Database: Participant + Clone {
    fn run(&self, txn: &mut Transaction, sql: &str) -> Result<(), Fault>;
}

impl Database for Postgres {
    fn run(&self, txn: &mut Transaction, sql: &str) -> Result<(), Fault> {
        Ok(self.on(txn)?.batch_execute(sql)?)
    }
}

impl Database for AsyncPostgres {
    fn run(&self, txn: &mut Transaction, sql: &str) -> Result<(), Fault> {
        block_on(async { Ok(self.on(txn).await?.batch_execute(sql).await?) })
    }
}

fn hasty(database: &impl Database) -> Coordinator {
    let builder = builder(std::slice::from_ref(database)).patience(Duration::from_millis(200));
    builder.open(MemoryStorage::new()).unwrap()
}

fn transact(coordinator: &Coordinator, database: &impl Database, sql: &'static str) -> Result<(), String> {
    let (coordinator, database) = (coordinator.clone(), database.clone());
    returns(move || coordinator.try_transact(|txn| database.run(txn, sql)).map_err(|error| error.to_string()))
}

#[test]
fn with_default_settings_a_commit_that_meets_silence_is_finished_on_a_new_connection() {
    fn start(proxy: &Proxy, database: &impl Database) -> Coordinator {
        let coordinator =
            Builder::default().participant(database.clone()).open(MemoryStorage::new()).unwrap();
        proxy.go_silent_at("COMMIT PREPARED", false);
        transact(&coordinator, database, "INSERT INTO mark VALUES (1)").unwrap();
        coordinator
    }
    let Some(servers) = Servers::get() else { return };
    let [one, other] = [(); 2].map(|()| Proxy::to(0));
    let _running = [start(&one, &north(one.address(0))), start(&other, &async_north(other.address(0)))];
    servers.until_nothing_is_prepared();
    assert!(one.has_gone_silent() && other.has_gone_silent());
    assert_eq!(value(&mut connect(0), "SELECT count(*) FROM mark"), "2");
}

/// Silences the connections at each of the participant's own statements in turn.
fn silence_each_statement<D: Database>(open: impl Fn(String) -> D) {
    let Some(servers) = Servers::get() else { return };
    let mut money = 100;
    for (statement, reaches_the_server, commits) in [
        ("FROM pg_prepared_xacts", true, None),
        ("SET LOCAL entente.id", true, Some(true)),
        ("SHOW entente.id", true, Some(false)),
        ("PREPARE TRANSACTION", false, Some(false)),
        ("PREPARE TRANSACTION", true, Some(false)),
        ("COMMIT PREPARED", true, Some(true)),
    ] {
        let proxy = Proxy::to(0);
        let database = open(proxy.address(0));
        let coordinator = hasty(&database);
        until(|| transact(&coordinator, &database, "SELECT").is_ok());
        servers.until_nothing_is_prepared();
        proxy.go_silent_at(statement, reaches_the_server);
        if let Some(commits) = commits {
            let end = transact(&coordinator, &database, "UPDATE account SET money = money - 1");
            let named = |error: &String| error.contains("north") && error.contains("no answer");
            assert!(
                if commits { end.is_ok() } else { end.as_ref().is_err_and(named) },
                "{statement}: {end:?}"
            );
            money -= i32::from(commits);
        }
        until(|| proxy.has_gone_silent());

        // Recovery still finds what is left prepared, and no session that was given up keeps its row lock.
        let stray = coordinator.begin().id();
        connect(0).batch_execute(&format!("BEGIN; PREPARE TRANSACTION 'entente:{stray}:north'")).unwrap();
        servers.until_nothing_is_prepared();
        until(|| connect(0).batch_execute("SELECT FROM account FOR UPDATE NOWAIT").is_ok());
        assert_eq!(servers.money()[0], money, "{statement}");
        assert_eq!(coordinator.heuristic_outcomes(), [], "{statement}");
    }
}

#[test]
fn silence_at_any_statement_is_bounded_and_recovery_goes_on_in_blocking_code() {
    silence_each_statement(|address| north(address).timeout(SHORT));
}

#[test]
fn silence_at_any_statement_is_bounded_and_recovery_goes_on_under_tokio() {
    silence_each_statement(|address| async_north(address).timeout(SHORT));
}

#[test]
fn while_new_connections_meet_silence_too_calls_fail_and_threads_do_not_pile_up() {
    let Some(servers) = Servers::get() else { return };
    let (proxy, connecting) = (Proxy::to(0), Arc::new(AtomicUsize::new(0)));
    let (address, count) = (proxy.address(0), connecting.clone());
    let connect = move || {
        count.fetch_add(1, SeqCst);
        let client = Client::connect(&address, NoTls);
        count.fetch_sub(1, SeqCst);
        client
    };
    let database = Postgres::new("north", connect).unwrap().timeout(SHORT);
    let coordinator = hasty(&database);
    proxy.black_out();
    for _ in 0..200 {
        let refusal = transact(&coordinator, &database, MOVES[0]).unwrap_err();
        assert!(refusal.contains("north") && refusal.contains("no answer"), "{refusal}");
    }
    assert!(connecting.load(SeqCst) < 20, "{connecting:?} threads are stuck");
    proxy.point_to(port(0));
    until(|| transact(&coordinator, &database, MOVES[0]).is_ok());
    until(|| servers.money() == [90, 100]);
}

#[test]
fn a_slow_prepare_is_waited_for_as_long_as_the_server_works_on_it() {
    let Some(servers) = Servers::get() else { return };
    let slow = "CREATE OR REPLACE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql
                    AS 'BEGIN PERFORM pg_sleep(3.5); RETURN NULL; END';
                CREATE CONSTRAINT TRIGGER slow AFTER UPDATE ON account INITIALLY DEFERRED
                    FOR EACH ROW EXECUTE FUNCTION slow()";
    connect(0).batch_execute(slow).unwrap();
    let database = north(address(0)).timeout(SHORT);
    transact(&hasty(&database), &database, MOVES[0]).unwrap();
    until(|| servers.money() == [90, 100]);
}

#[test]
fn when_the_user_gives_up_on_a_statement_its_locks_are_freed_and_the_pool_gets_a_closed_connection() {
    let Some(_servers) = Servers::get() else { return };
    let (proxy, runtime, pool) = (Proxy::to(0), runtime(), Arc::<Mutex<Vec<_>>>::default());
    let (address, returned, inside) = (proxy.address(0), pool.clone(), runtime.enter());
    let get = move || {
        let (connecting, pool) = (connect_async(address.clone()), returned.clone());
        async { Ok::<_, Fault>(Lent(Some(connecting.await?), pool)) }
    };
    let database = AsyncPostgres::pooled("north", get).unwrap().timeout(SHORT);
    drop(inside);
    let coordinator = hasty(&database);
    let mut txn = coordinator.begin();
    database.run(&mut txn, MOVES[0]).unwrap();
    proxy.go_silent_at("SELECT 'lost'", true);
    let client = block_on(database.on(&mut txn)).unwrap();
    assert!(block_for(client.batch_execute("SELECT 'lost'"), Duration::from_millis(10)).is_none());
    drop(txn);
    until(|| connect(0).batch_execute("SELECT FROM account FOR UPDATE NOWAIT").is_ok());
    assert!(pool.lock().unwrap().iter().any(|client| client.is_closed()));
}

#[test]
fn a_pool_that_has_run_out_fails_the_caller_and_does_not_stop_recovery() {
    let Some(servers) = Servers::get() else { return };
    let (lend, pool) = mpsc::channel();
    let pool = Mutex::new(pool);
    let database = Postgres::pooled("north", move || pool.lock().unwrap().recv()).unwrap();
    lend.send(Box::new(connect(0))).unwrap();
    block_on(database.prepared()).unwrap();
    let database = database.timeout(3 * SHORT);
    let coordinator = hasty(&database);
    let refusal = transact(&coordinator, &database, MOVES[0]).unwrap_err();
    assert!(refusal.contains("no answer"), "{refusal}");
    let stray = coordinator.begin().id();
    connect(0).batch_execute(&format!("BEGIN; PREPARE TRANSACTION 'entente:{stray}:north'")).unwrap();
    servers.until_nothing_is_prepared();
}
