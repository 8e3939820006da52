//! The bytes of a typed value.
//!
//! A row is a header and one item of CBOR, which `minicbor` writes and reads. `write.rs` and `read.rs` say
//! which item stands for each of serde's types. The stock mappings won't do: they write `Some(None)` as
//! `None`, round numbers to fit a float, and fill a struct from an array by position.
//!
//! Serde doesn't promise that a type reads what it writes, and `V` need not be `PartialEq`. So a new row
//! is read back and written once more, and is refused unless both writings agree.

mod compare;
mod item;
mod read;
mod write;

use std::fmt;
use std::mem::discriminant;

use serde::Serialize;
use serde::de::DeserializeOwned;

use self::read::Reader;
use self::write::Writer;

/// Starts every row but those of version 1, which are bare postcard. Postcard never starts a number, a
/// length, an option or a variant with these first two bytes. A row that starts with raw bytes, such as a
/// hash, would have to match all seven.
const MAGIC: &[u8] = b"\x80\0EnRow";
/// The magic is followed by one of these.
const COMPACT: u8 = 2;
const READABLE: u8 = 3;
const WITH_POSTCARD: u8 = 4;
const HEADER: usize = MAGIC.len() + 1;

/// Some types, such as addresses, have one form for machines and another for people.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    Compact,
    Readable,
}

/// Why a value can't be written or read.
#[derive(Debug)]
pub(super) struct Misfit(Box<Cause>);

#[derive(Debug)]
struct Cause {
    why: String,
    /// The innermost field that it concerns.
    field: Option<String>,
}

pub(super) fn is_version_1(row: &[u8]) -> bool {
    row.len() <= HEADER || !row.starts_with(MAGIC)
}

/// The row for `value`, if that reads back as `value`.
pub(super) fn encode<V: Serialize + DeserializeOwned>(value: &V) -> Result<Vec<u8>, Misfit> {
    let mut row = Writer::write(value, Form::Compact, header(COMPACT))?;
    let compact = &row[HEADER..];
    let mut reader = Reader::new(compact, Form::Compact);
    let back = reader.read();
    let knows_its_names = back.is_ok() && !reader.ignored;
    let Err(mut why) = check(value, compact, back, &reader) else { return Ok(row) };

    // Serde reads tagged, untagged and flattened types through a buffer that always asks for the readable
    // form. That form isn't the first choice, since some types round their values in it.
    let readable = Writer::write(value, Form::Readable, header(READABLE))?;
    if readable[HEADER..] != *compact {
        let mut reader = Reader::new(&readable[HEADER..], Form::Readable);
        match check(value, compact, reader.read(), &reader) {
            Ok(()) => return Ok(readable),
            Err(also) => why = also,
        }
    }
    if knows_its_names {
        return Err(why);
    }

    // Some types can be read only by position, as when a field is written under one name and read
    // under another. They get a copy in postcard, and the CBOR then serves to check what that gives.
    row[MAGIC.len()] = WITH_POSTCARD;
    postcard::to_extend(value, row).ok().filter(|row| decode::<V>(row).is_ok()).ok_or(why)
}

fn header(format: u8) -> Vec<u8> {
    let mut row = Vec::with_capacity(128);
    row.extend(MAGIC);
    row.push(format);
    row
}

/// Checks that `reader` has given `back` the same as `value`, whose compact form is `compact`.
fn check<V: Serialize>(
    value: &V,
    compact: &[u8],
    back: Result<V, Misfit>,
    reader: &Reader<'_>,
) -> Result<(), Misfit> {
    let back = back.map_err(|why| Misfit::new(format_args!("it could not be read back: {why}")))?;
    // A value that is written differently each time, as with a random nonce, can't be compared.
    if !writes_as(&back, compact) && writes_as(value, compact) {
        return Err(Misfit::new("it would be read back as another value"));
    }
    // An untagged enum takes the first variant that fits, which may write the very same bytes.
    if reader.untyped
        && (reader.untyped_root && discriminant(value) != discriminant(&back)
            || Writer::types_in(value)? != Writer::types_in(&back)?)
    {
        return Err(Misfit::new("it would be read back as another variant, which fits the same data"));
    }
    Ok(())
}

