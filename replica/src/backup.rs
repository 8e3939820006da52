//! The whole store in one file.
//!
//! The file is [`MAGIC`], the version, and frames. A frame is its length, a checksum of the file up
//! to its end, and a [`Frame`] in postcard. Numbers outside postcard are `u32`, little-endian.

#![expect(clippy::disallowed_types, reason = "a backup is a file of the user's, and no protocol's")]

use std::fs::File;
use std::io::{self, BufReader, BufWriter, ErrorKind, Read, Write};
use std::path::Path;
use std::{fmt, iter};

use crc32fast::Hasher;
use entente_core::StorageError;
use entente_txn::internal::{Bytes, Key};
use serde::{Deserialize, Serialize};

use crate::limits::MAX_TRANSACTION;
use crate::state::{Data, Row, Rows, chunks};

const MAGIC: &[u8; 8] = b"ENTEBACK";
/// Version 2 has rows for the deadlines of keys that expire. A backup with none is written as version 1.
const VERSION: u32 = 2;
/// The size in bytes at which a frame of rows is full.
const CHUNK: usize = 256 << 10;
const MAX_FRAME: usize = 2 * MAX_TRANSACTION;

fn version_for(rows: &Rows) -> u32 {
    if rows.has_expiries() { VERSION } else { 1 }
}

#[derive(Serialize, Deserialize)]
enum Frame {
    Rows(Vec<(Key, Bytes)>),
    End { revision: u64, token_floor: u64 },
}

/// The rows of a replicated store at one revision. Clones are cheap.
///
/// It comes from [`Replica::backup`](crate::Replica::backup) or from a file, and goes to a file or to
/// [`Builder::restore`](crate::Builder::restore). A transaction that was undecided is not in it.
#[derive(Clone)]
pub struct Backup {
    revision: u64,
    pub(crate) token_floor: u64,
    pub(crate) rows: Rows,
}

impl Backup {
    pub(crate) fn of(data: Data) -> Self {
        Self { revision: data.revision, token_floor: 0, rows: data.rows }
    }

    /// The revision that it was taken at. A store that is restored from it has higher ones.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// How many rows it has. The deadline of a key that expires counts as one too.
    pub fn rows(&self) -> u64 {
        self.rows.count()
    }

    /// What the fencing tokens of a cluster that is restored from it will be above.
    pub fn token_floor(&self) -> u64 {
        self.token_floor
    }

