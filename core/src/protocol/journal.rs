//! How a protocol's records lie in a [`Log`].
//!
//! Each record of the log is a batch: the format version (one byte), then in postcard its [`Opening`]
//! and any number of the protocol's records.

use std::{fmt, mem};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Checkpoint, Log, NodeId, Settings, StartError, Storage, StorageError};

const VERSION: u8 = 1;
/// How a batch with [`Opening::Plain`] starts.
const PLAIN: [u8; 2] = [VERSION, 0];

/// Whose log this is.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Base {
    owner: NodeId,
    settings: Settings,
}

#[derive(Debug, Serialize, Deserialize)]
enum Opening<B> {
    Plain,
    /// The batch replaces all before it.
    Replacing(B),
    /// A [`Checkpoint`] begins in the batch, so it may come to be the log's first.
    Restating(B),
}

/// Records that a [`Driver`](crate::Driver) wants written.
#[derive(Debug, Default)]
pub struct Batch {
    bytes: Vec<u8>,
    syncs: usize,
    /// The index of the oldest batch that is needed once this one is durable, if that has changed.
    trim: Option<u64>,
}

impl Batch {
    /// Writes the batch, and returns the count to pass back in
    /// [`Input::Synced`](crate::Input::Synced). After an error the log must be given nothing more.
    pub fn write(&self, log: &mut dyn Log) -> Result<usize, StorageError> {
        log.append(&self.bytes)?;
        if self.syncs > 0 || self.trim.is_some() {
            log.sync()?;
        }
        if let Some(index) = self.trim {
            log.trim(index)?;
        }
        Ok(self.syncs)
    }
}

/// A protocol's log as it lies in a storage, with no protocol running on it.
pub struct StoredJournal<R> {
    base: Option<Base>,
    /// The records that stand, oldest first.
    pub records: Vec<R>,
    /// The index that the next batch will get.
    index: u64,
    pub(crate) log: Box<dyn Log>,
}

impl<R: Serialize + DeserializeOwned> StoredJournal<R> {
    /// Opens the log called `name`, and reads it.
    pub fn open(storage: &dyn Storage, name: &str) -> Result<Self, StorageError> {
        let (mut base, mut records, mut next) = (None::<Base>, Vec::new(), 0);
        let log = storage.open(name, &mut |index, bytes| {
            let unreadable = |reason: String| StorageError::Unreadable { log: name.into(), index, reason };
            let (&version, bytes) = bytes.split_first().ok_or_else(|| unreadable("it is empty".into()))?;
            if version > VERSION {
                let (what, found) = (format!("log `{name}`"), version.into());
                return Err(StorageError::NewerFormat { what, found, supported: VERSION.into() });
            }
            let undecodable = |error: postcard::Error| unreadable(error.to_string());
            let (opening, mut rest) = postcard::take_from_bytes(bytes).map_err(undecodable)?;
            match opening {
                Opening::Plain => {}
                Opening::Replacing(new_base) => (base, records) = (Some(new_base), Vec::new()),
                Opening::Restating(new_base) => base = Some(new_base),
            }
            next = index + 1;
            while !rest.is_empty() {
                let (record, after) = postcard::take_from_bytes(rest).map_err(undecodable)?;
                if after.len() == rest.len() {
                    return Err(unreadable("it has bytes left over".into()));
                }
                records.push(record);
                rest = after;
            }
            Ok(())
        })?;
        if base.is_none() && !records.is_empty() {
            let reason = "its beginning is missing".into();
            return Err(StorageError::Unreadable { log: name.into(), index: 0, reason });
        }
        Ok(Self { base, records, index: next, log })
    }

    /// The node that wrote it and the settings that it had, unless nothing was ever written.
    pub fn written_by(&self) -> Option<(NodeId, &Settings)> {
        self.base.as_ref().map(|base| (base.owner, &base.settings))
    }

