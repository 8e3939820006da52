//! The two tasks of a runner.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;

use super::{Host, Shared};
use crate::runtime::Failure;
use crate::runtime::mailbox::Mail;
use crate::wait::{After, Watch};
use crate::{Batch, Input, Log, PeerEvent, Protocol};

/// Counts a task from when it is spawned until it has ended or been dropped.
pub(super) struct Counted(Arc<Watch<usize>>);

impl Counted {
    pub(super) fn new(tasks: &Arc<Watch<usize>>) -> Self {
        tasks.update(&mut After::new(), |tasks| *tasks += 1);
        Self(tasks.clone())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.update(&mut After::new(), |tasks| *tasks -= 1);
    }
}

impl<P: Protocol, H: Host<P>> Shared<P, H> {
    /// Fires timers, and handles the packets in the mailbox if there is one.
    pub(super) async fn fire_timers(self: Arc<Self>) {
        let (mut mail, mut _sleep) = (Mail::default(), None);
        poll_fn(|cx| {
            if let Some(mailbox) = &self.mailbox {
                mailbox.collect(&mut mail, cx.waker());
            }
            self.turn(|turn| {
                turn.state.timer_task = None;
                mail.admitted.iter().for_each(|&peer| turn.state.driver.greet(peer));
                mail.packets().for_each(|(from, packet)| turn.receive(from, packet));
                mail.gone.iter().for_each(|&client| turn.input(Input::Peer(client, PeerEvent::Gone)));
                turn.tick();
            });
            mail.clear();

            let mut state = self.state.lock();
            if !state.running {
                return Poll::Ready(());
            }
            let deadline = state.deadline();
            state.timer_task = Some((cx.waker().clone(), deadline));
            drop(state);
            if Pin::new(_sleep.insert(self.runtime.sleep_until(deadline))).poll(cx).is_ready() {
                cx.waker().wake_by_ref();
            }
            Poll::Pending
        })
        .await;
    }

    /// Whatever gathers during one write goes into the next, which is how syncs are grouped.
    pub(super) async fn write_batches(self: Arc<Self>, mut log: Box<dyn Log>) {
        while let Some(batch) = self.next_batch().await {
            *self.write_began.lock() = Some(self.runtime.now());
            self.runtime.disk().await;
            let written = batch.write(&mut *log);
            *self.write_began.lock() = None;
            match written {
                Ok(syncs) => self.turn(|turn| turn.input(Input::Synced(syncs))),
                Err(failure) => {
                    tracing::error!(%failure, "stopping, since the log takes no more writes");
                    self.runtime.fail(Failure::Storage(failure.clone()));
                    return self.turn(|turn| turn.stop(Some(&failure)));
                }
            }
        }
    }

    /// Waits until a batch is due. Once the runner has stopped it gives what is left, and then `None`.
    fn next_batch(&self) -> impl Future<Output = Option<Batch>> {
        poll_fn(|cx| {
            let mut state = self.state.lock();
            if state.running && !state.driver.has_batch() {
                state.disk_task = Some(cx.waker().clone());
                return Poll::Pending;
            }
            Poll::Ready(state.driver.batch())
        })
    }
}
