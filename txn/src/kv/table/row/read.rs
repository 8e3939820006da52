//! From CBOR to serde's types. Fields and variants are found by name alone, and no number is rounded.

use minicbor::Decoder;
use minicbor::data::Type;
use serde::de::value::{BorrowedStrDeserializer, SeqDeserializer};
use serde::de::{self, Deserialize, DeserializeSeed, Deserializer, Visitor};

use super::compare::rounded;
use super::item::{Item, deeper, has_next};
use super::{Form, Misfit};

pub(super) struct Reader<'de> {
    cbor: Decoder<'de>,
    form: Form,
    depth: usize,
    /// Where the latest key of a map begins.
    key_at: Option<usize>,
    /// The type has passed over an item, as it does a field that it doesn't know.
    pub(super) ignored: bool,
    /// The type has taken an item without saying what it expected, as an untagged enum does.
    pub(super) untyped: bool,
    /// One such item was the whole value.
    pub(super) untyped_root: bool,
    /// One such item was a number that an `f32` can't hold.
    pub(super) untyped_wide_number: bool,
}

impl<'de> Reader<'de> {
    #[inline]
    pub(super) fn new(cbor: &'de [u8], form: Form) -> Self {
        let (depth, key_at, ignored, untyped, untyped_root, untyped_wide_number) = Default::default();
        Self {
            cbor: Decoder::new(cbor),
            form,
            depth,
            key_at,
            ignored,
            untyped,
            untyped_root,
            untyped_wide_number,
        }
    }

    /// Reads all of the CBOR as a `V`.
    pub(super) fn read<V: Deserialize<'de>>(&mut self) -> Result<V, Misfit> {
        let value = V::deserialize(&mut *self)?;
        if self.cbor.position() < self.cbor.input().len() {
            return Err(Misfit::new("bytes are left over"));
        }
        Ok(value)
    }

    #[inline]
    fn take(&mut self) -> Result<Item<'de>, Misfit> {
        Item::take(&mut self.cbor)
    }

    #[inline]
    fn within<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T, Misfit>) -> Result<T, Misfit> {
        self.depth = deeper(self.depth)?;
        let value = read(self);
        self.depth -= 1;
        value
    }

    /// Hands an item to a visitor, which refuses one of the wrong type or out of its range.
    #[inline]
    fn visit<V: Visitor<'de>>(&mut self, item: Item<'de>, visitor: V) -> Result<V::Value, Misfit> {
        match item {
            Item::Some => self.within(|reader| visitor.visit_some(reader)),
            Item::Array(left) => self.parts(left, false, |parts| visitor.visit_seq(parts)),
            Item::Map(left) => self.parts(left, false, |parts| visitor.visit_map(parts)),
            scalar => visit_scalar(scalar, visitor),
        }
    }

    /// Reads an array or a map, and demands that nothing of it is left.
    fn parts<T>(
        &mut self,
        left: Option<u64>,
        is_struct: bool,
        read: impl FnOnce(&mut PartsReader<'_, 'de>) -> Result<T, Misfit>,
    ) -> Result<T, Misfit> {
        self.within(|reader| {
            let mut parts = PartsReader { reader, left, is_struct, field: None };
            let value = read(&mut parts)?;
            if parts.has_next()? { Err(Misfit::new("it has more elements than the type")) } else { Ok(value) }
        })
    }

    /// The name of a field or a variant. Serde would also take a number, as its position.
    #[inline]
    fn name(&mut self) -> Result<&'de str, Misfit> {
        match self.take()? {
            Item::Text(name) => Ok(name),
            other => Err(unexpected(other, &"the name of a field or a variant")),
        }
    }
}

