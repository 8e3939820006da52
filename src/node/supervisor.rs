//! A node's own two tasks: one ties its parts together while it runs, and one stops all of them in the end.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use entente_core::internal::measure::Share;
use entente_core::runtime::Failure;
use entente_core::wait::{After, Watcher};
use entente_deadlock::Victim;
use entente_election::views::{ClusterSettings, Request};

use super::parts::Parts;
use super::start::commit_timeout;
use super::status::refusals;
use crate::cluster::host::Membership;
use crate::data::replica::Relay;
use crate::error::Error;
use crate::locks::detector::victim_in;

/// How long a node that has failed waits for its logs to close. The disk may be the cause, and never answer.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// Waits for a reason to stop, and then stops every part. It waits for no part's lock until then.
pub(super) fn supervise(parts: Arc<Parts>) -> impl Future<Output = ()> {
    let ending = Ending(parts.clone());
    async move {
        parts.begin_stop(reason_to_stop(&parts).await);
        let why = parts.stopping.get().unwrap_or(Error::ShutDown);
        let has_failed = matches!(why, Error::Storage(_) | Error::Failed(_));
        if !matches!(why, Error::ShutDown) {
            tracing::error!(node = %parts.id, %why, "the node is stopping");
            // The stores give this as their reason. If there was a failure already, that one stands.
            parts.runtime.fail(Failure::Other(why.to_string()));
        }
        if has_failed || parts.multiplexer.is_muted() {
            parts.commit().halt();
        }
        if parts.multiplexer.is_muted() {
            parts.replica.iter().for_each(|replica| replica.halt());
        }
        let mut closing = pin!(close_logs(&parts));
        let timeout = if has_failed { CLOSE_TIMEOUT } else { Duration::MAX };
        let is_closed = parts.runtime.timeout(timeout, &mut closing).await.is_some();
        drop(ending);
        if !is_closed {
            // The directory is freed if the disk ever answers.
            closing.await;
        }
    }
}

async fn reason_to_stop(parts: &Parts) -> Error {
    let mut stopping = pin!(parts.stopping.until(Option::clone));
    let mut failed = pin!(parts.runtime.failed());
    poll_fn(|cx| match stopping.as_mut().poll(cx) {
        Poll::Pending => failed.as_mut().poll(cx).map(Error::from),
        stopping => stopping,
    })
    .await
}

/// The coordinator goes first, since its last commits may need the replicated store.
async fn close_logs(parts: &Parts) {
    parts.commit().close().await;
    if let Some(replica) = &parts.replica {
        replica.close().await;
    }
    parts.views.halt();
    parts.views.stopped().await;
    let _closed_once_unlocked = parts.storage.lock().take();
}

/// When dropped, it halts whatever still runs and says that the node has stopped. So no caller waits for ever,
/// even if the supervisor panics or its runtime drops it.
struct Ending(Arc<Parts>);

impl Drop for Ending {
    fn drop(&mut self) {
        let parts = &self.0;
        let halt = || {
            parts.views.halt();
            parts.commit().halt();
            parts.replica.iter().for_each(|replica| replica.halt());
            parts.multiplexer.stop();
        };
        if catch_unwind(AssertUnwindSafe(halt)).is_err() {
            tracing::error!(node = %parts.id, "a part of the node panicked as it was stopped");
        }
        parts.stopped.set(Some(parts.stopping.get().unwrap_or(Error::ShutDown)), &mut After::new());
    }
}

/// What wakes the relay.
enum News<R> {
    Stopping,
    Membership(Membership),
    /// The replicated store has made progress, and these tell the views of it.
    Progress(Vec<R>),
    Tick,
}

/// Passes on what each part needs to know of the others: at once when that changes, and twice a lease.
pub(super) async fn relay(parts: Arc<Parts>, own_victim: Victim) {
    let (membership, stopping) =
        (Watcher::new(parts.membership.clone()), Watcher::new(parts.stopping.clone()));
    let mut replica = parts.replica.as_ref().map(Relay::new);
    let (mut known, mut tick) = (Membership::default(), parts.runtime.sleep(Duration::ZERO));
    let mut sessions = Share::of("entente_sessions");
    loop {
        let news = poll_fn(|cx| {
            if stopping.poll(cx, |why| why.is_some().then_some(())).is_ready() {
                Poll::Ready(News::Stopping)
            } else if let Poll::Ready(new) = membership.poll(cx, |now| (*now != known).then(|| now.clone())) {
                Poll::Ready(News::Membership(new))
            } else if let Some(Poll::Ready(requests)) = replica.as_mut().map(|it| it.poll_progress(cx)) {
                Poll::Ready(News::Progress(requests))
            } else {
                Pin::new(&mut tick).poll(cx).map(|()| News::Tick)
            }
        });
        match news.await {
            News::Stopping => return,
            News::Membership(new) => {
                if let Some(settings) = new.settings.as_ref().filter(|_| new.settings != known.settings) {
                    let victim = victim_in(settings.named()).unwrap_or(own_victim);
                    parts.commit().configure(commit_timeout(settings.lease()), victim);
                    replica.iter().for_each(|replica| replica.on_lease(settings.lease()));
                    tick = parts.runtime.sleep(Duration::ZERO);
                }
                known = new;
                if let (Some(_), Some(roster)) = (known.cluster, &known.roster) {
                    parts.commit().write_off(roster.removed().iter().copied());
                    replica.iter().for_each(|replica| replica.on_roster(roster));
                }
            }
            News::Progress(requests) => {
                parts.views.turn(|turn| requests.into_iter().for_each(|request| turn.request(request)));
            }
            News::Tick => {
                let period = parts.lease(ClusterSettings::lease) / 2;
                tick = parts.runtime.sleep(period);
                if !parts.id.is_client() {
                    check_health(&parts, &mut sessions);
                }
                if let Some(replica) = replica.as_mut().filter(|it| it.is_running()) {
                    parts
                        .runtime
                        .timeout(period, replica.on_tick(&parts.coordinator, refusals(&parts)))
                        .await;
                }
            }
        }
    }
}

/// Notes whether the node is in a view, for its readiness, counts its sessions, and tells the views if a write is slow.
fn check_health(parts: &Parts, sessions: &mut Share) {
    let is_slow = parts.writing_for() > parts.lease(ClusterSettings::lease);
    parts.views.turn(|turn| {
        if turn.protocol().serving().is_some() {
            *parts.last_in_view.lock() = Some(turn.now());
        }
        sessions.set(turn.protocol().open_sessions().try_into().unwrap_or(i32::MAX));
        if is_slow {
            turn.request(Request::ProbeDisk);
        }
    });
}
