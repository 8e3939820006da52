//! Stores that were written in format 1, where a restored store went on counting from its backup.
//!
//! The samples in `tests/samples/v1-restored` must open for ever. Each had one write to the key `k`, was
//! backed up and restored, and then had 30 more writes, which took it to revision 31.
//!
//! | Sample | The 30 writes went to | A snapshot was taken after them |
//! |---|---|---|
//! | `overwritten` | `k` | No |
//! | `compacted` | `other` | Yes |
//! | `overwritten-and-compacted` | `k` | Yes |

use entente_io::FileStorage;
use entente_txn::Operations;

use super::setup::{alone, copy_of, patient};
use crate::{Replica, WatchError};

fn write(replica: &Replica) -> u64 {
    replica.transact(|txn| txn.put("t", "k", "w")).unwrap();
    replica.begin().revision().unwrap()
}

#[test]
fn a_store_that_was_restored_in_format_1_refuses_the_revisions_that_it_shares_with_its_original() {
    for (sample, rows) in [("overwritten", 1), ("compacted", 2)] {
        let copy = copy_of(&format!("v1-restored/{sample}"));
        let start = || alone(patient(), FileStorage::open(copy.path()).unwrap()).unwrap();
        let refuses = |replica: &Replica, after| {
            let first = replica.watch("t", .., after).unwrap().wait();
            assert!(matches!(first, Err(WatchError::Compacted { .. })), "{sample} from {after}: {first:?}");
        };
        let replica = start();
        refuses(&replica, 21);
        assert_eq!(replica.read(|txn| txn.scan("t", ..)).unwrap().len(), rows);
        let own = write(&replica);
        (0..30).for_each(|_| _ = write(&replica));
        replica.close();

        let replica = start();
        [21, 31, 40].into_iter().for_each(|after| refuses(&replica, after));
        assert_eq!(write(&replica), own + 31);
        assert_eq!(replica.watch("t", .., own).unwrap().wait().unwrap().revision, own + 1);
    }
}

#[test]
fn a_store_of_format_1_that_was_never_restored_keeps_its_revisions() {
    let copy = copy_of("v1/data");
    let replica = alone(patient(), FileStorage::open(copy.path()).unwrap()).unwrap();
    assert_eq!(write(&replica), 3);
    assert_eq!(replica.watch("t", .., 1).unwrap().wait().unwrap().revision, 2);
}