fn visit_scalar<'de, V: Visitor<'de>>(item: Item<'de>, visitor: V) -> Result<V::Value, Misfit> {
    match item {
        Item::Null => visitor.visit_unit(),
        Item::Bool(value) => visitor.visit_bool(value),
        Item::Unsigned(number) => match u64::try_from(number) {
            Ok(number) => visitor.visit_u64(number),
            Err(_) => visitor.visit_u128(number),
        },
        Item::Negative(number) => match i64::try_from(number) {
            Ok(number) => visitor.visit_i64(number),
            Err(_) => visitor.visit_i128(number),
        },
        Item::F32(bits) => visitor.visit_f32(f32::from_bits(bits)),
        Item::F64(bits) => visitor.visit_f64(f64::from_bits(bits)),
        Item::Text(text) => visitor.visit_borrowed_str(text),
        Item::Bytes(bytes) => visitor.visit_borrowed_bytes(bytes),
        Item::Packed(bytes) => SeqDeserializer::new(bytes.iter().copied()).deserialize_any(visitor),
        other => Err(unexpected(other, &visitor)),
    }
}

#[cold]
fn unexpected(item: Item<'_>, expected: &dyn de::Expected) -> Misfit {
    let found = match item {
        Item::Null => "nothing",
        Item::Bool(_) => "a boolean",
        Item::Unsigned(_) | Item::Negative(_) | Item::F32(_) | Item::F64(_) => "a number",
        Item::Text(_) => "a string",
        Item::Bytes(_) => "bytes",
        Item::Packed(_) | Item::Array(_) => "a sequence",
        Item::Some => "an option",
        Item::Map(_) => "a map",
        Item::End => "the end of a sequence",
    };
    de::Error::invalid_type(de::Unexpected::Other(found), expected)
}

macro_rules! as_it_is {
    ($($method:ident($($unused:ty),*))*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, $(_: $unused,)* visitor: V) -> Result<V::Value, Misfit> {
            let item = self.take()?;
            self.visit(item, visitor)
        }
    )*};
}

