//! The kinds of names.

use entente_mutex_algos::Name;

/// What a name stands for. The same text in two spaces is two things.
#[derive(Clone, Copy)]
pub(crate) enum Space {
    Lock,
    Semaphore,
    Election,
}

impl Space {
    pub(crate) fn describe(name: &Name) -> &'static str {
        ["lock", "semaphore", "election"].get(usize::from(name.space())).copied().unwrap_or("other")
    }
}
