//! From serde's types to CBOR.

use std::any::type_name;
use std::ops::Range;

use minicbor::data::Type;
use minicbor::{Decoder, Encoder};
use serde::ser::{self, Serialize};

use super::compare::hash;
use super::item::{Item, PACKED, SOME, deeper};
use super::{Form, Misfit};

/// Shorter arrays of bytes would gain nothing from being packed.
const SHORTEST_PACKED: usize = 4;

type Written = Result<(), Misfit>;

pub(super) struct Writer {
    cbor: Encoder<Vec<u8>>,
    form: Form,
    depth: usize,
    /// The last value was a `u8`, with nothing around it.
    wrote_u8: bool,
    /// The sum of the hashes of the Rust types met, if it is wanted.
    types: Option<u64>,
}

impl Writer {
    /// Appends `value` to `out`.
    #[inline]
    pub(super) fn write(value: &impl Serialize, form: Form, out: Vec<u8>) -> Result<Vec<u8>, Misfit> {
        Self::run(value, form, out, None).map(|writer| writer.cbor.into_writer())
    }

    /// A hash of the Rust types that `value` shows to serde. It tells an empty `Vec<u32>` from an empty
    /// `Vec<String>`, which have the same CBOR.
    pub(super) fn types_in(value: &impl Serialize) -> Result<Option<u64>, Misfit> {
        Self::run(value, Form::Compact, Vec::new(), Some(0)).map(|writer| writer.types)
    }

    #[inline]
    fn run(value: &impl Serialize, form: Form, out: Vec<u8>, types: Option<u64>) -> Result<Self, Misfit> {
        let mut writer = Self { cbor: Encoder::new(out), form, depth: 0, wrote_u8: false, types };
        value.serialize(&mut writer)?;
        Ok(writer)
    }

    #[inline]
    fn note(&mut self, name: &str) -> &mut Encoder<Vec<u8>> {
        if let Some(types) = &mut self.types {
            *types = types.wrapping_add(hash(name));
        }
        &mut self.cbor
    }

    /// Writes a value that lies `levels` deeper than the present one.
    #[inline]
    fn part<T: Serialize + ?Sized>(&mut self, levels: usize, value: &T) -> Written {
        self.note(type_name::<T>());
        let depth = self.depth;
        self.depth = deeper(depth + levels - 1)?;
        let written = value.serialize(&mut *self);
        self.depth = depth;
        written
    }

    /// Writes the only value in something else.
    #[inline]
    fn content<T: Serialize + ?Sized>(&mut self, value: &T) -> Written {
        self.part(1, value)?;
        self.wrote_u8 = false;
        Ok(())
    }

    /// Begins a variant that has content: a map from its name to that.
    #[inline]
    fn variant(&mut self, name: &str, variant: &str) -> Result<&mut Self, Misfit> {
        self.note(name).map(1)?.str(variant)?;
        Ok(self)
    }

    #[inline]
    fn array(&mut self, name: &str, len: Option<usize>, levels: usize) -> Result<PartsWriter<'_>, Misfit> {
        self.begin(name, false, len, levels)
    }

    #[inline]
    fn map(&mut self, name: &str, len: Option<usize>, levels: usize) -> Result<PartsWriter<'_>, Misfit> {
        self.begin(name, true, len, levels)
    }

    #[inline]
    fn begin(
        &mut self,
        name: &str,
        is_map: bool,
        len: Option<usize>,
        levels: usize,
    ) -> Result<PartsWriter<'_>, Misfit> {
        let start = self.cbor.writer().len();
        write_head(self.note(name), is_map, len)?;
        let head = start..self.cbor.writer().len();
        Ok(PartsWriter { writer: self, levels, is_map, head, told: len, items: 0, only_u8: !is_map })
    }

    /// Turns the array of `u8` that begins at `start` into a string of bytes, which is about half as long.
    fn pack(&mut self, start: usize) -> Written {
        let mut array = Decoder::new(&self.cbor.writer()[start..]);
        let bytes = array.array_iter()?.collect::<Result<Vec<u8>, _>>()?;
        self.cbor.writer_mut().truncate(start);
        self.cbor.tag(PACKED)?.bytes(&bytes)?;
        Ok(())
    }
}

