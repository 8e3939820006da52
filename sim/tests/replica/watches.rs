//! Watches whose revision is outside what their node's copy has.

use entente::replica::WatchError;
use entente_sim::sleep;

use crate::script::{SECOND, Script, TIMEOUT, finished, replicated};

#[test]
fn a_watch_that_falls_behind_the_history_says_so() {
    replicated(3).configure(|node| node.replica(|store| store.history(5000))).check(1, async |cluster| {
        cluster.ready().await;
        cluster.churn(1).await;
        let error = cluster.watch(2, 0).await.unwrap().unwrap_err();
        let WatchError::Compacted { after: 0, oldest } = error else { panic!("{error}") };

        // The history is part of a snapshot.
        cluster.wipe(2);
        cluster.start(2)?;
        cluster.ready().await;
        assert_eq!(cluster.watch(2, oldest + 1).await.unwrap().unwrap().revision, oldest + 2);
        Ok(())
    });
}

#[test]
fn a_watch_from_a_revision_that_was_never_reached_is_refused_and_stays_so() {
    replicated(3).check(1, async |cluster| {
        cluster.ready().await;
        assert_eq!(cluster.write(1, 21).await, 21);
        for (id, after) in [(1, 22), (2, 22), (3, u64::MAX)] {
            assert!(matches!(cluster.watch(id, after).await, Some(Err(WatchError::Compacted { .. }))));
        }

        // It is checked when it is made, and not when it is first waited for.
        let mut watch = cluster.replica(2).watch("t", .., 25)?;
        sleep(SECOND).await;
        cluster.write(1, 10).await;
        let outcomes = [watch.wait_async().await, watch.wait_async().await];
        assert!(outcomes.iter().all(|it| matches!(it, Err(WatchError::Compacted { .. }))), "{outcomes:?}");
        Ok(())
    });
}

#[test]
fn a_watch_that_is_ahead_of_a_lagging_copy_waits_for_it() {
    replicated(3).check(1, async |cluster| {
        let [leader, behind, _] = cluster.roles().await;
        cluster.write(leader, 21).await;
        cluster.partition([behind]);
        cluster.write(leader, 3).await;
        let [mut valid, mut invalid] = [23, 25].map(|after| cluster.watch(behind, after));
        sleep(5 * TIMEOUT).await;
        assert!(finished(&mut valid).await.is_none() && finished(&mut invalid).await.is_none());

        cluster.heal();
        assert_eq!(valid.await.unwrap().unwrap().revision, 24);
        assert!(matches!(invalid.await, Some(Err(WatchError::Compacted { after: 25, .. }))));
        Ok(())
    });
}

/// There are more watches than one step looks at, and more revisions of other keys than it passes over.
#[test]
fn each_of_many_watches_gets_its_own_change() {
    replicated(3).check(1, async |cluster| {
        cluster.ready().await;
        let (replica, start) = (cluster.replica(2), cluster.write(1, 0).await);
        let first = cluster.write(1, 30).await + 1;
        let watch = |number: u64| {
            let key = format!("w{number}");
            let mut watch = replica.watch("t", &key..=&key, start).unwrap();
            cluster.spawn(2, async move |_| watch.wait_async().await)
        };
        let watches: Vec<_> = (0..50).map(watch).collect();
        for (number, mut watch) in (0..).zip(watches) {
            cluster.put(2, &format!("w{number}"), "v").await?;
            sleep(SECOND / 50).await;
            assert_eq!(finished(&mut watch).await.unwrap().unwrap().revision, first + number);
        }
        Ok(())
    });
}
