//! The same guards under every algorithm.

use std::time::Duration;

use entente::election::AnyElection;
use entente::mutex_algos::AnyAlgorithm;
use entente::{Error, Node, block_on};

use crate::support::{poll_once, together};

#[test]
fn one_builder_call_picks_an_algorithm_and_guards_work_the_same() {
    for (mutex, election) in AnyAlgorithm::NAMES.iter().zip(AnyElection::NAMES.iter().cycle()) {
        let cluster = Node::local_cluster_with(3, |it| {
            let it = it.lease(Duration::from_secs(4)).mutex(mutex.parse::<AnyAlgorithm>().unwrap());
            it.election(election.parse::<AnyElection>().unwrap())
        });
        let cluster = cluster.unwrap();
        together(cluster.iter());

        let first = cluster[0].lock("a").unwrap();
        assert!(matches!(cluster[1].try_lock("a"), Err(Error::Busy { .. })), "{mutex}");
        let mut waiting = cluster[2].lock_async("a");
        assert!(poll_once(&mut waiting).is_pending(), "{mutex}");
        let token = first.token();
        drop(first);
        assert!(block_on(waiting).unwrap().token() > token, "{mutex}");

        match cluster[0].request("b").shared().wait() {
            Ok(_) => assert_eq!(*mutex, "centralized"),
            Err(error) => {
                assert!(
                    matches!(error, Error::Unsupported { .. }) && error.to_string().contains(mutex),
                    "{error}"
                );
            }
        }
    }
}
