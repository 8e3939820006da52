//! Tasks that campaign in a named election, and that follow it.

use entente::mutex_algos::Mode;
use entente::{Leader, Node, NodeId};
use entente_sim::{Violation, demand, sleep};

use super::locks::{Held, excuse, is_served};
use crate::plan::LEASE;
use crate::scenario::Scenario;

/// The election's name. Each node campaigns with its own id as the value.
pub(crate) const POST: &str = "post";

pub(super) async fn campaign(scenario: &Scenario, node: &Node) {
    match node.election(POST).campaign_async(&node.id().to_string()).await {
        Ok(term) => {
            scenario.must(scenario.observations.borrow_mut().won(term.token(), node.id()));
            let _held =
                Held::new(scenario, node, (POST, Mode::EXCLUSIVE, term.token()), move || term.remaining());
            sleep(LEASE / 20).await;
        }
        Err(error) => excuse(scenario, node, error),
    }
}

pub(super) async fn ask_who_leads(scenario: &Scenario, node: &Node) {
    match node.election(POST).leader_async().await {
        Ok(leader) => scenario.must(check(scenario, node, leader.as_ref())),
        Err(error) => excuse(scenario, node, error),
    }
}

/// Follows the election until its last term has ended.
pub(super) async fn observe(scenario: &Scenario, node: &Node) {
    struct Observing<'a>(&'a Scenario, NodeId);

    impl Drop for Observing<'_> {
        fn drop(&mut self) {
            self.0.observations.borrow_mut().left(self.1);
        }
    }

    let saw = |term| scenario.must(scenario.observations.borrow_mut().saw(node.id(), term));
    let _observing = Observing(scenario, node.id());
    saw(None);
    let followed = async {
        let mut observer = node.election(POST).observe()?;
        while !scenario.observations.borrow().is_last_term {
            let leader = observer.changed_async().await?;
            scenario.must(check(scenario, node, leader.as_ref()));
            saw(leader.as_ref().map(Leader::token));
            if leader.is_some() && scenario.observations.borrow().is_last_term {
                scenario.cluster.fail(Violation::new(format!("{leader:?} was seen after the last term")));
            }
        }
        Ok(())
    };
    followed.await.unwrap_or_else(|error| excuse(scenario, node, error));
}

fn check(scenario: &Scenario, node: &Node, leader: Option<&Leader>) -> Result<(), Violation> {
    demand!(is_served(scenario, node), "a client was told {leader:?} under a peer algorithm");
    let Some(leader) = leader else { return Ok(()) };
    demand!(leader.value() == leader.node().to_string(), "{leader:?} has another node's value");
    scenario.observations.borrow_mut().won(leader.token(), leader.node())
}
