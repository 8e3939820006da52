//! openraft's own tests of what we give it.

use std::time::Duration;

use openraft::testing::log::{StoreBuilder, Suite};
use openraft::{AsyncRuntime, StorageError};

use crate::limits::Tuning;
use crate::raft::{Log, Machine, Recovery, Types};
use crate::runtime::Runtime;

struct Stores;

impl StoreBuilder<Types, Log, Machine> for Stores {
    async fn build(&self) -> Result<((), Log, Machine), StorageError<Types>> {
        let machine = Machine::new(Recovery::default(), 0.into(), Tuning::default());
        let journal = machine.log.journal.clone();
        // In the driver's place. What it would write is read back in the tests under faults.
        drop(Runtime::spawn(async move {
            loop {
                journal.take().into_iter().for_each(|_| journal.durable());
                Runtime::sleep(Duration::from_millis(10)).await;
            }
        }));
        Ok(((), machine.log.clone(), machine))
    }
}

#[test]
fn the_log_and_the_state_machine_pass_openrafts_storage_suite() {
    Runtime::run(Suite::test_all(Stores)).unwrap();
}

#[test]
fn the_executor_passes_openrafts_runtime_suite() {
    openraft::rt::testing::Suite::<Runtime>::test_all();
}
