//! What can be locked, and how.

use std::fmt;
use std::sync::Arc;

use crate::Error;
use crate::kv::key::{Key, Span};

/// How a resource is held.
///
/// | | IS | IX | S | SIX | X |
/// |---|---|---|---|---|---|
/// | **IS** | yes | yes | yes | yes | |
/// | **IX** | yes | yes | | | |
/// | **S** | yes | | yes | | |
/// | **SIX** | yes | | | | |
/// | **X** | | | | | |
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// IS: some of what is below will be read.
    IntentionShared,
    /// IX: some of what is below will be written.
    IntentionExclusive,
    /// S: it is read, with all that is below.
    Shared,
    /// SIX: it is read, and some of what is below will be written.
    SharedIntentionExclusive,
    /// X: it is written, with all that is below.
    Exclusive,
}

use Mode::{
    Exclusive as X, IntentionExclusive as IX, IntentionShared as IS, Shared as S,
    SharedIntentionExclusive as SIX,
};

impl Mode {
    pub(super) const ALL: [Self; 5] = [IS, IX, S, SIX, X];

    /// Whether two owners can hold a resource at once in these modes.
    pub const fn is_compatible_with(self, other: Self) -> bool {
        match (self, other) {
            (X, _) | (_, X) => false,
            (IS, _) | (_, IS) | (IX, IX) | (S, S) => true,
            _ => false,
        }
    }

    /// The weakest mode that allows all that both do.
    pub(super) fn join(self, other: Self) -> Self {
        match (self, other) {
            (X, _) | (_, X) => X,
            (IS, mode) | (mode, IS) => mode,
            _ if self == other => self,
            _ => SIX,
        }
    }

    /// The intention mode that an owner needs on every level above, to hold a resource in this mode.
    pub(super) fn intention(self) -> Self {
        if matches!(self, IS | S) { IS } else { IX }
    }

    /// Whether holding a resource in this mode is as good as holding all below it in `below`.
    pub(crate) fn covers(self, below: Self) -> bool {
        self == X || (matches!(self, S | SIX) && matches!(below, IS | S))
    }
}

/// The database, a table or a record. It need not exist anywhere.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Resource(pub(crate) Level);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Level {
    Database,
    /// A table, named by its lowest key.
    Table(Key),
    Record(Key),
    /// The keys of one table from the first up to, but without, the second.
    Range(Arc<(Key, Key)>),
}

impl Level {
    pub(super) fn range(span: &Span) -> Self {
        Self::Range(Arc::new((span.start.clone(), span.end.clone())))
    }

    /// Its lowest key, if it is a part of a table.
    #[inline]
    pub(super) fn key(&self) -> Option<&Key> {
        match self {
            Self::Database | Self::Table(_) => None,
            Self::Record(key) => Some(key),
            Self::Range(range) => Some(&range.0),
        }
    }
}

impl Resource {
    /// Everything.
    pub const fn database() -> Self {
        Self(Level::Database)
    }

    /// A table, with all its records.
    pub fn table(name: &str) -> Result<Self, Error> {
        Key::new(name, &[]).map(|key| Self(Level::Table(key)))
    }

    /// One record.
    pub fn record(table: &str, key: impl AsRef<[u8]>) -> Result<Self, Error> {
        Key::new(table, key.as_ref()).map(|key| Self(Level::Record(key)))
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Database => f.write_str("the database"),
            Self::Table(key) => write!(f, "table {}", key.table().escape_ascii()),
            Self::Record(key) => key.fmt(f),
            Self::Range(range) => write!(f, "the range from {}", range.0),
        }
    }
}
