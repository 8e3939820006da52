//! Packets that wait for other callers' still leave.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Wake};

use entente::Operations;
use entente_sim::{cluster, demand, sleep, timeout};

use crate::plan::LEASE;

#[derive(Default)]
struct IsWoken(AtomicBool);

impl Wake for IsWoken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

#[test]
fn a_shutdown_frees_its_keys_at_once_though_a_caller_is_yet_to_take_its_answer() {
    cluster(3).check(3, async |cluster| {
        cluster.ready().await;
        let (mut open, mut other) = (cluster.node(1).begin(), cluster.node(1).begin());
        open.on(2).get_for_update_async("t", "key").await?;
        let (mut site, is_woken) = (other.on(3), Arc::<IsWoken>::default());
        let mut read = pin!(site.get_async("t", "key"));
        assert!(read.as_mut().poll(&mut Context::from_waker(&is_woken.clone().into())).is_pending());
        while !is_woken.0.load(Ordering::Relaxed) {
            sleep(LEASE / 100_000).await;
        }
        cluster.shutdown(1).await;
        let mut next = cluster.node(2).store().begin();
        demand!(timeout(LEASE / 2, next.put_async("t", "key", "1")).await.is_ok(), "the key is still locked");
        Ok(())
    });
}
