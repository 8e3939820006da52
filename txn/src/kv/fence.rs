//! Making a commit conditional on a guard.
//!
//! A store keeps the highest token of each name in a row of [`FENCES`]. A fenced transaction reads that row, and
//! raises it if its own token is higher. Both are part of the transaction, so serializability does the rest: once a
//! higher token has committed, no lower one can.

use std::ops::Deref;

use entente_core::FencingToken;

use crate::kv::bytes::Bytes;
use crate::kv::key::Key;
use crate::kv::table::{bytes_of, encode_row};
use crate::{Error, Table};

/// The table in which each store keeps the highest token that has committed there, for each name.
///
/// A row stays for ever. Delete one only when no holder of its name can still be running.
pub const FENCES: Table<'static, String, u64> = Table::new("entente/fences");

/// What a transaction can be [made conditional on](crate::Operations::fence): the guard of a lock, a term, a shard, a
/// tick or the cluster's leadership.
pub trait Fence {
    /// The name under which a store keeps the highest token, such as `lock/report`, and this holder's token. It
    /// fails with [`Error::Fenced`] if the holder knows already that it has been deposed.
    fn name_and_token(&self) -> Result<(String, FencingToken), Error>;
}

impl<T: Deref<Target: Fence>> Fence for T {
    fn name_and_token(&self) -> Result<(String, FencingToken), Error> {
        (**self).name_and_token()
    }
}

/// The key of the row that has the highest token of `name`.
pub fn fence_key(name: &str) -> Result<Key, Error> {
    Key::new(FENCES.name(), &bytes_of::<String>(name))
}

/// Checks a token against the `row` that a store has for `name`, and gives the row that holds this token.
pub fn pass_fence(name: &str, token: FencingToken, row: Option<&[u8]>) -> Result<Bytes, Error> {
    if row.map(|row| FENCES.decode_value(row)).transpose()? > Some(token.get()) {
        return Err(Error::Fenced { name: name.into(), token });
    }
    Ok(encode_row(&token.get()).map_err(Error::Invalid)?[..].into())
}
