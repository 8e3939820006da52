//! Users of the replicated store alone: calls on single keys, and a watch.

use entente::replica::WatchError;
use entente::txn::Error;
use entente::{Node, Operations};
use entente_sim::{rng, sleep};

use super::outcome_of;
use crate::checks::{Call, Return, TABLE, number};
use crate::plan::LEASE;
use crate::scenario::Scenario;

/// Makes one call on the register that is in use.
pub(super) async fn use_register(scenario: &Scenario, node: &Node) {
    let Ok(replica) = node.replica() else { return };
    let value = scenario.ledger.borrow_mut().next_number();
    let (register, last) = scenario.registers.borrow().key_for(value);
    let call = rng().pick(&[Call::Get, Call::Get, Call::Put(value), Call::CompareAndSet(last, value)]);
    let (mut txn, key, text) = (replica.begin(), format!("register {register}"), value.to_string());
    let id = matches!(call, Call::Put(_)).then(|| txn.id());
    scenario.registers.borrow_mut().called(register, value, call, id);
    let result = async {
        Ok::<_, Error>(match call {
            Call::Get => Return::Value(txn.get_async(TABLE, &key).await?.as_deref().map(number)),
            Call::Put(_) => {
                txn.put_async(TABLE, &key, text).await?;
                txn.commit_async().await.map(|()| Return::Set(true))?
            }
            Call::CompareAndSet(expected, _) => {
                let expected = expected.map(|expected| expected.to_string().into_bytes());
                let set =
                    replica.compare_and_set_async(TABLE, &key, expected.as_deref(), Some(text.as_bytes()));
                Return::Set(set.await?)
            }
        })
    }
    .await;
    match result {
        Ok(returned) => scenario.registers.borrow_mut().returned(register, value, returned),
        Err(_) => scenario.registers.borrow_mut().ended(value, outcome_of(&result)),
    }
}

/// Follows the whole store from where the watch on this machine last stood. That may end only if the node stops.
pub(super) async fn watch(scenario: &Scenario, node: &Node) {
    let id = scenario.cluster.machine_of(node.id()).expect("it is running");
    let after = scenario.revisions.borrow().position(id);
    let Ok(mut watch) = node.replica().and_then(|replica| replica.watch(TABLE, .., after)) else { return };
    let error = loop {
        match watch.wait_async().await {
            Ok(change) => {
                scenario.must(scenario.revisions.borrow_mut().watched(id, change.revision, change.writes))
            }
            Err(error) => break error,
        }
    };
    if !matches!(error, WatchError::Compacted { .. }) {
        sleep(LEASE).await;
        if scenario.cluster.stopped(id).is_some() {
            return;
        }
    }
    scenario.cluster.fail(scenario.violation(format_args!("the watch on node {id} failed: {error}")));
}