#[inline]
fn write_head(cbor: &mut Encoder<Vec<u8>>, is_map: bool, len: Option<usize>) -> Written {
    match (is_map, len) {
        (false, Some(len)) => cbor.array(len as u64)?,
        (false, None) => cbor.begin_array()?,
        (true, Some(len)) => cbor.map(len as u64)?,
        (true, None) => cbor.begin_map()?,
    };
    Ok(())
}

macro_rules! scalars {
    ($($method:ident($type:ty) as $cbor:ident)*) => {$(
        #[inline]
        fn $method(self, value: $type) -> Written {
            self.note(stringify!($type)).$cbor(value)?;
            Ok(())
        }
    )*};
}

impl<'a> ser::Serializer for &'a mut Writer {
    type Ok = ();
    type Error = Misfit;
    type SerializeSeq = PartsWriter<'a>;
    type SerializeTuple = PartsWriter<'a>;
    type SerializeTupleStruct = PartsWriter<'a>;
    type SerializeTupleVariant = PartsWriter<'a>;
    type SerializeMap = PartsWriter<'a>;
    type SerializeStruct = PartsWriter<'a>;
    type SerializeStructVariant = PartsWriter<'a>;

    scalars! {
        serialize_bool(bool) as bool
        serialize_i8(i8) as i8
        serialize_i16(i16) as i16
        serialize_i32(i32) as i32
        serialize_i64(i64) as i64
        serialize_i128(i128) as i128
        serialize_u16(u16) as u16
        serialize_u32(u32) as u32
        serialize_u64(u64) as u64
        serialize_u128(u128) as u128
        serialize_f32(f32) as f32
        serialize_f64(f64) as f64
        serialize_str(&str) as str
        serialize_bytes(&[u8]) as bytes
    }

    fn is_human_readable(&self) -> bool {
        self.form == Form::Readable
    }

    #[inline]
    fn serialize_u8(self, value: u8) -> Written {
        self.note("u8").u8(value)?;
        self.wrote_u8 = true;
        Ok(())
    }

    fn serialize_char(self, value: char) -> Written {
        self.note("char").str(value.encode_utf8(&mut [0; 4]))?;
        Ok(())
    }

    #[inline]
    fn serialize_none(self) -> Written {
        self.serialize_unit_struct("None")
    }

    /// `Some(x)` is written as `x`, so that a field can become optional.
    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Written {
        let start = self.cbor.writer().len();
        self.content(value)?;
        let mut content = Decoder::new(&self.cbor.writer()[start..]);
        if matches!(content.datatype()?, Type::Null | Type::Tag)
            && matches!(Item::take(&mut content)?, Item::Null | Item::Some)
        {
            let content = self.cbor.writer_mut().split_off(start);
            self.cbor.tag(SOME)?.writer_mut().extend(content);
        }
        Ok(())
    }

    #[inline]
    fn serialize_unit(self) -> Written {
        self.serialize_unit_struct("()")
    }

    #[inline]
    fn serialize_unit_struct(self, name: &'static str) -> Written {
        self.note(name).null()?;
        Ok(())
    }

    #[inline]
    fn serialize_unit_variant(self, name: &'static str, _: u32, variant: &'static str) -> Written {
        self.note(name).str(variant)?;
        Ok(())
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, name: &'static str, value: &T) -> Written {
        self.note(name);
        self.content(value)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        _: u32,
        variant: &'static str,
        value: &T,
    ) -> Written {
        self.variant(name, variant)?.content(value)
    }

