//! How a protocol's records lie in a [`Log`].
//!
//! Each record of the log is a batch: the format version (one byte), then in postcard an optional
//! [`Base`] and any number of the protocol's records. A batch with a base replaces all before it.

use std::mem;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Log, NodeId, Settings, StartError, Storage, StorageError};

const VERSION: u8 = 1;

/// Whose log this is.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Base {
    owner: NodeId,
    settings: Settings,
}

/// Records that a [`Driver`](crate::Driver) wants written.
#[derive(Debug, Default)]
pub struct Batch {
    bytes: Vec<u8>,
    syncs: usize,
    replaces: bool,
}

impl Batch {
    /// Writes the batch, and returns the count to pass back in
    /// [`Input::Synced`](crate::Input::Synced). After an error the log must be given nothing more.
    pub fn write(&self, log: &mut dyn Log) -> Result<usize, StorageError> {
        let index = log.append(&self.bytes)?;
        if self.syncs > 0 || self.replaces {
            log.sync()?;
        }
        if self.replaces {
            log.trim(index)?;
        }
        Ok(self.syncs)
    }
}

/// Gathers records into the next batch.
#[derive(Debug)]
pub(crate) struct Journal {
    base: Base,
    next: Batch,
}

impl Journal {
    pub(crate) fn new(owner: NodeId, settings: Settings) -> Self {
        Self { base: Base { owner, settings }, next: Batch::default() }
    }

    /// Opens the log and reads the records that stand.
    pub(crate) fn open<R: DeserializeOwned>(
        &mut self,
        storage: &dyn Storage,
        name: &str,
    ) -> Result<(Box<dyn Log>, Vec<R>), StartError> {
        let (mut base, mut records) = (None::<Base>, Vec::new());
        let log = storage.open(name, &mut |index, bytes| {
            let unreadable = |reason: String| StorageError::Unreadable { log: name.into(), index, reason };
            let (&version, bytes) = bytes.split_first().ok_or_else(|| unreadable("it is empty".into()))?;
            if version > VERSION {
                let (what, found) = (format!("log `{name}`"), version.into());
                return Err(StorageError::NewerFormat { what, found, supported: VERSION.into() });
            }
            let undecodable = |error: postcard::Error| unreadable(error.to_string());
            let (new_base, mut rest) = postcard::take_from_bytes(bytes).map_err(undecodable)?;
            if let Some(new_base) = new_base {
                base = Some(new_base);
                records.clear();
            }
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
        match base {
            Some(Base { owner, .. }) if owner != self.base.owner => {
                return Err(StartError::OtherNode { stored: owner, given: self.base.owner });
            }
            // Until something is recorded nothing rests on the settings, so a slip can be corrected.
            _ if records.is_empty() => self.replace(0),
            Some(Base { settings, .. }) => {
                if let Some((name, stored, given)) = settings.mismatch(&self.base.settings) {
                    let (name, stored, given) = (name.into(), stored.into(), given.into());
                    return Err(StartError::SettingChanged { name, stored, given });
                }
            }
            None => {
                let reason = "its beginning is missing".into();
                return Err(StorageError::Unreadable { log: name.into(), index: 0, reason }.into());
            }
        }
        Ok((log, records))
    }

    /// Starts the next batch afresh, as one that replaces all before it.
    pub(crate) fn replace(&mut self, syncs: usize) {
        self.next = Batch { bytes: vec![VERSION], syncs: self.next.syncs + syncs, replaces: true };
        encode(&Some(&self.base), &mut self.next.bytes);
    }

    pub(crate) fn push(&mut self, record: &impl Serialize, syncs: usize) {
        if self.next.bytes.is_empty() {
            self.next.bytes.push(VERSION);
            encode(&None::<Base>, &mut self.next.bytes);
        }
        encode(record, &mut self.next.bytes);
        self.next.syncs += syncs;
    }

    /// Whether anything waits on the next batch, or it has grown too large to leave in memory.
    pub(crate) fn is_due(&self) -> bool {
        self.next.syncs > 0 || self.next.replaces || self.next.bytes.len() >= 16 << 10
    }

    pub(crate) fn take(&mut self) -> Option<Batch> {
        (!self.next.bytes.is_empty()).then(|| mem::take(&mut self.next))
    }
}

/// Appends `value` to `bytes`.
pub(crate) fn encode(value: &impl Serialize, bytes: &mut Vec<u8>) {
    postcard::to_io(value, bytes).expect("postcard encodes all but sequences of unknown length");
}
