//! openraft's own test suites, run on this crate's storage and executor.

use std::time::Duration;

use entente_core::Time;
use openraft::testing::log::{StoreBuilder, Suite};
use openraft::{AsyncRuntime, StorageError};

use super::log::Log;
use super::machine::StateMachine;
use super::recovery::Recovery;
use super::types::Types;
use crate::executor::RaftRuntime;
use crate::limits::Tuning;

struct Stores;

impl StoreBuilder<Types, Log, StateMachine> for Stores {
    async fn build(&self) -> Result<((), Log, StateMachine), StorageError<Types>> {
        let machine = StateMachine::new(Recovery::default(), 0.into(), Tuning::default());
        let journal = machine.log.journal.clone();
        // This task takes the driver's place, and says that each batch is durable without writing it.
        drop(RaftRuntime::spawn(async move {
            loop {
                journal.next_batch(Time::ZERO).into_iter().for_each(|_| journal.on_durable(Time::ZERO));
                RaftRuntime::sleep(Duration::from_millis(10)).await;
            }
        }));
        Ok(((), machine.log.clone(), machine))
    }
}

#[test]
fn the_log_and_the_state_machine_pass_openrafts_storage_suite() {
    RaftRuntime::run(Suite::test_all(Stores)).unwrap();
}

#[test]
fn the_executor_passes_openrafts_runtime_suite() {
    openraft::rt::testing::Suite::<RaftRuntime>::test_all();
}
