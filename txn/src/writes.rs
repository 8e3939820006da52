//! A transaction's private workspace. Nothing in it is seen by others before the commit.

use std::collections::BTreeMap;

use crate::Error;
use crate::bytes::Bytes;
use crate::key::Key;
use crate::limits::{self, MAX_NESTING, MAX_TRANSACTION, OVERHEAD};

/// New values by key. `None` deletes.
pub type WriteSet = BTreeMap<Key, Option<Bytes>>;

#[derive(Debug, Default)]
pub struct Writes {
    pub set: WriteSet,
    /// What counts against [`MAX_TRANSACTION`], but for the old values.
    pub size: usize,
    /// For each open child, innermost last: what `set` held for each key before the child wrote it.
    children: Vec<BTreeMap<Key, Option<Option<Bytes>>>>,
}

fn size_of(key: &Key, value: &Option<Bytes>) -> usize {
    key.len() + value.as_ref().map_or(0, |value| value.len()) + OVERHEAD
}

pub fn check_size(size: usize) -> Result<(), Error> {
    limits::check("the transaction's size in bytes", size, MAX_TRANSACTION)
}

impl Writes {
    pub fn check_room(&self, key: &Key, value: &Option<Bytes>) -> Result<(), Error> {
        let size = self.size + size_of(key, value);
        check_size(size).or_else(|_| check_size(size - self.set.get(key).map_or(0, |old| size_of(key, old))))
    }

    pub fn write(&mut self, key: Key, value: Option<Bytes>) {
        let before = self.replace(&key, Some(value));
        if let Some(child) = self.children.last_mut() {
            child.entry(key).or_insert(before);
        }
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

    pub fn depth(&self) -> usize {
        self.children.len()
    }

    pub fn begin_child(&mut self) -> Result<(), Error> {
        limits::check("the depth of nesting", self.children.len() + 1, MAX_NESTING)?;
        self.children.push(BTreeMap::new());
        Ok(())
    }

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
