//! The typed rows that the samples hold.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use entente::Table;
use serde::{Deserialize, Serialize};

/// Each node's store and the replicated store have both tables.
pub(super) const ORDERS: Table<(String, u32), Order> = Table::new("orders");
pub(super) const COUNTERS: Table<String, u64> = Table::new("counters");

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Order {
    total: i64,
    stage: Stage,
    lines: BTreeMap<String, (u8, f32)>,
    note: Option<Option<String>>,
    from: SocketAddr,
    receipt: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Stage {
    Open,
    Paid { cents: u128 },
    Refunded(String),
}

/// The orders of the node with this id, or of the replicated store if it is 0, in the order of their keys.
pub(super) fn orders(place: u64) -> Vec<((String, u32), Order)> {
    let order = |number: u8| Order {
        total: i64::from(number) * 1000 - 5000 + place as i64,
        stage: match number % 3 {
            0 => Stage::Open,
            1 => Stage::Paid { cents: u128::MAX >> number },
            _ => Stage::Refunded("broken".into()),
        },
        lines: (0..number % 4).map(|line| (format!("item {line}"), (line, f32::from(line) / 10.0))).collect(),
        note: [None, Some(None), Some(Some("é".into())), None][usize::from(number % 4)].clone(),
        from: ([127, 0, 0, number], 80).into(),
        receipt: vec![0x80; number.into()],
    };
    (0..12)
        .map(|number| ((if number < 6 { "ann" } else { "bob" }.into(), number.into()), order(number)))
        .collect()
}
