//! What the present thread is doing, as far as that forbids it to wait.

use std::cell::Cell;

#[derive(Clone, Copy, PartialEq)]
enum Doing {
    UsersWork,
    NodesWork,
    Simulation,
}

crate::sync::thread_local! {
    #[allow(clippy::missing_const_for_thread_local, reason = "loom's macro takes no `const`")]
    static DOING: Cell<Doing> = Cell::new(Doing::UsersWork);
}

/// Whether this thread may wait for a node's tasks to end.
///
/// It may not in the simulator, which has no other thread, nor while it does a node's own work, which those
/// tasks may be waiting for. A waker can drop the last handle to a node in both places.
pub fn may_block() -> bool {
    DOING.with(Cell::get) == Doing::UsersWork
}

/// Runs `work` as part of a simulation. A blocking call that has to wait then panics, where it would hang.
pub fn simulated<R>(work: impl FnOnce() -> R) -> R {
    doing(Doing::Simulation, work)
}

pub(crate) fn is_simulated() -> bool {
    DOING.with(Cell::get) == Doing::Simulation
}

/// Runs `work` as a node's own, such as a task or the delivery of a packet.
pub(crate) fn as_node<R>(work: impl FnOnce() -> R) -> R {
    if is_simulated() { work() } else { doing(Doing::NodesWork, work) }
}

fn doing<R>(what: Doing, work: impl FnOnce() -> R) -> R {
    struct Restore(Doing);

    impl Drop for Restore {
        fn drop(&mut self) {
            DOING.with(|doing| doing.set(self.0));
        }
    }

    let _restore = Restore(DOING.with(|doing| doing.replace(what)));
    work()
}
