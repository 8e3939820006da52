//! The limit on the size of the data.

use super::Engine;
use crate::Error;
use crate::kv::writes::Writes;
use crate::limits::{ROW_OVERHEAD, row_size};
use crate::store::tables::Change;

/// By how much `changes` would make the data grow. It is 0 if they wouldn't.
pub(super) fn growth_of(changes: &[Change]) -> u64 {
    let new: u64 = changes.iter().map(|it| row_size(&it.key, it.new.as_ref())).sum();
    new.saturating_sub(changes.iter().map(|it| row_size(&it.key, it.old.as_ref())).sum())
}

impl Engine {
    /// The size of the data, as the quota counts it.
    pub(crate) fn size(&self) -> u64 {
        self.tables.size()
    }

    /// Refuses writes that make the data grow past the quota. What prepared branches will add counts already,
    /// since their commits can't be refused.
    #[inline]
    pub(super) fn check_quota(&self, writes: &Writes) -> Result<(), Error> {
        let (taken, quota) = (self.size() + self.prepared_growth, self.quota);
        if taken + writes.size as u64 + ROW_OVERHEAD * writes.set.len() as u64 <= quota {
            return Ok(());
        }
        let new: u64 = writes.set.iter().map(|(key, value)| row_size(key, value.as_ref())).sum();
        let old: u64 = writes.set.keys().map(|key| row_size(key, self.tables.get(key).0)).sum();
        let size = taken + new - old;
        if new > old && size > quota { Err(Error::QuotaExceeded { size, quota }) } else { Ok(()) }
    }
}