    #[inline]
    fn serialize_seq(self, len: Option<usize>) -> Result<PartsWriter<'a>, Misfit> {
        self.array("sequence", len, 1)
    }

    #[inline]
    fn serialize_tuple(self, len: usize) -> Result<PartsWriter<'a>, Misfit> {
        self.array("tuple", Some(len), 1)
    }

    #[inline]
    fn serialize_tuple_struct(self, name: &'static str, len: usize) -> Result<PartsWriter<'a>, Misfit> {
        self.array(name, Some(len), 1)
    }

    fn serialize_tuple_variant(
        self,
        name: &'static str,
        _: u32,
        variant: &'static str,
        len: usize,
    ) -> Result<PartsWriter<'a>, Misfit> {
        self.variant(name, variant)?.array(name, Some(len), 2)
    }

    #[inline]
    fn serialize_map(self, len: Option<usize>) -> Result<PartsWriter<'a>, Misfit> {
        self.map("map", len, 1)
    }

    #[inline]
    fn serialize_struct(self, name: &'static str, len: usize) -> Result<PartsWriter<'a>, Misfit> {
        self.map(name, Some(len), 1)
    }

    fn serialize_struct_variant(
        self,
        name: &'static str,
        _: u32,
        variant: &'static str,
        len: usize,
    ) -> Result<PartsWriter<'a>, Misfit> {
        self.variant(name, variant)?.map(name, Some(len), 2)
    }

    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, elements: I) -> Written {
        let mut elements = elements.into_iter();
        let mut parts = self.array(type_name::<I>(), exact_len(&elements), 1)?;
        elements.try_for_each(|element| parts.add(&element))?;
        parts.finish()
    }

    fn collect_map<K: Serialize, V: Serialize, I: IntoIterator<Item = (K, V)>>(self, entries: I) -> Written {
        let mut entries = entries.into_iter();
        let mut parts = self.map(type_name::<I>(), exact_len(&entries), 1)?;
        entries.try_for_each(|(key, value)| parts.add(&key).and_then(|()| parts.add(&value)))?;
        parts.finish()
    }
}

fn exact_len(iterator: &impl Iterator) -> Option<usize> {
    let (least, most) = iterator.size_hint();
    most.filter(|most| *most == least)
}

/// An array or a map that is being written.
pub(super) struct PartsWriter<'a> {
    writer: &'a mut Writer,
    /// How much deeper its parts are than the value that it stands for: 2 within a variant, or else 1.
    levels: usize,
    is_map: bool,
    /// Where its head is, and the length that this tells.
    head: Range<usize>,
    told: Option<usize>,
    /// How many items have followed the head. An entry of a map is two.
    items: usize,
    /// It is an array of nothing but `u8`.
    only_u8: bool,
}

impl PartsWriter<'_> {
    #[inline]
    fn name(&mut self, name: &str) -> Written {
        self.items += 1;
        self.writer.cbor.str(name)?;
        Ok(())
    }

    #[inline]
    fn add<T: Serialize + ?Sized>(&mut self, value: &T) -> Written {
        self.items += 1;
        self.writer.wrote_u8 = false;
        self.writer.part(self.levels, value)?;
        self.only_u8 &= self.writer.wrote_u8;
        Ok(())
    }

    #[inline]
    fn finish(self) -> Written {
        let Self { writer, is_map, head, told, items, only_u8, .. } = self;
        let (start, len) = (head.start, if is_map { items / 2 } else { items });
        writer.wrote_u8 = false;
        if told.is_none() {
            writer.cbor.end()?;
        } else if told != Some(len) {
            // A hand-written impl may tell a wrong number of fields, since many formats ignore it.
            let mut right = Encoder::new(Vec::new());
            write_head(&mut right, is_map, Some(len))?;
            writer.cbor.writer_mut().splice(head, right.into_writer());
        }
        if only_u8 && len >= SHORTEST_PACKED { writer.pack(start) } else { Ok(()) }
    }
}

macro_rules! parts {
    ($($trait:ident { $(fn $method:ident($($name:ident)?);)* })*) => {$(
        impl ser::$trait for PartsWriter<'_> {
            type Ok = ();
            type Error = Misfit;

            $(fn $method<T: Serialize + ?Sized>(&mut self, $($name: &'static str,)? value: &T) -> Written {
                $(self.name($name)?;)?
                self.add(value)$(.map_err(|why| why.in_field($name)))?
            })*

            #[inline]
            fn end(self) -> Written {
                self.finish()
            }
        }
    )*};
}

parts! {
    SerializeSeq { fn serialize_element(); }
    SerializeTuple { fn serialize_element(); }
    SerializeTupleStruct { fn serialize_field(); }
    SerializeTupleVariant { fn serialize_field(); }
    SerializeMap { fn serialize_key(); fn serialize_value(); }
    SerializeStruct { fn serialize_field(name); }
    SerializeStructVariant { fn serialize_field(name); }
}