fn writes_as(value: &impl Serialize, compact: &[u8]) -> bool {
    let again = Writer::write(value, Form::Compact, Vec::with_capacity(compact.len()));
    again.is_ok_and(|again| compare::same(compact, &again))
}

pub(super) fn decode<V: Serialize + DeserializeOwned>(row: &[u8]) -> Result<V, Misfit> {
    if is_version_1(row) {
        return decode_postcard(row);
    }
    match row[MAGIC.len()] {
        COMPACT => decode_cbor(&row[HEADER..], Form::Compact),
        READABLE => decode_cbor(&row[HEADER..], Form::Readable),
        WITH_POSTCARD => decode_copy(&row[HEADER..]),
        other => {
            Err(Misfit::new(format_args!("the row has format {other}, which this release doesn't know")))
        }
    }
}

fn decode_cbor<V: Serialize + DeserializeOwned>(cbor: &[u8], form: Form) -> Result<V, Misfit> {
    let mut reader = Reader::new(cbor, form);
    let value = reader.read()?;
    // Within tagged, untagged and flattened types serde converts the numbers itself, so the reader
    // can't see whether one was rounded. The result shows it.
    if reader.untyped_wide_number
        && let Ok(again) = Writer::write(&value, form, Vec::with_capacity(cbor.len()))
    {
        compare::check_not_rounded(cbor, &again)?;
    }
    Ok(value)
}

fn decode_copy<V: Serialize + DeserializeOwned>(both: &[u8]) -> Result<V, Misfit> {
    let mut first = minicbor::Decoder::new(both);
    first.skip()?;
    let (cbor, copy) = both.split_at(first.position());
    let value = decode_postcard(copy).ok().filter(|value| writes_as(value, cbor));
    value.ok_or_else(|| {
        Misfit::new("it was written by a type that can be read only by position, which has changed")
    })
}

fn decode_postcard<V: DeserializeOwned>(bytes: &[u8]) -> Result<V, Misfit> {
    match postcard::take_from_bytes(bytes) {
        Ok((value, [])) => Ok(value),
        Ok(_) => Err(Misfit::new("bytes are left over")),
        Err(error) => Err(Misfit::new(error)),
    }
}

impl Misfit {
    #[cold]
    fn new(why: impl fmt::Display) -> Self {
        Self(Box::new(Cause { why: one_line(&why.to_string()), field: None }))
    }

    #[cold]
    fn in_field(mut self, name: &str) -> Self {
        self.0.field.get_or_insert_with(|| one_line(name));
        self
    }
}

/// Serde quotes the data in its errors, which may be long and have line breaks.
fn one_line(text: &str) -> String {
    const LONGEST: usize = 400;
    let mut line = String::new();
    for character in text.chars().take(LONGEST) {
        if character.is_control() { line.extend(character.escape_debug()) } else { line.push(character) }
    }
    line + text.chars().nth(LONGEST).map_or("", |_| "...")
}

impl fmt::Display for Misfit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.why)?;
        self.0.field.as_ref().map_or(Ok(()), |field| write!(f, ", in the field `{field}`"))
    }
}

impl std::error::Error for Misfit {}

impl serde::ser::Error for Misfit {
    fn custom<T: fmt::Display>(why: T) -> Self {
        Self::new(why)
    }
}

impl serde::de::Error for Misfit {
    fn custom<T: fmt::Display>(why: T) -> Self {
        Self::new(why)
    }
}

impl From<minicbor::decode::Error> for Misfit {
    fn from(error: minicbor::decode::Error) -> Self {
        Self::new(error)
    }
}

impl<E: fmt::Display> From<minicbor::encode::Error<E>> for Misfit {
    fn from(error: minicbor::encode::Error<E>) -> Self {
        Self::new(error)
    }
}
