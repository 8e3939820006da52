//! A transaction's private workspace. Nothing in it is seen by others before the commit.

use std::collections::BTreeMap;

use crate::Error;
use crate::kv::bytes::Bytes;
use crate::kv::key::Key;
use crate::limits::{self, MAX_NESTING, MAX_TRANSACTION, OVERHEAD};

/// New values by key. `None` deletes.
pub type WriteSet = BTreeMap<Key, Option<Bytes>>;

/// The writes of one transaction, with what is needed to undo those of its nested transactions.
#[derive(Debug, Default)]
pub struct Writes {
    /// The latest write of each key.
    pub set: WriteSet,
    /// The bytes that count against [`MAX_TRANSACTION`], not counting the values that the writes replace.
    pub size: usize,
    /// For each open child, innermost last: what `set` held for each key before the child wrote it.
    children: Vec<BTreeMap<Key, Option<Option<Bytes>>>>,
}

fn size_of(key: &Key, value: &Option<Bytes>) -> usize {
    key.len() + value.as_ref().map_or(0, |value| value.len()) + OVERHEAD
}

pub(crate) fn check_size(size: usize) -> Result<(), Error> {
    limits::check("the transaction's size in bytes", size, MAX_TRANSACTION)
}

impl Writes {
    /// Fails if this write would make the transaction too large.
    pub fn check_room(&self, key: &Key, value: &Option<Bytes>) -> Result<(), Error> {
        let size = self.size + size_of(key, value);
        check_size(size).or_else(|_| check_size(size - self.set.get(key).map_or(0, |old| size_of(key, old))))
    }

    /// Sets a key, or deletes it if `value` is `None`.
    pub fn write(&mut self, key: Key, value: Option<Bytes>) {
        let before = self.replace(&key, Some(value));
        if let Some(child) = self.children.last_mut() {
            child.entry(key).or_insert(before);
        }
    }

    /// Sets a key, whatever becomes of the nested transactions that are open.
    pub fn write_in_root(&mut self, key: Key, value: Option<Bytes>) {
        self.children.iter_mut().for_each(|child| drop(child.remove(&key)));
        self.replace(&key, Some(value));
    }

    fn replace(&mut self, key: &Key, write: Option<Option<Bytes>>) -> Option<Option<Bytes>> {
        self.size += write.as_ref().map_or(0, |value| size_of(key, value));
        let before = match write {
            Some(value) => self.set.insert(key.clone(), value),
            None => self.set.remove(key),
        };
        self.size -= before.as_ref().map_or(0, |value| size_of(key, value));
        before
    }

    /// How many nested transactions are open.
    pub fn depth(&self) -> usize {
        self.children.len()
    }

    /// Begins a nested transaction.
    pub fn begin_child(&mut self) -> Result<(), Error> {
        limits::check("the depth of nesting", self.children.len() + 1, MAX_NESTING)?;
        self.children.push(BTreeMap::new());
        Ok(())
    }

    /// Ends the innermost nested transaction, and undoes its writes unless it commits.
    pub fn end_child(&mut self, commit: bool) -> Result<(), Error> {
        let child = self.children.pop().ok_or_else(|| Error::invalid("no nested transaction is open"))?;
        for (key, before) in child {
            if !commit {
                self.replace(&key, before);
            } else if let Some(parent) = self.children.last_mut() {
                parent.entry(key).or_insert(before);
            }
        }
        Ok(())
    }
}
