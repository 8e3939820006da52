//! Starting replicas under real threads.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use entente_core::{StartError, Storage};
use entente_io::{LocalNetwork, MemoryStorage, SystemClock};

use crate::{Builder, Replica};

/// A builder with a timeout so long that a loaded machine doesn't make a call fail.
pub(super) fn patient() -> Builder {
    Replica::builder().timeout(Duration::from_secs(120))
}

pub(super) fn alone(builder: Builder, storage: impl Storage) -> Result<Replica, StartError> {
    builder.start(1, LocalNetwork::new([1]).transport(1), SystemClock, storage)
}

pub(super) fn three(builder: impl Fn(u64) -> Builder) -> [Replica; 3] {
    let network = LocalNetwork::new(1..=3);
    [1, 2, 3]
        .map(|id| builder(id).start(id, network.transport(id), SystemClock, MemoryStorage::new()).unwrap())
}

/// The path of a file or directory in `tests/samples`.
pub(super) fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples").join(name)
}

/// A copy of a data directory in `tests/samples`, since opening one changes it.
pub(super) fn copy_of(name: &str) -> tempfile::TempDir {
    let copy = tempfile::tempdir().unwrap();
    for file in fs::read_dir(sample(name)).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
    }
    copy
}
