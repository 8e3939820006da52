//! What the manual says of `PREPARE TRANSACTION`, and what users do around it.

use std::fs;
use std::time::Duration;

use entente_io::{FileStorage, LocalNetwork, MemoryStorage, SystemClock};
use entente_sim::conformance::check_participant;
use entente_txn::commit::postgres::driver::{Client, NoTls};
use entente_txn::commit::postgres::{AsyncPostgres, Postgres};
use entente_txn::commit::{Coordinator, Fault, Outcome};
use entente_txn::{Error, Operations};

use super::servers::{MOVES, Servers, address, connect, databases, transfer, until};
use super::support::{connect_async, coordinator, value};

#[test]
fn it_passes_the_conformance_suite_under_the_longest_name() {
    let Some(_servers) = Servers::get() else { return };
    let checked = check_participant(
        || Ok(Postgres::pooled(&"n".repeat(64), || Client::connect(&address(0), NoTls).map(Box::new))?),
        |database, txn, number| {
            Ok(database.on(txn)?.batch_execute(&format!("INSERT INTO mark VALUES ({number})"))?)
        },
        |_, number| {
            Ok(connect(0).query_opt("SELECT FROM mark WHERE number = $1", &[&(number as i64)])?.is_some())
        },
    );
    checked.unwrap();
}

#[test]
fn a_name_that_could_be_more_than_text_is_refused() {
    for name in ["", "a'; DROP TABLE account; --", "a:b", "ü", &"n".repeat(65)] {
        let refused = Postgres::new(name, || Err("it is never called"));
        assert!(matches!(refused, Err(Error::Invalid(why)) if why.contains("1 to 64 letters")), "{name}");
    }
}

#[test]
fn two_databases_and_a_store_commit_together_or_not_at_all() {
    let Some(servers) = Servers::get() else { return };
    let (databases, mut done) = (databases(), 0);
    let coordinator = coordinator(&databases);
    let mut once_more = || {
        coordinator.try_transact(|txn| {
            txn.on(0).put("log", [done], "moved")?;
            transfer(&databases, txn)
        })?;
        done += 1;
        Ok::<_, Fault>(())
    };
    // The eleventh would overdraw the account.
    while once_more().is_ok() {}
    servers.until_nothing_is_prepared();
    assert_eq!((servers.money(), coordinator.store().begin().scan("log", ..).unwrap().len()), ([0, 200], 10));
}

#[test]
fn a_transaction_that_has_failed_or_ended_on_its_connection_votes_against() {
    let Some(servers) = Servers::get() else { return };
    let databases = databases();
    let coordinator = coordinator(&databases);
    for (sql, why) in
        [("SELECT 1 / 0", "statements failed"), ("ROLLBACK", "was ended"), ("ROLLBACK; BEGIN", "was ended")]
    {
        let mut txn = coordinator.begin();
        transfer(&databases, &mut txn).unwrap();
        let _swallowed = databases[1].on(&mut txn).unwrap().batch_execute(sql);
        let refusal = txn.commit().unwrap_err().to_string();
        assert!(refusal.contains("south") && refusal.contains(why), "{refusal}");
        servers.until_nothing_is_prepared();
        assert_eq!(servers.money(), [100, 100]);
    }
}

#[test]
fn nothing_is_prepared_under_a_role_that_recovery_would_not_have() {
    let Some(servers) = Servers::get() else { return };
    let databases = databases();
    let coordinator = coordinator(&databases);
    let transfer_and = |sql| {
        coordinator.try_transact(|txn| {
            transfer(&databases, txn)?;
            Ok::<_, Fault>(databases[1].on(txn)?.batch_execute(sql)?)
        })
    };
    let refusal = transfer_and("SET LOCAL ROLE pg_monitor").unwrap_err().to_string();
    assert!(refusal.contains("south") && refusal.contains("role was changed"), "{refusal}");
    transfer_and("SET LOCAL ROLE pg_monitor; RESET ROLE").unwrap();
    servers.until_nothing_is_prepared();
    assert_eq!(servers.money(), [90, 110]);
}

#[test]
fn a_nested_transaction_is_a_savepoint() {
    let Some(servers) = Servers::get() else { return };
    let databases = databases();
    let coordinator = coordinator(&databases);
    let mut txn = coordinator.begin();
    for keep in [false, true, false] {
        let mut child = txn.nested().unwrap();
        transfer(&databases, &mut child).unwrap();
        if keep {
            child.commit().unwrap();
        } else {
            databases[0].on(&mut child).unwrap().batch_execute("SELECT 1 / 0").unwrap_err();
        }
    }
    txn.commit().unwrap();
    servers.until_nothing_is_prepared();
    assert_eq!(servers.money(), [90, 110]);
}

