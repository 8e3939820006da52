//! Prepared transactions that something other than their coordinator has ended, or that a failover has lost.

use std::sync::{Mutex, mpsc};
use std::time::Duration;

use entente_core::wait::block_on;
use entente_io::MemoryStorage;
use entente_txn::commit::postgres::Postgres;
use entente_txn::commit::postgres::driver::{Client, NoTls};
use entente_txn::commit::{Coordinator, Fault, Heuristic, Participant};
use entente_txn::{Error, TransactionId, Vote};

use super::proxy::Proxy;
use super::servers::{MOVES, Servers, address, connect, until};
use super::support::{address_at, beside, builder, north, port, value};

/// A participant that votes when the test tells it how to, so that the test can act between the two phases.
struct LastVoter(Mutex<mpsc::Receiver<bool>>);

impl Participant for LastVoter {
    fn name(&self) -> &str {
        "last"
    }

    async fn prepare(&self, _: TransactionId) -> Result<Vote, Fault> {
        if self.0.lock().unwrap().recv()? { Ok(Vote::Prepared) } else { Err("it votes against".into()) }
    }

    async fn commit(&self, _: TransactionId) -> Result<(), Fault> {
        Ok(())
    }

    async fn abort(&self, _: TransactionId) -> Result<(), Fault> {
        Ok(())
    }

    async fn prepared(&self) -> Result<Vec<TransactionId>, Fault> {
        Ok(Vec::new())
    }
}

struct Scene {
    database: Postgres,
    storage: MemoryStorage,
    coordinator: Coordinator,
    vote: mpsc::Sender<bool>,
}

impl Scene {
    fn new(address: String, patience: Duration) -> Self {
        Self::on(MemoryStorage::new(), address, patience)
    }

    fn on(storage: MemoryStorage, address: String, patience: Duration) -> Self {
        let (database, (vote, votes)) = (north(address), mpsc::channel());
        let builder = builder(std::slice::from_ref(&database)).participant(LastVoter(votes.into()));
        let coordinator = builder.patience(patience).open(storage.clone()).unwrap();
        Self { database, storage, coordinator, vote }
    }

    /// Cuts the power, and starts again with no memory but the log.
    fn restart(self, address: String) -> Self {
        self.storage.power_cut();
        entente_txn::internal::CoordinatorControl::of(&self.coordinator).halt();
        self.coordinator.close();
        Self::on(self.storage.clone(), address, PATIENT)
    }

    /// Starts a commit, and waits until the server has prepared it and answered.
    fn prepare(&self) -> (TransactionId, impl Future<Output = Result<(), Error>> + use<>) {
        let mut txn = self.coordinator.begin();
        self.database.on(&mut txn).unwrap().batch_execute(MOVES[0]).unwrap();
        txn.enlist("last").unwrap();
        let (id, commit) = (txn.id(), txn.commit_async());
        let answered = format!(
            "SELECT count(*) FROM pg_stat_activity WHERE state = 'idle' AND query LIKE 'PREPARE %:{id}:%'"
        );
        until(|| value(&mut connect(0), &answered) == "1");
        (id, commit)
    }

    /// Has the last participant vote yes, and waits until the `COMMIT PREPARED` has met silence.
    fn commit_into_silence(&self, proxy: &Proxy, reaches_the_server: bool) {
        proxy.go_silent_at("COMMIT PREPARED", reaches_the_server);
        self.vote.send(true).unwrap();
        until(|| proxy.has_gone_silent());
    }

    fn listed(&self) -> Vec<(TransactionId, Heuristic)> {
        self.coordinator.heuristic_outcomes().iter().map(|it| (it.id, it.found)).collect()
    }

    /// A coordinator that closes waits for the answers to the commits that it is delivering.
    fn listed_once_closed(self) -> Vec<(TransactionId, Heuristic)> {
        self.coordinator.close();
        self.listed()
    }
}

/// With this patience a caller waits for the database's answer, however slow the machine is.
const PATIENT: Duration = Duration::from_secs(60);
const HASTY: Duration = Duration::from_millis(200);

