//! Asking who holds what, and how each member is.

use std::collections::BTreeSet;

use entente::mutex_algos::AnyAlgorithm;
use entente::{LockKind, NodeId};
use entente_sim::{cluster, sleep};

use super::staffed;
use crate::plan::LEASE;

#[test]
fn holders_and_waiters_are_told_with_owner_process_token_and_time_and_a_cached_lock_is_free() {
    for name in AnyAlgorithm::NAMES {
        let algorithm: AnyAlgorithm = name.parse().unwrap();
        cluster(3).configure(move |node| node.mutex(algorithm.clone())).check(1, async |cluster| {
            let (operator, _) = staffed(&cluster).await?;
            let owner = cluster.node(1).owner().named("nightly");
            let guard = owner.lock_async("report").await?;
            for waiter in [3, 2] {
                sleep(LEASE).await;
                cluster.spawn(waiter, async |node| node.lock_async("report").await.map(drop));
            }
            sleep(LEASE).await;

            let state = operator.lock_state_async("report").await?;
            let [holder] = &state.holders[..] else { panic!("{state:?}") };
            assert_eq!(holder.to_string(), "`nightly` in machine 1 (node 1)");
            assert_eq!((holder.owner, holder.token), (Some(owner.id()), Some(guard.token())));
            let all = state.holders.iter().chain(&state.waiters);
            let told = Vec::from_iter(all.map(|it| (it.node.0, it.duration.as_secs_f64().round())));
            assert_eq!(told, [(1, 3.0), (3, 2.0), (2, 1.0)]);

            drop(guard);
            sleep(LEASE).await;
            let state = operator.lock_state_async("report").await?;
            assert!(state.is_free() && state.waiters.is_empty(), "{state:?}");
            assert!(operator.list_locks_async("", None).await?.locks.is_empty());
            Ok(())
        });
    }
}

#[test]
fn pages_list_each_name_with_the_prefix_once() {
    for name in ["centralized", "naimi-trehel"] {
        cluster(3).configure(move |node| node.mutex(name.parse::<AnyAlgorithm>().unwrap())).check(
            1,
            async |cluster| {
                let ((operator, _), mut guards) = (staffed(&cluster).await?, Vec::new());
                let names = (0..9000)
                    .map(|nth| (nth % 3 + 1, format!("{}/{nth}", if nth < 1500 { "jobs" } else { "rows" })));
                let requests = names.map(|(id, name)| cluster.node(id).lock_async(&name));
                guards.extend(futures_util::future::try_join_all(requests).await?);
                let _term = cluster.node(2).election("jobs/boss").campaign_async("").await?;

                let (mut listed, mut pages, mut after) = (BTreeSet::new(), 0, None);
                while pages == 0 || after.is_some() {
                    let page = operator.list_locks_async("jobs/", after).await?;
                    assert!(page.locks.len() <= 512 && page.locks.iter().all(|it| it.holders.len() == 1));
                    assert!(page.locks.into_iter().all(|it| listed.insert((it.kind, it.name))));
                    (pages, after) = (pages + 1, page.next);
                    // Other names come and go between the pages.
                    guards.truncate(guards.len() - 100);
                }
                let jobs = (0..1500).map(|nth| (LockKind::Lock, format!("jobs/{nth}")));
                assert_eq!(listed, jobs.chain([(LockKind::Election, "jobs/boss".into())]).collect());
                assert!(pages >= 3 && operator.list_locks_async("none/", None).await?.locks.is_empty());
                Ok(())
            },
        );
    }
}

#[test]
fn every_member_is_asked_for_its_status_even_with_no_majority() {
    cluster(3).check(2, async |cluster| {
        cluster.join(7)?;
        let (operator, [leader, second, third]) = staffed(&cluster).await?;
        let status = operator.cluster_status_async().await?;
        let told = status.members.iter().map(|it| (it.id.0, it.votes, it.ready, it.leader));
        assert!(told.eq([1, 2, 3, 7].map(|id| (id, id < 7, true, Some(NodeId(leader))))), "{status:?}");
        assert!(status.silent.is_empty());

        [leader, second].into_iter().for_each(|id| cluster.crash(id));
        sleep(3 * LEASE).await;
        let status = operator.cluster_status_async().await?;
        let [last] = &status.members[..] else { panic!("{status:?}") };
        assert!(last.id.0 == third && !last.ready && last.summary.contains("no majority"), "{last:?}");
        assert_eq!(status.silent.len(), 2);
        Ok(())
    });
}