    /// Appends records as that node's, and syncs them. Each goes in a batch of its own, so a crash may keep only the
    /// first few: several must form a [`Checkpoint`]. Once all are durable, the earlier records are dropped.
    pub fn supersede(
        &mut self,
        owner: NodeId,
        settings: Settings,
        records: impl IntoIterator<Item = R>,
    ) -> Result<(), StorageError> {
        let (base, first) = (Base { owner, settings }, self.index);
        for record in records {
            let mut batch = vec![VERSION];
            encode(&if self.index == first { Opening::Restating(&base) } else { Opening::Plain }, &mut batch);
            encode(&record, &mut batch);
            self.index = self.log.append(&batch)? + 1;
        }
        self.log.sync()?;
        self.log.trim(first)
    }
}

impl<R> fmt::Debug for StoredJournal<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoredJournal").field("base", &self.base).finish_non_exhaustive()
    }
}

/// Gathers records into the next batch.
#[derive(Debug)]
pub(crate) struct Journal {
    base: Base,
    next: Batch,
    /// The index that `next` will get.
    index: u64,
    /// The index of the batch in which the latest checkpoint began.
    begun: Option<u64>,
}

impl Journal {
    pub(crate) fn new(owner: NodeId, settings: Settings) -> Self {
        Self { base: Base { owner, settings }, next: Batch::default(), index: 0, begun: None }
    }

    /// Goes on with a log that has been read, if it is this node's and was written under its settings.
    pub(crate) fn resume<R>(&mut self, stored: &StoredJournal<R>) -> Result<(), StartError> {
        self.index = stored.index;
        match &stored.base {
            Some(Base { owner, .. }) if *owner != self.base.owner => {
                return Err(StartError::OtherNode { stored: *owner, given: self.base.owner });
            }
            Some(Base { settings, .. }) if !stored.records.is_empty() => {
                let mut settings = settings.clone();
                if settings.upgrade(&self.base.settings) {
                    self.next.bytes.push(VERSION);
                    encode(&Opening::Restating(&self.base), &mut self.next.bytes);
                }
                if let Some((name, stored, given)) = settings.mismatch(&self.base.settings) {
                    let (name, stored, given) = (name.into(), stored.into(), given.into());
                    return Err(StartError::SettingChanged { name, stored, given });
                }
            }
            // Until something is recorded nothing rests on the settings, so a slip can be corrected.
            _ => self.replace(0),
        }
        Ok(())
    }

    /// Starts the next batch afresh, as one that replaces all before it.
    pub(crate) fn replace(&mut self, syncs: usize) {
        self.next = Batch { bytes: vec![VERSION], syncs: self.next.syncs + syncs, trim: Some(self.index) };
        self.begun = None;
        encode(&Opening::Replacing(&self.base), &mut self.next.bytes);
    }

    pub(crate) fn push(&mut self, record: &impl Serialize, syncs: usize, checkpoint: Option<Checkpoint>) {
        if self.next.bytes.is_empty() {
            self.next.bytes.extend(PLAIN);
        }
        match checkpoint {
            Some(Checkpoint::Begin) => {
                self.begun = Some(self.index);
                if self.next.bytes.starts_with(&PLAIN) {
                    let mut opening = vec![VERSION];
                    encode(&Opening::Restating(&self.base), &mut opening);
                    self.next.bytes.splice(..PLAIN.len(), opening);
                }
            }
            Some(Checkpoint::End) => self.next.trim = self.begun.take().or(self.next.trim),
            None => {}
        }
        encode(record, &mut self.next.bytes);
        self.next.syncs += syncs;
    }

    /// Whether anything waits on the next batch, or it has grown too large to leave in memory.
    pub(crate) fn is_due(&self) -> bool {
        self.next.syncs > 0 || self.next.trim.is_some() || self.next.bytes.len() >= 16 << 10
    }

    pub(crate) fn take(&mut self) -> Option<Batch> {
        self.index += u64::from(!self.next.bytes.is_empty());
        (!self.next.bytes.is_empty()).then(|| mem::take(&mut self.next))
    }
}

/// Appends `value` to `bytes`.
pub(crate) fn encode(value: &impl Serialize, bytes: &mut Vec<u8>) {
    *bytes = postcard::to_extend(value, std::mem::take(bytes))
        .expect("postcard encodes all but sequences of unknown length");
}
