//! What the transport's thread sleeps behind, so that a caller can read the sockets without its waking.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use mio::Registry;

cfg_select! {
    target_os = "linux" => {
        use std::os::fd::OwnedFd;

        use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
        use rustix::event::Timespec;

        /// An epoll set with one entry: the set that has the sockets. Shutting the gate disables that entry. Opening it
        /// wakes the thread only if the sockets have events.
        pub(super) struct Gate {
            outer: OwnedFd,
            sockets: Arc<Registry>,
        }

        impl Gate {
            pub(super) const CAN_SHUT: bool = true;

            pub(super) fn new(sockets: Arc<Registry>) -> io::Result<Self> {
                let outer = epoll::create(CreateFlags::CLOEXEC)?;
                epoll::add(&outer, &sockets, EventData::new_u64(0), EventFlags::IN)?;
                Ok(Self { outer, sockets })
            }

            pub(super) fn shut(&self) {
                self.watch(EventFlags::empty());
            }

            pub(super) fn open(&self) {
                self.watch(EventFlags::IN);
            }

            fn watch(&self, events: EventFlags) {
                // Changing an entry allocates nothing, and both sets are open.
                epoll::modify(&self.outer, &self.sockets, EventData::new_u64(0), events).expect("the entry is there");
            }

            /// Sleeps until it is open and the sockets have events, or for `timeout`.
            pub(super) fn wait(&self, timeout: Duration) {
                let mut event = [std::mem::MaybeUninit::uninit()];
                // The only error to expect is a signal, and returning early does no harm.
                _ = epoll::wait(&self.outer, &mut event, Timespec::try_from(timeout).ok().as_ref());
            }
        }
    }
    _ => {
        /// A gate that can't be shut, so only the transport's thread reads.
        pub(super) struct Gate;

        impl Gate {
            pub(super) const CAN_SHUT: bool = false;

            pub(super) fn new(_: Arc<Registry>) -> io::Result<Self> {
                Ok(Self)
            }

            pub(super) fn shut(&self) {}

            pub(super) fn open(&self) {}

            pub(super) fn wait(&self, _: Duration) {}
        }
    }
}
