//! Periodic jobs.

use std::time::Duration;

use entente::{Error, MissedTicks, txn};
use entente_sim::{now, sleep, timeout};

use super::{replicated, roles};
use crate::plan::LEASE;

/// Much longer than the wall clocks of two processes differ by.
const PERIOD: Duration = Duration::from_secs(60);

#[test]
fn a_tick_whose_runner_is_lost_is_run_again_under_the_same_key_and_the_old_runner_cannot_finish_it() {
    replicated(2).check(3, async |cluster| {
        roles(&cluster).await;
        let job = |id: u64| cluster.node(id).periodic("report", PERIOD, MissedTicks::Skip);
        let first = job(101)?.wait_async().await?;
        let mut second = cluster.spawn_outside(job(102)?.wait_async());
        assert!(timeout(PERIOD / 2, &mut second).await.is_err());

        cluster.pause(101);
        let paused = now();
        let second = second.await.unwrap()?;
        assert!(now() - paused < LEASE.mul_f32(1.25));
        assert_eq!((second.key(), first.attempt(), second.attempt()), (first.key(), 1, 2));
        cluster.resume(101);
        let due = first.due();
        assert!(matches!(first.finish_async().await, Err(Error::Transaction(txn::Error::Fenced { .. }))));
        second.finish_async().await?;

        let next = job(101)?.wait_async().await?;
        assert_eq!((next.due(), next.attempt()), (due + PERIOD, 1));
        assert!(cluster.node(101).runtime().wall_clock() >= next.due());
        Ok(())
    });
}

#[test]
fn ticks_that_were_missed_are_all_run_or_only_the_latest() {
    for (missed, expected) in [(MissedTicks::CatchUp, [1, 2, 3]), (MissedTicks::Skip, [3, 4, 5])] {
        replicated(0).check(1, async move |cluster| {
            let job = cluster.node(1).periodic("report", PERIOD, missed)?;
            let first = job.wait_async().await?;
            let origin = first.due();
            first.finish_async().await?;
            sleep(PERIOD.mul_f32(3.5)).await;
            for periods in expected {
                let tick = job.wait_async().await?;
                assert_eq!(tick.due(), origin + periods * PERIOD);
                tick.finish_async().await?;
            }
            Ok(())
        });
    }
}
