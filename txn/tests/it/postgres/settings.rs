//! What a transaction leaves behind in its session, and what PostgreSQL refuses to prepare.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use entente_txn::Error;
use entente_txn::commit::postgres::Postgres;
use entente_txn::commit::postgres::driver::{Client, NoTls};
use entente_txn::commit::{Coordinator, Fault};

use super::servers::{MOVES, Servers, address, connect, databases, transfer};
use super::support::{Lent, address_at, beside, coordinator, north, value};

const LEAKS: &str = "SET statement_timeout = '7min'; SET search_path = pg_catalog; SET app.user_id = 'ann';
                     SELECT set_config('work_mem', '77MB', false); SET ROLE pg_monitor; SET LOCAL ROLE NONE";
const SHOW: &str = "SELECT concat_ws(' | ', current_setting('statement_timeout'), current_setting('search_path'),
                    current_setting('work_mem'), current_user, nullif(current_setting('app.user_id', true), ''))";

fn run(coordinator: &Coordinator, database: &Postgres, sql: &str) {
    coordinator.try_transact(|txn| Ok::<_, Fault>(database.on(txn)?.batch_execute(sql)?)).unwrap();
}

fn show(coordinator: &Coordinator, database: &Postgres, sql: &str) -> String {
    coordinator.try_transact(|txn| Ok::<_, Fault>(value(database.on(txn)?, sql))).unwrap()
}

fn connect_with(settings: &str) -> Result<Client, Fault> {
    let mut client = Client::connect(&address(0), NoTls)?;
    client.batch_execute(settings)?;
    Ok(client)
}

#[test]
fn a_plain_set_ends_with_its_transaction_and_the_connections_own_settings_stay() {
    let Some(_servers) = Servers::get() else { return };
    let own = r#"SET search_path = "it's; \ü", public; SET statement_timeout = '5min'"#;
    let database = Postgres::new("north", move || connect_with(own)).unwrap();
    let coordinator = coordinator(std::slice::from_ref(&database));
    let (expected, session) = (value(&mut connect_with(own).unwrap(), SHOW), "SELECT pg_backend_pid()");
    let first = show(&coordinator, &database, session);
    run(&coordinator, &database, LEAKS);
    assert_eq!(show(&coordinator, &database, SHOW), expected);

    let mut txn = coordinator.begin();
    database.on(&mut txn).unwrap().batch_execute(&format!("{LEAKS}; COMMIT")).unwrap();
    txn.commit().unwrap_err();
    assert_eq!(show(&coordinator, &database, SHOW), expected);
    assert_eq!(show(&coordinator, &database, session), first, "the connection was not used again");
}

#[test]
fn a_pooled_connection_goes_back_with_the_settings_that_it_came_with() {
    let Some(_servers) = Servers::get() else { return };
    let clients: Vec<_> = (0..4).map(|_| connect_with("SET work_mem = '5MB'").unwrap()).collect();
    let pool = Arc::new(Mutex::new(clients));
    let (expected, lender) = (value(&mut pool.lock().unwrap()[0], SHOW), pool.clone());
    let get = move || Ok::<_, Fault>(Lent(lender.lock().unwrap().pop(), lender.clone()));
    let database = Postgres::pooled("north", get).unwrap();
    let coordinator = coordinator(std::slice::from_ref(&database));
    run(&coordinator, &database, LEAKS);
    let shown: BTreeSet<_> = pool.lock().unwrap().iter_mut().map(|client| value(client, SHOW)).collect();
    assert_eq!(shown, [expected].into());
}

