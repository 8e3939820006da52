//! Comparing what was read from a row, and written again, with the row.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, Hash};

use foldhash::quality::FixedState;
use minicbor::Decoder;

use super::Misfit;
use super::item::{Item, deeper, has_next};

/// Whether two pieces of CBOR differ at most in the order within maps and arrays. Equal hash maps and
/// hash sets are written in different orders.
pub(super) fn same(first: &[u8], second: &[u8]) -> bool {
    let digest = |cbor| digest(&mut Decoder::new(cbor), 0).ok();
    first == second || digest(first).is_some_and(|it| Some(it) == digest(second))
}

pub(super) fn hash(value: impl Hash) -> u64 {
    FixedState::default().hash_one(value)
}

/// A hash of the next item. The hashes of its parts are added up, so their order doesn't count.
fn digest(cbor: &mut Decoder<'_>, depth: usize) -> Result<u64, Misfit> {
    let (item, mut sum) = (Item::take(cbor)?, 0_u64);
    match item {
        Item::Packed(bytes) => return Ok(hash(bytes.iter().map(hash).fold(0, u64::wrapping_add))),
        Item::Some => sum = digest(cbor, deeper(depth)?)?,
        Item::Array(mut left) | Item::Map(mut left) => {
            let depth = deeper(depth)?;
            while has_next(&mut left, cbor)? {
                let key = if matches!(item, Item::Map(_)) { digest(cbor, depth)? } else { 0 };
                sum = sum.wrapping_add(hash((key, digest(cbor, depth)?)));
            }
        }
        _ => {}
    }
    Ok(hash((item, sum)))
}

/// A number, whatever its type. One that an `f64` holds exactly is given as that.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Number {
    Float(u64),
    Unsigned(u128),
    Negative(i128),
}

/// Fails if `again` lacks a number of `stored`, and has a float that it rounds to in its place.
pub(super) fn check_not_rounded(stored: &[u8], again: &[u8]) -> Result<(), Misfit> {
    if stored == again {
        return Ok(());
    }
    // How many more times each number is in `again` than in `stored`.
    let mut gained = BTreeMap::<Number, (i64, (f32, f64))>::new();
    for (cbor, step) in [(stored, -1), (again, 1)] {
        let mut decoder = Decoder::new(cbor);
        while decoder.position() < cbor.len() {
            let item = Item::take(&mut decoder)?;
            let Some((narrow, wide)) = item.as_floats() else { continue };
            let number = match item {
                Item::Unsigned(number) if !item.equals(wide) => Number::Unsigned(number),
                Item::Negative(number) if !item.equals(wide) => Number::Negative(number),
                _ => Number::Float(wide.to_bits()),
            };
            gained.entry(number).or_insert((0, (narrow, wide))).0 += step;
        }
    }
    let is_new = |float: &f64| gained.get(&Number::Float(float.to_bits())).is_some_and(|it| it.0 > 0);
    let lost = gained.values().filter(|(count, _)| *count < 0);
    lost.flat_map(|&(_, (narrow, wide))| [narrow.into(), wide])
        .find(is_new)
        .map_or(Ok(()), |it| Err(rounded(it)))
}

pub(super) fn rounded(to: f64) -> Misfit {
    Misfit::new(format_args!("a number would be rounded to {to:?}"))
}
