//! What services build from locks and stores. Each recipe uses only what the crate exports.

pub(crate) mod group;
#[cfg(feature = "replica")]
pub(crate) mod mirror;
#[cfg(feature = "replica")]
pub(crate) mod periodic;
pub(crate) mod shards;

use std::pin::pin;

use futures_util::future::{Either, select};

use crate::Error;

/// The most bytes in the name of a set of shards or a periodic job. It leaves room for the names that are made from it.
const MAX_NAME: usize = 512;

fn check_name(name: &str) -> Result<(), Error> {
    match name.len() {
        1..=MAX_NAME => Ok(()),
        size => {
            Err(Error::Invalid(format!("this name must have from 1 to {MAX_NAME} bytes, and it has {size}")))
        }
    }
}

/// Awaits `work`, or drops it and gives `None` once `stop` is ready.
async fn unless<T>(stop: impl Future, work: impl Future<Output = T>) -> Option<T> {
    match select(pin!(stop), pin!(work)).await {
        Either::Left(_) => None,
        Either::Right((output, _)) => Some(output),
    }
}

fn no_task(error: std::io::Error) -> Error {
    Error::Other(std::sync::Arc::new(error))
}