fn by_hand(verb: &str, id: TransactionId) {
    connect(0).batch_execute(&format!("{verb} PREPARED 'entente:{id}:north'")).unwrap();
}

#[track_caller]
fn assert_half(end: Result<(), Error>, what: &str) {
    let says = |cause: &str| cause.contains("north") && cause.contains(what);
    assert!(matches!(&end, Err(Error::Unknown { cause, .. }) if says(cause)), "{end:?}");
}

#[test]
fn a_commit_that_finds_its_branch_rolled_back_by_hand_is_reported_until_it_is_forgotten() {
    let Some(_servers) = Servers::get() else { return };
    let scene = Scene::new(address(0), PATIENT);
    let (id, commit) = scene.prepare();
    by_hand("ROLLBACK", id);
    scene.vote.send(true).unwrap();
    assert_half(block_on(commit), "rolled back");
    assert_eq!(scene.listed(), [(id, Heuristic::RolledBack)]);

    let scene = scene.restart(address(0));
    assert_eq!(scene.listed(), [(id, Heuristic::RolledBack)]);
    scene.coordinator.forget_heuristic_outcome(id).unwrap();
    assert!(scene.coordinator.forget_heuristic_outcome(id).is_err());
    assert_eq!(scene.restart(address(0)).listed_once_closed(), []);
}

#[test]
fn a_branch_that_was_ended_by_hand_as_it_is_then_decided_raises_no_alarm() {
    let Some(_servers) = Servers::get() else { return };
    let scene = Scene::new(address(0), PATIENT);
    for (verb, commits) in [("COMMIT", true), ("ROLLBACK", false)] {
        let (id, commit) = scene.prepare();
        by_hand(verb, id);
        scene.vote.send(commits).unwrap();
        let end = block_on(commit);
        assert!(matches!((&end, commits), (Ok(()), true) | (Err(Error::Unavailable(_)), false)), "{end:?}");
    }
    assert_eq!(scene.listed(), []);
}

#[test]
fn a_commit_that_is_repeated_after_a_crash_is_reported_only_if_its_branch_was_rolled_back() {
    let Some(servers) = Servers::get() else { return };
    for rolled_back in [false, true] {
        let proxy = Proxy::to(0);
        let scene = Scene::new(proxy.address(0), PATIENT);
        let (id, _commit) = scene.prepare();
        scene.commit_into_silence(&proxy, !rolled_back);
        if rolled_back {
            by_hand("ROLLBACK", id);
        }
        servers.until_nothing_is_prepared();
        let scene = scene.restart(address(0));
        until(|| scene.listed().is_empty() != rolled_back);
        assert_eq!(
            scene.listed_once_closed(),
            Vec::from_iter(rolled_back.then_some((id, Heuristic::RolledBack)))
        );
    }
}

#[test]
fn an_abort_that_finds_its_branch_committed_by_hand_is_reported() {
    let Some(_servers) = Servers::get() else { return };
    let scene = Scene::new(address(0), PATIENT);
    let (id, commit) = scene.prepare();
    by_hand("COMMIT", id);
    scene.vote.send(false).unwrap();
    assert_half(block_on(commit), "has committed");
    assert_eq!(scene.restart(address(0)).listed(), [(id, Heuristic::Committed)]);
}

#[test]
fn a_branch_that_is_committed_by_hand_while_its_abort_cannot_get_through_is_reported() {
    let Some(_servers) = Servers::get() else { return };
    let proxy = Proxy::to(0);
    let scene = Scene::new(proxy.address(0), HASTY);
    let (id, commit) = scene.prepare();
    proxy.black_out();
    drop(scene.database.clone().timeout(HASTY));
    scene.vote.send(false).unwrap();
    until(|| block_on(scene.database.prepared()).is_err());
    assert!(matches!(block_on(commit), Err(Error::Unavailable(_))));
    by_hand("COMMIT", id);
    proxy.point_to(port(0));
    until(|| scene.listed() == [(id, Heuristic::Committed)]);
}

/// Promotes the standby, and commits so much there that it hands out the lost transaction's number again.
fn promote(standby: u16) -> Client {
    let mut client = Client::connect(&address_at(0, standby), NoTls).unwrap();
    assert_eq!(value(&mut client, "SELECT pg_promote()"), "t");
    (0..50).for_each(|_| client.batch_execute("INSERT INTO mark VALUES (1)").unwrap());
    client
}

