//! Comparing what was read from a row, and written again, with the row.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, Hash};

use foldhash::quality::FixedState;
use minicbor::Decoder;

use super::Misfit;
use super::item::{Item, deeper, has_next};

/// Whether two pieces of CBOR differ at most in the order within maps, arrays and strings. Equal hash maps
/// and hash sets are written in different orders, and some types join them into one string.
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
        Item::Packed(bytes) | Item::Bytes(bytes) => return Ok(unordered(bytes)),
        Item::Text(text) => return Ok(unordered(without_the_sign_of_zero(text).as_bytes())),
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

fn unordered(bytes: &[u8]) -> u64 {
    hash(bytes.iter().map(hash).fold(0, u64::wrapping_add))
}

/// Decimal types write a negative zero as `-0.00`, and read that as the zero that it equals.
fn without_the_sign_of_zero(text: &str) -> &str {
    let is_zero = |digits: &&str| digits.starts_with('0') && digits.bytes().all(|it| b"0.".contains(&it));
    text.strip_prefix('-').filter(is_zero).unwrap_or(text)
}

/// A number, whatever its type. One that an `f64` holds exactly is given as that.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Number {
    Float(u64),
    Unsigned(u128),
    Negative(i128),
}

/// Fails if `again` lacks a number of `stored`, and has a float that it rounds to.
pub(super) fn check_not_rounded(stored: &[u8], again: &[u8]) -> Result<(), Misfit> {
    if stored == again {
        return Ok(());
    }
    // How many more times each number is in `again` than in `stored`, and the floats in `again`.
    let (mut gained, mut floats) = (BTreeMap::<Number, (i64, (f32, f64))>::new(), BTreeSet::new());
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
            if step > 0 && matches!(item, Item::F32(_) | Item::F64(_)) {
                floats.insert(wide.to_bits());
            }
        }
    }
    for (number, (_, (narrow, wide))) in gained.into_iter().filter(|(_, (count, _))| *count < 0) {
        for float in [narrow.into(), wide] {
            if number != Number::Float(float.to_bits()) && floats.contains(&float.to_bits()) {
                return Err(rounded(float));
            }
        }
    }
    Ok(())
}

pub(super) fn rounded(to: f64) -> Misfit {
    Misfit::new(format_args!("a number would be rounded to {to:?}"))
}
