//! Keeping a blocked caller's thread from waking an executor's tasks.
//!
//! A caller that reads the transport also delivers the answers to others. If its thread is an executor's, a task that
//! it wakes may be queued for that very thread, as tokio does, and so not run until the caller is done. The caller may
//! in turn be waiting for that task. So such wakers are set aside, for another thread to wake.

use std::cell::RefCell;
use std::mem;
use std::task::Waker;

use super::Parker;

std::thread_local! {
    /// The reading caller's own waker, and those that were set aside.
    static DIVERTED: RefCell<Option<(Waker, Vec<Waker>)>> = const { RefCell::new(None) };
}

/// While it lives, this thread wakes only threads.
pub(crate) struct Diversion(());

impl Diversion {
    pub(crate) fn begin(own: &Waker) -> Self {
        _ = DIVERTED.try_with(|it| it.replace(Some((own.clone(), Vec::new()))));
        Self(())
    }

    /// The wakers that have been set aside since the last call.
    pub(crate) fn take(&self) -> Vec<Waker> {
        let taken = DIVERTED.try_with(|it| it.borrow_mut().as_mut().map(|(_, wakers)| mem::take(wakers)));
        taken.ok().flatten().unwrap_or_default()
    }
}

impl Drop for Diversion {
    fn drop(&mut self) {
        let left = DIVERTED.try_with(RefCell::take).ok().flatten();
        left.into_iter().flat_map(|(_, wakers)| wakers).for_each(super::wake);
    }
}

/// Gives `waker` back, unless it has been set aside.
#[inline]
pub(super) fn divert(waker: Waker) -> Option<Waker> {
    let mut waker = Some(waker);
    _ = DIVERTED.try_with(|it| {
        if let Some((own, diverted)) = &mut *it.borrow_mut() {
            diverted.extend(waker.take_if(|waker| waker.data() != own.data() && !Parker::owns(waker)));
        }
    });
    waker
}