impl<'de> Deserializer<'de> for &mut Reader<'de> {
    type Error = Misfit;

    as_it_is! {
        deserialize_bool() deserialize_char() deserialize_str() deserialize_string() deserialize_map()
        deserialize_i8() deserialize_i16() deserialize_i32() deserialize_i64() deserialize_i128()
        deserialize_u8() deserialize_u16() deserialize_u32() deserialize_u64() deserialize_u128()
        deserialize_unit() deserialize_unit_struct(&'static str)
        deserialize_tuple(usize) deserialize_tuple_struct(&'static str, usize)
    }

    fn is_human_readable(&self) -> bool {
        self.form == Form::Readable
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Misfit> {
        let item = self.take()?;
        self.untyped = true;
        self.untyped_root |= self.depth == 0;
        self.untyped_wide_number |= item.as_floats().is_some_and(|(narrow, _)| !item.equals(narrow.into()));
        self.visit(item, visitor)
    }

    fn deserialize_f32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Misfit> {
        let item = self.take()?;
        match item.as_floats() {
            Some((float, _)) if !item.equals(float.into()) => Err(rounded(float.into())),
            _ => self.visit(item, visitor),
        }
    }

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Misfit> {
        let item = self.take()?;
        match item.as_floats() {
            Some((_, float)) if !item.equals(float) => Err(rounded(float)),
            _ => self.visit(item, visitor),
        }
    }

    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Misfit> {
        match self.take()? {
            Item::Packed(bytes) => visitor.visit_borrowed_bytes(bytes),
            item => self.visit(item, visitor),
        }
    }

    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Misfit> {
        self.deserialize_bytes(visitor)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Misfit> {
        match self.take()? {
            Item::Bytes(bytes) => self.visit(Item::Packed(bytes), visitor),
            item => self.visit(item, visitor),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Misfit> {
        if matches!(self.cbor.datatype()?, Type::Null | Type::Tag) {
            let start = self.cbor.position();
            match self.take()? {
                Item::Null => return visitor.visit_none(),
                Item::Some => {}
                _ => self.cbor.set_position(start),
            }
        }
        self.within(|reader| visitor.visit_some(reader))
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Misfit> {
        self.within(|reader| visitor.visit_newtype_struct(reader))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Misfit> {
        match self.take()? {
            Item::Map(left) => self.parts(left, true, |parts| visitor.visit_map(parts)),
            other => Err(unexpected(other, &visitor)),
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Misfit> {
        match self.take()? {
            Item::Text(name) => visitor.visit_enum(BorrowedStrDeserializer::new(name)),
            Item::Map(Some(1)) => self.within(|reader| visitor.visit_enum(reader)),
            other => Err(unexpected(other, &visitor)),
        }
    }

    /// A struct with a flattened map in it takes that map's keys here, and they may be of any type.
    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Misfit> {
        if self.key_at == Some(self.cbor.position()) {
            return self.deserialize_str(visitor);
        }
        visitor.visit_borrowed_str(self.name()?)
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Misfit> {
        self.ignored = true;
        self.cbor.skip()?;
        visitor.visit_unit()
    }
}

/// An array or a map that is being read.
struct PartsReader<'a, 'de> {
    reader: &'a mut Reader<'de>,
    left: Option<u64>,
    is_struct: bool,
    /// The field whose value comes next.
    field: Option<&'de str>,
}

impl PartsReader<'_, '_> {
    #[inline]
    fn has_next(&mut self) -> Result<bool, Misfit> {
        has_next(&mut self.left, &mut self.reader.cbor)
    }

    /// Damaged bytes may claim more parts than they have room for.
    fn hint(&self) -> Option<usize> {
        let room = self.reader.cbor.input().len() - self.reader.cbor.position();
        self.left.map(|left| left.min(room as u64) as usize)
    }
}

impl<'de> de::SeqAccess<'de> for PartsReader<'_, 'de> {
    type Error = Misfit;

    fn next_element_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<Option<T::Value>, Misfit> {
        if self.has_next()? { seed.deserialize(&mut *self.reader).map(Some) } else { Ok(None) }
    }

    fn size_hint(&self) -> Option<usize> {
        self.hint()
    }
}

impl<'de> de::MapAccess<'de> for PartsReader<'_, 'de> {
    type Error = Misfit;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>, Misfit> {
        if !self.has_next()? {
            return Ok(None);
        }
        if self.is_struct {
            let name = *self.field.insert(self.reader.name()?);
            return seed.deserialize(BorrowedStrDeserializer::new(name)).map(Some);
        }
        self.reader.key_at = Some(self.reader.cbor.position());
        seed.deserialize(&mut *self.reader).map(Some)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, Misfit> {
        seed.deserialize(&mut *self.reader).map_err(|why| self.field.into_iter().fold(why, Misfit::in_field))
    }

    fn size_hint(&self) -> Option<usize> {
        self.hint()
    }
}

/// A variant that has content.
impl<'de> de::EnumAccess<'de> for &mut Reader<'de> {
    type Error = Misfit;
    type Variant = Self;

    fn variant_seed<V: DeserializeSeed<'de>>(self, seed: V) -> Result<(V::Value, Self), Misfit> {
        Ok((seed.deserialize(BorrowedStrDeserializer::<Misfit>::new(self.name()?))?, self))
    }
}

impl<'de> de::VariantAccess<'de> for &mut Reader<'de> {
    type Error = Misfit;

    fn unit_variant(self) -> Result<(), Misfit> {
        Deserialize::deserialize(self)
    }

    fn newtype_variant_seed<T: DeserializeSeed<'de>>(self, seed: T) -> Result<T::Value, Misfit> {
        seed.deserialize(self)
    }

    fn tuple_variant<V: Visitor<'de>>(self, len: usize, visitor: V) -> Result<V::Value, Misfit> {
        self.deserialize_tuple(len, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Misfit> {
        self.deserialize_struct("", fields, visitor)
    }
}
