//! What a node relies on when its replica founds a store or changes the voters.

use entente_core::NodeId;

use super::stepper::{SECOND, Stepper};
use crate::protocol::{Plan, Request};
use crate::state::Roster;

#[test]
fn a_store_is_founded_only_once_that_is_allowed_and_never_with_a_diskless_voter() {
    for diskless in [None, Some(1), Some(2)] {
        let mut stepper = Stepper::with_plans(2, 0, |id, plan| Plan {
            awaits_permission: true,
            diskless: diskless == Some(id),
            ..plan
        });
        assert!(stepper.consensus(1).log().is_blank());
        [1, 2].into_iter().for_each(|id| stepper.request(id, Request::AllowFounding));
        stepper.pass(2 * SECOND);
        let leader = stepper.consensus(2).leader().map(|leader| leader.node);
        assert_eq!(leader, diskless.is_none().then_some(NodeId(1)), "with {diskless:?} diskless");
        assert_eq!(stepper.consensus(1).log().is_blank(), diskless.is_some());
    }
}

/// Node 2 is made a voter and is then removed again. Once the replica says that it follows the second roster, its
/// node may stop node 2, so Raft must not go on to make the first change after all.
#[test]
fn no_change_of_voters_begins_while_a_later_roster_is_in_the_log() {
    let roster = |version, last| Roster { version, voters: (1..=last).map(NodeId).collect() };
    let mut stepper = Stepper::with_plans(2, 0, |_, plan| Plan { roster: roster(0, 1), ..plan });
    stepper.request(1, Request::SetVoters(roster(1, 2)));
    stepper.hung.insert(1);
    stepper.request(1, Request::SetVoters(roster(2, 1)));
    for round in 0..20 {
        if round == 5 {
            stepper.hung.clear();
        }
        stepper.pass(SECOND / 10);
        let members = stepper.consensus(1).metrics(|metrics| metrics.membership_config.clone());
        assert_eq!((members.voter_ids().count(), members.nodes().count()), (1, 2));
    }
}

/// Its node is cut off as soon as the change is reported, so it can't wait for the next tick.
#[test]
fn a_leader_that_loses_its_vote_hands_over_as_the_change_is_committed() {
    let mut stepper = Stepper::new(3, 0);
    stepper.request(1, Request::SetVoters(Roster { version: 1, voters: [2, 3].map(NodeId).into() }));
    while stepper.consensus(2).applied().membership.voter_ids().count() == 3 {
        assert!(stepper.consensus(1).term_as_leader().is_some());
        stepper.pass(SECOND / 1000);
    }
    stepper.pass(SECOND / 1000);
    assert!([2, 3].iter().any(|id| stepper.consensus(*id).term_as_leader().is_some()));
}

/// A commit is on nodes 1 and 2. Node 2 is wiped, and node 1 goes away. A `Node` would not even admit node 2 then,
/// but a replica that runs alone has only this rule.
#[test]
fn a_wiped_replica_and_one_that_missed_a_commit_elect_no_leader() {
    let mut stepper = Stepper::new(3, 0);
    stepper.isolated = Some(3);
    stepper.write(1);
    assert_eq!(stepper.consensus(1).applied().state.data.revision, 1);
    stepper.isolated = Some(1);
    stepper.start(2, 100, Plan { peers: [1, 3].map(NodeId).into(), ..Plan::default() });
    stepper.pass(5 * SECOND);
    assert_eq!(stepper.consensus(3).leader(), None);

    stepper.isolated = None;
    stepper.pass(5 * SECOND);
    assert!((1..=3).all(|id| stepper.consensus(id).applied().state.data.revision == 1));
}
