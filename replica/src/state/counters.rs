//! Adding to the integer in a row of a typed table.

use std::any::type_name;

use entente_txn::internal::{Bytes, decode_row, encode_row};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The type of a counter. The order of the variants is stored.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Width {
    I32,
    U32,
    I64,
    U64,
}

/// The types of value that [`add`](crate::ReplicatedTable::add) works on: `i32`, `u32`, `i64` and `u64`.
pub trait Counter: Sealed + Serialize + DeserializeOwned + Into<i128> + TryFrom<i128> {}

/// It is not exported, which keeps other crates from implementing [`Counter`].
pub trait Sealed {
    const WIDTH: Width;
}

macro_rules! counters {
    ($($type:ty: $width:ident),*) => {
        $(
            impl Counter for $type {}

            impl Sealed for $type {
                const WIDTH: Width = Width::$width;
            }
        )*

        impl Width {
            /// The sum and its row, or why there is none. An absent row counts as 0.
            pub(super) fn add(self, row: Option<&Bytes>, delta: i64) -> Result<(i128, Bytes), String> {
                match self {
                    $(Self::$width => add::<$type>(row, delta),)*
                }
            }
        }
    };
}

counters!(i32: I32, u32: U32, i64: I64, u64: U64);

fn add<V: Counter>(row: Option<&Bytes>, delta: i64) -> Result<(i128, Bytes), String> {
    let name = type_name::<V>();
    let old = row
        .map(|row| decode_row::<V>(row))
        .transpose()
        .map_err(|why| format!("can't be read as {name}: {why}"))?;
    let old = old.map_or(0, Into::into);
    let sum = old + i128::from(delta);
    let new =
        V::try_from(sum).map_err(|_| format!("is {old}, and adding {delta} would overflow its {name}"))?;
    Ok((sum, encode_row(&new)?[..].into()))
}
