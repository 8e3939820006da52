use entente_core::Storage;
use entente_io::MemoryStorage;

use crate::Script;

/// A log's records, so that they can be spoiled behind the storage's checksums.
#[derive(Clone)]
pub struct Records {
    name: String,
    first: u64,
    records: Vec<Vec<u8>>,
}

impl Records {
    pub fn read(storage: &dyn Storage, name: &str) -> Self {
        let (mut first, mut records) = (None, Vec::new());
        let mut keep = |index, record: &[u8]| {
            first.get_or_insert(index);
            records.push(record.to_vec());
            Ok(())
        };
        storage.open(name, &mut keep).unwrap();
        Self { name: name.into(), first: first.unwrap_or(0), records }
    }

    /// Drops, repeats or edits one record.
    pub fn spoil(&mut self, script: &mut Script) {
        let records = &mut self.records;
        let (at, other) = (script.below(records.len()), script.below(records.len()));
        match script.below(6) {
            _ if records.is_empty() => {}
            0 if records.len() > 1 => drop(records.remove(at)),
            1 => records.insert(at, records[other].clone()),
            _ => script.spoil(&mut records[at]),
        }
    }

    pub fn write(&self, storage: &MemoryStorage) {
        let mut log = storage.open(&self.name, &mut |_, _| Ok(())).unwrap();
        for record in std::iter::repeat_n(&Vec::new(), self.first as usize).chain(&self.records) {
            log.append(record).unwrap();
        }
        log.sync().and(log.trim(self.first)).unwrap();
    }
}