#[test]
fn a_branch_that_a_failover_loses_is_reported_though_its_number_is_used_again() {
    let Some(servers) = Servers::get() else { return };
    let (proxy, standby) = (Proxy::to(0), beside(&servers, "standby"));
    let mut promoted = promote(standby);
    let scene = Scene::new(proxy.address(0), PATIENT);
    let (id, commit) = scene.prepare();
    scene.commit_into_silence(&proxy, false);
    let number = value(&mut connect(0), "SELECT transaction FROM pg_prepared_xacts");
    assert_eq!(value(&mut promoted, &format!("SELECT txid_status({number})")), "committed");
    proxy.point_to(standby);
    proxy.hang_up();
    assert_half(block_on(commit), "rolled back");
    assert_eq!(scene.listed(), [(id, Heuristic::RolledBack)]);
}

#[test]
fn a_commit_that_is_repeated_on_an_unrelated_server_is_not_called_rolled_back() {
    let Some(servers) = Servers::get() else { return };
    // As after a dump and a restore, the new server hasn't come as far as the transaction's number.
    let number = |client: &mut Client| value(client, "SELECT txid_current()").parse::<u64>().unwrap();
    let (mut old, ahead) = (connect(0), number(&mut connect(1)) + 100);
    while number(&mut old) < ahead {}

    let proxy = Proxy::to(0);
    let scene = Scene::new(proxy.address(0), PATIENT);
    let (id, commit) = scene.prepare();
    scene.commit_into_silence(&proxy, true);
    servers.until_nothing_is_prepared();
    proxy.point_to(port(1));
    proxy.hang_up();
    assert!(matches!(block_on(commit), Err(Error::Unknown { .. })));
    assert_eq!(scene.listed(), [(id, Heuristic::Unknown)]);
}

#[test]
fn a_failover_to_a_standby_that_has_the_branch_or_its_commit_raises_no_alarm() {
    let Some(servers) = Servers::get() else { return };
    for (reaches_the_server, money) in [(true, "90"), (false, "80")] {
        let (proxy, standby) = (Proxy::to(0), beside(&servers, "standby"));
        let scene = Scene::new(proxy.address(0), PATIENT);
        let (_, commit) = scene.prepare();
        scene.commit_into_silence(&proxy, reaches_the_server);
        until(|| servers.prepared(0).is_empty() == reaches_the_server);
        let end = value(&mut connect(0), "SELECT pg_current_wal_flush_lsn()");
        let caught_up = format!("SELECT count(*) FROM pg_stat_replication WHERE replay_lsn >= '{end}'");
        until(|| value(&mut connect(0), &caught_up) == "1");
        let mut promoted = promote(standby);
        proxy.point_to(standby);
        proxy.hang_up();
        block_on(commit).unwrap();
        assert_eq!(value(&mut promoted, "SELECT money FROM account"), money);
        assert_eq!(scene.listed_once_closed(), []);
    }
}

#[test]
fn a_role_with_no_rights_of_its_own_gets_the_same_report_even_if_it_may_not_see_the_log() {
    let Some(_servers) = Servers::get() else { return };
    let function = "EXECUTE ON FUNCTION pg_control_system()";
    let role =
        "DO $$ BEGIN CREATE ROLE clerk LOGIN PASSWORD 'clerk'; EXCEPTION WHEN duplicate_object THEN END $$";
    connect(0).batch_execute(&format!("{role}; GRANT ALL ON account TO clerk")).unwrap();
    for rights in [format!("REVOKE {function} FROM PUBLIC"), format!("GRANT {function} TO PUBLIC")] {
        connect(0).batch_execute(&rights).unwrap();
        let scene = Scene::new(format!("{} user=clerk password=clerk", address(0)), PATIENT);
        let (id, commit) = scene.prepare();
        by_hand("ROLLBACK", id);
        scene.vote.send(true).unwrap();
        assert_half(block_on(commit), "rolled back");
    }
}
