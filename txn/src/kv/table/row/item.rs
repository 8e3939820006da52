//! The part of CBOR that rows use.

use minicbor::Decoder;
use minicbor::data::{Tag, Type};

use super::Misfit;
use crate::limits::MAX_VALUE_DEPTH;

const BIG_POSITIVE: Tag = Tag::new(2);
const BIG_NEGATIVE: Tag = Tag::new(3);
/// Marks bytes that stand for an array of small numbers (RFC 8746).
pub(super) const PACKED: Tag = Tag::new(64);
/// Marks a `Some` whose content would pass for `None` without it.
pub(super) const SOME: Tag = Tag::new(122);

/// A scalar, or the start of something that has others in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Item<'a> {
    Null,
    Bool(bool),
    Unsigned(u128),
    Negative(i128),
    /// A float's bits, so that items can be compared and hashed.
    F32(u32),
    F64(u64),
    Text(&'a str),
    Bytes(&'a [u8]),
    Packed(&'a [u8]),
    Some,
    /// It has this many elements, or goes on until an `End`.
    Array(Option<u64>),
    Map(Option<u64>),
    End,
}

impl<'a> Item<'a> {
    #[inline]
    pub(super) fn take(cbor: &mut Decoder<'a>) -> Result<Self, Misfit> {
        Ok(match cbor.datatype()? {
            Type::Null => cbor.null().map(|()| Self::Null)?,
            Type::Bool => Self::Bool(cbor.bool()?),
            Type::U8 | Type::U16 | Type::U32 | Type::U64 => Self::Unsigned(cbor.u64()?.into()),
            Type::I8 | Type::I16 | Type::I32 | Type::I64 | Type::Int => Self::Negative(cbor.int()?.into()),
            Type::F32 => Self::F32(cbor.f32()?.to_bits()),
            Type::F64 => Self::F64(cbor.f64()?.to_bits()),
            Type::String => Self::Text(cbor.str()?),
            Type::Bytes => Self::Bytes(cbor.bytes()?),
            Type::Array | Type::ArrayIndef => Self::Array(cbor.array()?),
            Type::Map | Type::MapIndef => Self::Map(cbor.map()?),
            Type::Break => {
                cbor.set_position(cbor.position() + 1);
                Self::End
            }
            Type::Tag => match cbor.probe().tag()? {
                BIG_POSITIVE => Self::Unsigned(cbor.u128()?),
                BIG_NEGATIVE => Self::Negative(cbor.i128()?),
                PACKED => Self::Packed(cbor.tag().and_then(|_| cbor.bytes())?),
                SOME => cbor.tag().map(|_| Self::Some)?,
                other => return Err(Misfit::new(format_args!("no row has the CBOR tag {other}"))),
            },
            other => return Err(Misfit::new(format_args!("no row has the CBOR type {other}"))),
        })
    }

    /// A number as an `f32` and as an `f64`, rounded if need be.
    pub(super) fn as_floats(self) -> Option<(f32, f64)> {
        match self {
            Self::Unsigned(number) => Some((number as f32, number as f64)),
            Self::Negative(number) => Some((number as f32, number as f64)),
            Self::F32(bits) => Some((f32::from_bits(bits), f32::from_bits(bits).into())),
            Self::F64(bits) => Some((f64::from_bits(bits) as f32, f64::from_bits(bits))),
            _ => None,
        }
    }

    /// Whether it is a number, and exactly this one. All NaNs count as the same.
    pub(super) fn equals(self, float: f64) -> bool {
        match self {
            // The largest integer rounds up to 2^128, which the cast would bring back down to it.
            Self::Unsigned(number) => {
                float as u128 == number && number != u128::MAX && number as f64 == float
            }
            Self::Negative(number) => float as i128 == number && number as f64 == float,
            _ => self.as_floats().is_some_and(|(_, own)| own == float || own.is_nan() && float.is_nan()),
        }
    }
}

/// Counts off the next element of an array, or entry of a map, if there is one. `left` starts as in
/// [`Item::Array`].
#[inline]
pub(super) fn has_next(left: &mut Option<u64>, cbor: &mut Decoder<'_>) -> Result<bool, Misfit> {
    match left {
        Some(0) => return Ok(false),
        Some(count) => *count -= 1,
        None if cbor.datatype()? == Type::Break => {
            *left = Some(0);
            return Item::take(cbor).map(|_| false);
        }
        None => {}
    }
    Ok(true)
}

/// The depth of what lies within something at `depth`. Serde recurses, so the limit protects the stack.
#[inline]
pub(super) fn deeper(depth: usize) -> Result<usize, Misfit> {
    if depth >= MAX_VALUE_DEPTH {
        return Err(Misfit::new(format_args!("it is nested more than {MAX_VALUE_DEPTH} deep")));
    }
    Ok(depth + 1)
}
