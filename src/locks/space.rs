//! The kinds of names.

use entente_mutex_algos::Name;

/// What a name stands for. The same text in two spaces is two things.
#[derive(Clone, Copy, Debug)]
#[repr(u8)]
pub(crate) enum Space {
    Lock,
    Semaphore,
    Election,
    Topic = Name::FIRST_TOPIC_SPACE,
    /// For each election, a topic in which those who campaign with a priority announce it.
    Candidate,
}

impl Space {
    /// The word for the space that `name` is in. Stores keep it in the keys of their fences, so it can't change.
    pub(crate) fn describe(name: &Name) -> &'static str {
        let words = [
            (Self::Lock, "lock"),
            (Self::Semaphore, "semaphore"),
            (Self::Election, "election"),
            (Self::Topic, "topic"),
            (Self::Candidate, "candidate"),
        ];
        words.into_iter().find(|(space, _)| *space as u8 == name.space()).map_or("other", |(_, word)| word)
    }
}
