//! An operator that asks as soon as it has started, while it is still connecting to some of the voters.

use entente::{Declined, Error, Node};
use entente_sim::{Cluster, Machine, Violation, cluster, sleep, timeout};

use super::{staffed, until};
use crate::plan::LEASE;

const NEWCOMER: u64 = 200;

/// Starts an operator that has heard of the leader from the other voters, and has yet to meet it. It also gives the
/// leader, whose packets are held back.
async fn ahead_of_its_handshake(cluster: &Cluster) -> Result<(Node, u64), Violation> {
    let (_, [leader, ..]) = staffed(cluster).await?;
    cluster.add(NEWCOMER, Machine::operator().through(1..=3));
    cluster.hold(leader, NEWCOMER);
    let operator = cluster.start(NEWCOMER)?;
    until(|| operator.is_ready()).await;
    Ok((operator, leader))
}

/// Makes a call, and lets the handshake end a moment later. The answer must come without any timeout running out.
async fn ask<T>(cluster: &Cluster, leader: u64, call: impl Future<Output = T>) -> Result<T, Violation> {
    let network = cluster.clone();
    cluster.spawn_outside(async move {
        sleep(LEASE / 20).await;
        network.release(leader, NEWCOMER);
    });
    timeout(LEASE / 2, call).await.map_err(|_| Violation::new("the call was lost"))
}

#[test]
fn a_change_is_confirmed_by_a_leader_that_is_met_only_afterwards() {
    cluster(3).check(3, async |cluster| {
        let (operator, leader) = ahead_of_its_handshake(&cluster).await?;
        ask(&cluster, leader, operator.readmit_async(7)).await?.map_err(Violation::from)
    });
}

#[test]
fn a_question_is_answered_by_a_leader_that_is_met_only_afterwards() {
    cluster(3).check(3, async |cluster| {
        let (operator, leader) = ahead_of_its_handshake(&cluster).await?;
        let _guard = cluster.node(leader).lock_async("x").await?;
        assert_eq!(ask(&cluster, leader, operator.lock_state_async("x")).await??.holders.len(), 1);
        Ok(())
    });
}

#[test]
fn a_voter_that_is_met_only_afterwards_is_not_called_silent() {
    cluster(3).check(3, async |cluster| {
        let (operator, leader) = ahead_of_its_handshake(&cluster).await?;
        assert_eq!(ask(&cluster, leader, operator.cluster_status_async()).await??.silent, []);
        Ok(())
    });
}

#[test]
fn a_change_is_given_up_as_soon_as_the_leader_that_was_asked_has_restarted() {
    cluster(3).check(3, async |cluster| {
        let (operator, [leader, ..]) = staffed(&cluster).await?;
        let asked = cluster.spawn_outside(async move { operator.readmit_async(7).await });
        cluster.bounce(leader)?;
        let outcome = timeout(2 * LEASE, asked).await;
        assert!(matches!(outcome, Ok(Some(Err(Error::Change(Declined::Unconfirmed))))), "{outcome:?}");
        Ok(())
    });
}
