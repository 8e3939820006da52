//! The kinds of names.

use std::fmt;
use std::str::FromStr;

use entente_mutex_algos::Name;
use serde::{Deserialize, Serialize};

use crate::error::Error;

/// What a name stands for. The same text under two kinds is two things.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
#[repr(u8)]
pub enum LockKind {
    /// A [lock](crate::Node::lock). Shards and periodic jobs are held as locks too.
    Lock,
    /// A [semaphore](crate::Node::semaphore).
    Semaphore,
    /// An [election](crate::Node::election).
    Election,
    /// One key of a [topic](crate::Topic), such as a place in a group.
    Topic = Name::FIRST_TOPIC_SPACE,
    /// For each election, a topic in which those who campaign with a priority announce it.
    Candidate,
}

impl LockKind {
    /// Stores keep these words in the keys of their fences, so they can't change.
    const WORDS: [(Self, &str); 5] = [
        (Self::Lock, "lock"),
        (Self::Semaphore, "semaphore"),
        (Self::Election, "election"),
        (Self::Topic, "topic"),
        (Self::Candidate, "candidate"),
    ];

    fn in_space(space: u8) -> Option<(Self, &'static str)> {
        Self::WORDS.into_iter().find(|(kind, _)| *kind as u8 == space)
    }

    pub(crate) fn of(name: &Name) -> Option<Self> {
        Self::in_space(name.space()).map(|(kind, _)| kind)
    }

    /// The word for the kind of `name`.
    pub(crate) fn describe(name: &Name) -> &'static str {
        Self::in_space(name.space()).map_or("other", |(_, word)| word)
    }
}

impl fmt::Display for LockKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::in_space(*self as u8).map_or("other", |(_, word)| word))
    }
}

impl FromStr for LockKind {
    type Err = Error;

    /// The kind that displays so, in any letter case.
    fn from_str(text: &str) -> Result<Self, Error> {
        let found = Self::WORDS.into_iter().find(|(_, word)| word.eq_ignore_ascii_case(text.trim()));
        found.map(|(kind, _)| kind).ok_or_else(|| {
            let words = Self::WORDS.map(|(_, word)| word).join(", ");
            Error::Invalid(format!("no kind of lock is called {text:?}: choose from {words}"))
        })
    }
}

/// A name with its kind. It is made from a pair of the two, or from a text alone, which names a lock.
#[derive(Clone, Copy, Debug)]
pub struct LockName<'a>(LockKind, &'a str);

impl LockName<'_> {
    pub(crate) fn parse(self) -> Result<Name, Error> {
        Ok(Name::in_space(self.0 as u8, self.1)?)
    }
}

impl<'a, T: AsRef<str> + ?Sized> From<&'a T> for LockName<'a> {
    fn from(name: &'a T) -> Self {
        Self(LockKind::Lock, name.as_ref())
    }
}

impl<'a, T: AsRef<str> + ?Sized> From<(LockKind, &'a T)> for LockName<'a> {
    fn from((kind, name): (LockKind, &'a T)) -> Self {
        Self(kind, name.as_ref())
    }
}
