//! What a caller can do while it has the runner's lock.

use std::mem;
use std::task::Waker;

use super::{Host, State};
use crate::runtime::cork::Stepper;
use crate::wait::After;
use crate::{Input, Member, NodeId, Protocol, StorageError, Time};

/// A runner's protocol and host, while its lock is held.
pub struct Turn<'a, P: Protocol, H> {
    pub(super) state: &'a mut State<P, H>,
    pub(super) after: &'a mut After,
    pub(super) stepper: Stepper,
}

impl<P: Protocol, H: Host<P>> Turn<'_, P, H> {
    /// Hands the protocol a request, unless the runner has stopped. The host has had the events that
    /// follow at once by the time this returns.
    pub fn request(&mut self, request: P::Request) {
        self.input(Input::Request(request));
    }

    /// Fires the timers that are due, which after a pause may not have happened yet.
    pub fn tick(&mut self) {
        self.input(Input::Tick);
    }

    /// Says that the caller may well make a request next, as after a release. If callers have lately
    /// done so within microseconds, this turn's packets wait for that request, for 1 ms at most.
    pub fn expect_more(&mut self) {
        self.stepper = Stepper::ReturningCaller;
    }

    /// Says that nobody waits for what this turn sends. It leaves with the next packet, or after 20 ms.
    pub fn send_later(&mut self) {
        self.stepper = Stepper::UnhurriedCaller;
    }

    /// Leaves what this turn sends to [`Runner::block_on`](super::Runner::block_on), which the caller must call next.
    pub fn send_when_blocked(&mut self) {
        self.stepper = Stepper::BlockingCaller;
    }

    /// Whether requests are still handled.
    pub fn is_running(&self) -> bool {
        self.state.running
    }

    /// The host.
    pub fn host(&mut self) -> &mut H {
        &mut self.state.host
    }

    /// The host, with the place for what must wait until the lock is released.
    pub fn host_and_after(&mut self) -> (&mut H, &mut After) {
        (&mut self.state.host, self.after)
    }

    /// This node in this incarnation.
    pub fn me(&self) -> Member {
        self.state.driver.me()
    }

    /// The peers that this node can't talk to for a known reason, such as other settings. A reason that
    /// hasn't come up for a minute is left out.
    pub fn refusals(&self) -> impl Iterator<Item = (NodeId, &str)> {
        self.state.driver.refusals()
    }

    /// The protocol, to look at.
    pub fn protocol(&self) -> &P {
        self.state.driver.protocol()
    }

    /// The time of this turn.
    pub fn now(&self) -> Time {
        self.state.now
    }

    pub(super) fn input(&mut self, input: Input<P>) {
        let State { driver, host, running: true, now, .. } = self.state else { return };
        driver.step(*now, input, &mut |event| host.on_event(event, self.after));
    }

    pub(super) fn receive(&mut self, from: NodeId, packet: &[u8]) {
        let State { driver, host, running: true, now, .. } = self.state else { return };
        driver.receive(*now, from, packet, &mut |event| host.on_event(event, self.after));
    }

    pub(super) fn stop(&mut self, failure: Option<&StorageError>) {
        if mem::take(&mut self.state.running) {
            let timer_task = self.state.timer_task.take().map(|(waker, _)| waker);
            timer_task.into_iter().chain(self.state.disk_task.take()).for_each(Waker::wake);
            self.state.host.on_stop(failure, self.after);
        }
    }
}