    /// Writes it to a file and syncs that. A file that was there is replaced whole or not at all. A device
    /// or a pipe is refused: use [`write_to`](Self::write_to) for those.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), StorageError> {
        let path = path.as_ref();
        let save = || -> io::Result<()> {
            if path.metadata().is_ok_and(|found| !found.is_file()) {
                return Err(io::Error::other("it is not a regular file"));
            }
            // A link stays, and its target is replaced.
            let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
            let directory = path.with_file_name("");
            let mut file = tempfile::NamedTempFile::new_in(&directory)?;
            self.encode(&mut BufWriter::new(&mut file))?;
            file.as_file().sync_all()?;
            file.persist(path)?;
            if cfg!(unix) { File::open(directory)?.sync_all() } else { Ok(()) }
        };
        save().map_err(|error| StorageError::io(format!("write the backup {}", path.display()), error))
    }

    /// Reads a file, and checks all of it. Damage is refused, with its offset.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, StorageError> {
        let name = format!("the backup {}", path.as_ref().display());
        let file = File::open(path).map_err(|error| StorageError::io(format!("open {name}"), error))?;
        Self::decode(&mut BufReader::new(file), &name)
    }

    /// Writes the bytes of the file to somewhere else, such as an upload.
    pub fn write_to(&self, mut writer: impl Write) -> io::Result<()> {
        self.encode(&mut writer).map(drop)
    }

    /// Like [`open`](Self::open), for bytes from somewhere else.
    pub fn read_from(mut reader: impl Read) -> Result<Self, StorageError> {
        Self::decode(&mut reader, "the backup")
    }

    /// The checksum of its file, by which voters tell whether they were given the same backup.
    pub(crate) fn checksum(&self) -> u32 {
        self.encode(&mut io::sink()).unwrap_or_default()
    }

    fn encode(&self, out: &mut dyn Write) -> io::Result<u32> {
        out.write_all(MAGIC)?;
        out.write_all(&version_for(&self.rows).to_le_bytes())?;
        let rows = self.rows.iter().map(|(key, row)| (key.clone(), row.value.clone()));
        let end = Frame::End { revision: self.revision, token_floor: self.token_floor };
        let mut sum = Hasher::new();
        for frame in chunks(rows, CHUNK).map(Frame::Rows).chain(iter::once(end)) {
            let body = postcard::to_stdvec(&frame).map_err(io::Error::other)?;
            sum.update(&body);
            out.write_all(&(body.len() as u32).to_le_bytes())?;
            out.write_all(&sum.clone().finalize().to_le_bytes())?;
            out.write_all(&body)?;
        }
        out.flush().map(|()| sum.finalize())
    }

    fn decode(input: &mut dyn Read, name: &str) -> Result<Self, StorageError> {
        let mut source = Source { input, name, offset: 0, mark: 0 };
        if source.bytes(MAGIC.len())? != MAGIC {
            return Err(source.damaged("it doesn't begin as a backup does"));
        }
        let version = match source.number()? {
            version @ 1..=VERSION => version,
            0 => return Err(source.damaged("there is no version 0")),
            found => return Err(StorageError::NewerFormat { what: name.into(), found, supported: VERSION }),
        };
        let (mut rows, mut sum) = (Rows::default(), Hasher::new());
        loop {
            source.mark = source.offset;
            let (length, expected) = (source.number()? as usize, source.number()?);
            if length > MAX_FRAME {
                return Err(source.damaged("a frame is longer than any that is written"));
            }
            let body = source.bytes(length)?;
            sum.update(&body);
            if sum.clone().finalize() != expected {
                return Err(source.damaged("a frame's checksum is wrong"));
            }
            match postcard::from_bytes(&body) {
                Ok(Frame::Rows(more)) => {
                    more.into_iter().for_each(|(key, value)| rows.insert(key, Row { revision: 0, value }));
                }
                // No checksum covers the version.
                Ok(Frame::End { .. }) if version != version_for(&rows) => {
                    return Err(source.damaged("its version doesn't fit its rows"));
                }
                Ok(Frame::End { revision, token_floor }) if revision < u64::MAX / 2 => {
                    source.mark = source.offset;
                    return match source.bytes(1) {
                        Ok(_) => Err(source.damaged("there are bytes after its end")),
                        Err(StorageError::Damaged { .. }) => Ok(Self { revision, token_floor, rows }),
                        Err(error) => Err(error),
                    };
                }
                _ => return Err(source.damaged("a frame doesn't decode")),
            }
        }
    }
}

struct Source<'a> {
    input: &'a mut dyn Read,
    name: &'a str,
    offset: u64,
    /// Where the frame that is being read begins.
    mark: u64,
}

impl Source<'_> {
    fn damaged(&self, reason: &str) -> StorageError {
        StorageError::Damaged { file: self.name.into(), offset: self.mark, reason: reason.into() }
    }

    fn bytes(&mut self, length: usize) -> Result<Vec<u8>, StorageError> {
        let mut bytes = vec![0; length];
        self.input.read_exact(&mut bytes).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => self.damaged("it is cut short"),
            _ => StorageError::io(format!("read {}", self.name), error),
        })?;
        self.offset += length as u64;
        Ok(bytes)
    }

    fn number(&mut self) -> Result<u32, StorageError> {
        Ok(self.bytes(4)?.iter().rev().fold(0, |number, byte| number << 8 | u32::from(*byte)))
    }
}

impl fmt::Debug for Backup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut debug = f.debug_struct("Backup");
        debug.field("revision", &self.revision).field("rows", &self.rows.count()).finish_non_exhaustive()
    }
}
