//! Bugs that tests plant, to show that the checkers find them. Other builds have none.

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Bug {
    /// A node answers a read from its own copy, without asking the leader.
    StaleReads,
    /// A commit that is sent again is taken for a new one.
    AppliesTwice,
    /// A scan isn't checked at commit.
    Phantoms,
    /// Entries are acknowledged before they are synced.
    NoSync,
    /// A wiped node takes itself for the voter that it was.
    Amnesia,
}

#[cfg(test)]
thread_local! {
    pub(crate) static PLANTED: std::cell::Cell<Option<Bug>> = const { std::cell::Cell::new(None) };
}

impl Bug {
    #[cfg(test)]
    pub(crate) fn is_planted(self) -> bool {
        PLANTED.get() == Some(self)
    }

    #[cfg(not(test))]
    pub(crate) const fn is_planted(self) -> bool {
        false
    }
}