#[test]
fn a_serialization_failure_at_prepare_is_retried() {
    let Some(_servers) = Servers::get() else { return };
    let (databases, mut rival, mut tries) = (databases(), connect(0), 0);
    let skew = "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; INSERT INTO mark SELECT count(*) FROM mark";
    let committed = coordinator(&databases).try_transact(|txn| {
        tries += 1;
        databases[0].on(txn)?.batch_execute(skew)?;
        if tries == 1 {
            rival.batch_execute(&format!("BEGIN; {skew}; COMMIT"))?;
        }
        Ok::<_, Fault>(())
    });
    assert_eq!((committed.ok(), tries), (Some(()), 2));
}

#[test]
fn a_server_without_prepared_transactions_is_named_with_the_setting() {
    let Some(servers) = Servers::get() else { return };
    servers.control("restart", 1, Some("max_prepared_transactions=0"));
    let databases = databases();
    let coordinator = coordinator(&databases);
    let refusal =
        coordinator.try_transact(|txn| transfer(&databases, txn)).map_err(|error| error.to_string());
    servers.control("restart", 1, None);
    let says = |it: &String| it.contains("south") && it.contains("max_prepared_transactions");
    assert!(refusal.as_ref().is_err_and(says), "{refusal:?}");
    // Its idle connections have died with the server.
    coordinator.try_transact(|txn| transfer(&databases, txn)).unwrap();
    servers.until_nothing_is_prepared();
    assert_eq!(servers.money(), [90, 110]);
}

#[test]
fn recovery_touches_nobody_elses_prepared_transactions() {
    let Some(servers) = Servers::get() else { return };
    let theirs = ["entente:05.0.ab:north", "entente:5.0.ab:north", "entente:5.0.ab:other", "payroll"];
    for gid in theirs {
        connect(0)
            .batch_execute(&format!("BEGIN; INSERT INTO mark VALUES (1); PREPARE TRANSACTION '{gid}'"))
            .unwrap();
    }
    let builder =
        Coordinator::builder().patience(Duration::from_millis(20)).participant(databases()[0].clone());
    let (coordinator, id) = (builder.open(MemoryStorage::new()).unwrap(), "5.0.ab".parse().unwrap());
    until(|| !coordinator.unclaimed().is_empty());
    assert_eq!(coordinator.unclaimed().iter().map(|it| it.id).collect::<Vec<_>>(), [id]);
    assert_eq!(coordinator.in_doubt(), []);
    let refusal = coordinator.force_outcome_dangerously(id, Outcome::Aborted).unwrap_err().to_string();
    assert!(refusal.contains("another cluster's"), "{refusal}");
    assert_eq!(servers.prepared(0), theirs);
    coordinator.force_unclaimed_dangerously(id, Outcome::Aborted).unwrap();
    until(|| servers.prepared(0) == [theirs[0], theirs[2], theirs[3]]);
}

#[test]
fn branches_that_a_stored_log_left_prepared_are_finished_as_it_decided() {
    let Some(servers) = Servers::get() else { return };
    // In this log of node 1, 69 has committed, 71 has not, and 72 has yet to be confirmed.
    let directory = tempfile::tempdir().unwrap();
    for file in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples/commit-v1")).unwrap() {
        let file = file.unwrap();
        fs::copy(file.path(), directory.path().join(file.file_name())).unwrap();
    }
    for time in [69, 71, 72] {
        let prepare = format!("PREPARE TRANSACTION 'entente:{time}.1.ab:database'");
        connect(0).batch_execute(&format!("BEGIN; INSERT INTO mark VALUES ({time}); {prepare}")).unwrap();
    }
    let database = Postgres::new("database", || Client::connect(&address(0), NoTls)).unwrap();
    let (transport, storage) =
        (LocalNetwork::new([1]).transport(1), FileStorage::open(directory.path()).unwrap());
    let coordinator =
        Coordinator::builder().participant(database).start(1, transport, SystemClock, storage).unwrap();
    servers.until_nothing_is_prepared();
    assert_eq!(value(&mut connect(0), "SELECT array_agg(number ORDER BY number) FROM mark"), "{69,72}");
    assert_eq!(coordinator.heuristic_outcomes(), []);
}

#[test]
fn it_works_inside_a_tokio_service() {
    let Some(servers) = Servers::get() else { return };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let databases = [0, 1].map(|at| {
        let _inside = runtime.enter();
        AsyncPostgres::new(["north", "south"][at], move || connect_async(address(at))).unwrap()
    });
    let coordinator = coordinator(&databases);
    let tasks = [true, false, true, true].map(|goes_through| {
        let (coordinator, [north, south]) = (coordinator.clone(), databases.clone());
        runtime.spawn(async move {
            coordinator
                .try_transact_async(async move |txn| {
                    north.on(txn).await?.batch_execute(MOVES[0]).await?;
                    south.on(txn).await?.batch_execute(MOVES[1]).await?;
                    if goes_through { Ok(()) } else { Err(Fault::from("on second thoughts")) }
                })
                .await
        })
    });
    assert_eq!(tasks.map(|task| runtime.block_on(task).unwrap().is_ok()), [true, false, true, true]);
    assert_eq!(servers.money(), [70, 130]);
    runtime.block_on(async { drop((coordinator, databases)) });
}