#[test]
fn a_connection_keeps_its_role_and_the_custom_settings_that_are_read_named_or_given_at_login() {
    let Some(_servers) = Servers::get() else { return };
    let readers = "CREATE POLICY own ON mark USING (number::text = current_setting('app.in_policy'));
                   CREATE OR REPLACE FUNCTION who() RETURNS text LANGUAGE sql
                       AS $$ SELECT current_setting('app.in_function', true) $$;
                   CREATE OR REPLACE VIEW whose AS SELECT current_setting('app.in_view', true);
                   ALTER TABLE mark ADD author text DEFAULT current_setting('app.in_default', true)";
    connect(0).batch_execute(readers).unwrap();
    let names = ["in_policy", "in_function", "in_view", "in_default", "named", "at_login"];
    let set = move |count, to| {
        names[..count].iter().map(|it| format!("SET app.{it} = '{to}';")).collect::<String>()
    };
    let connect = move || {
        let mut client = Client::connect(&format!("{} options=-capp.at_login=own", address(0)), NoTls)?;
        client.batch_execute(&format!("{} SET ROLE pg_monitor", set(5, "own"))).map(|()| client)
    };
    let database =
        Postgres::new("north", connect).unwrap().keep_setting("app.named").keep_setting("it's no name");
    let coordinator = coordinator(std::slice::from_ref(&database));
    run(&coordinator, &database, &set(6, "leaked"));
    let shown = names.map(|name| show(&coordinator, &database, &format!("SHOW app.{name}")));
    assert_eq!(shown, ["own"; 6]);
    assert_eq!(show(&coordinator, &database, "SELECT current_user"), "pg_monitor");
}

#[test]
fn a_deferred_trigger_still_sees_what_its_transaction_has_set() {
    let Some(servers) = Servers::get() else { return };
    let audit = "CREATE OR REPLACE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql
                     AS $$ BEGIN INSERT INTO mark VALUES (current_setting('app.batch')::int); RETURN NULL; END $$;
                 CREATE CONSTRAINT TRIGGER audit AFTER UPDATE ON account INITIALLY DEFERRED
                     FOR EACH ROW EXECUTE FUNCTION audit()";
    connect(0).batch_execute(audit).unwrap();
    let database = north(address(0));
    run(
        &coordinator(std::slice::from_ref(&database)),
        &database,
        &format!("SET app.batch = 7; {}", MOVES[0]),
    );
    servers.until_nothing_is_prepared();
    assert_eq!(value(&mut connect(0), "SELECT number FROM mark"), "7");
}

#[test]
fn behind_pgbouncer_a_plain_set_reaches_no_other_client() {
    let Some(servers) = Servers::get() else { return };
    let pooler = address_at(0, beside(&servers, "pgbouncer"));
    let mut other = Client::connect(&pooler, NoTls).unwrap();
    let (expected, database) = (value(&mut other, SHOW), north(pooler));
    run(&coordinator(std::slice::from_ref(&database)), &database, &format!("{}; {LEAKS}", MOVES[0]));
    assert_eq!(value(&mut other, SHOW), expected);
    servers.until_nothing_is_prepared();
    assert_eq!(servers.money(), [90, 100]);
}

#[test]
fn behind_pgbouncer_the_manuals_timeout_for_a_fence_holds_in_its_transaction_and_in_no_other() {
    let Some(servers) = Servers::get() else { return };
    let pooler = address_at(0, beside(&servers, "pgbouncer"));
    let [mut holder, mut other] = [(); 2].map(|()| Client::connect(&pooler, NoTls).unwrap());
    let manual = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/fencing.md")).unwrap();
    let advice = manual.lines().find(|line| line.starts_with("SET ")).unwrap();
    let show = "SHOW idle_in_transaction_session_timeout";
    assert_eq!(value(&mut holder, &format!("BEGIN; {advice} {show}; COMMIT")), "2s");
    assert_eq!(value(&mut other, show), "0");
}

#[test]
fn what_forbids_a_prepare_is_named_with_what_to_do_instead() {
    let Some(servers) = Servers::get() else { return };
    let databases = databases();
    let coordinator = coordinator(&databases);
    for (sql, cause) in [
        ("NOTIFY news", "NOTIFY"),
        ("CREATE TEMPORARY TABLE scratch (number int)", "temporary"),
        ("DECLARE rows CURSOR WITH HOLD FOR SELECT 1", "WITH HOLD"),
    ] {
        let mut txn = coordinator.begin();
        transfer(&databases, &mut txn).unwrap();
        databases[1].on(&mut txn).unwrap().batch_execute(sql).unwrap();
        let end = txn.commit();
        let says = |it: &str| ["south", cause, "after the commit"].iter().all(|words| it.contains(words));
        assert!(matches!(&end, Err(Error::Invalid(why)) if says(why)), "{end:?}");
        servers.until_nothing_is_prepared();
        assert_eq!(servers.money(), [100, 100]);
    }
}
