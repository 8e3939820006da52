//! Makes values of any type that can be decoded, so that messages with private fields can be forged.

use entente_core::{FencingToken, NodeId};
use entente_sim::Rng;
use serde::de::value::{Error, MapDeserializer, SeqDeserializer};
use serde::de::{
    DeserializeOwned, DeserializeSeed, Deserializer, EnumAccess, IntoDeserializer, VariantAccess, Visitor,
};
use std::cell::RefCell;

/// Numbers that are small, or at which arithmetic tends to break.
const NUMBERS: [u64; 12] = [
    0,
    0,
    1,
    1,
    1,
    2,
    3,
    FencingToken::MAX_TIME + 9,
    u32::MAX as u64,
    i64::MAX as u64,
    u64::MAX - 1,
    u64::MAX,
];

/// What values are made of.
pub(super) struct Forge {
    pub(super) rng: RefCell<Rng>,
    pub(super) nodes: Vec<NodeId>,
    /// The id of the cluster, without which a message is seldom heeded.
    pub(super) cluster: u64,
}

impl Forge {
    pub(super) fn any<T: DeserializeOwned>(&self) -> T {
        std::iter::repeat_with(|| T::deserialize(Nonsense(self, None))).find_map(Result::ok).unwrap()
    }

    pub(super) fn pick<T: Clone>(&self, items: &[T]) -> T {
        items[self.below(items.len())].clone()
    }

    pub(super) fn below(&self, limit: usize) -> usize {
        self.rng.borrow_mut().number(0..=limit as u64 - 1) as usize
    }
}

/// A decoder that makes up its input. It gives the number, if it has one.
#[derive(Clone, Copy)]
struct Nonsense<'a>(&'a Forge, Option<u64>);

macro_rules! numbers {
    ($($method:ident $visit:ident,)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            visitor.$visit(self.1.unwrap_or_else(|| self.0.pick(&NUMBERS)) as _)
        }
    )*};
}

impl<'de> Deserializer<'de> for Nonsense<'_> {
    type Error = Error;

    numbers!(deserialize_u8 visit_u8, deserialize_u32 visit_u32, deserialize_u64 visit_u64,);

    serde::forward_to_deserialize_any! {
        i8 i16 i32 i64 u16 f32 f64 char str string bytes byte_buf unit unit_struct identifier ignored_any
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_str(self.0.pick(&["a", "b"]))
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_bool(self.0.pick(&[false, true]))
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.0.below(4) == 0 { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, name: &str, visitor: V) -> Result<V::Value, Error> {
        let likely = match name {
            "NodeId" => Some(self.0.pick(&self.0.nodes).0),
            "ClusterId" => Some(self.0.cluster),
            "Incarnation" => Some(0),
            _ => None,
        };
        visitor.visit_newtype_struct(Self(self.0, likely.filter(|_| self.0.below(8) > 0)))
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_tuple(self.0.below(4), visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_map(MapDeserializer::new(std::iter::repeat_n((self, self), self.0.below(3))))
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, length: usize, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_seq(SeqDeserializer::new(std::iter::repeat_n(self, length)))
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &str,
        length: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_tuple(length, visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_tuple(fields.len(), visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        variants: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_enum(Self(self.0, Some(self.0.below(variants.len()) as u64)))
    }
}

impl IntoDeserializer<'_> for Nonsense<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> EnumAccess<'de> for Nonsense<'_> {
    type Error = Error;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self), Error> {
        let variant = IntoDeserializer::<Error>::into_deserializer(self.1.unwrap_or_default());
        Ok((seed.deserialize(variant)?, Self(self.0, None)))
    }
}

impl<'de> VariantAccess<'de> for Nonsense<'_> {
    type Error = Error;

    fn unit_variant(self) -> Result<(), Error> {
        Ok(())
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(self)
    }

    fn tuple_variant<V: Visitor<'de>>(self, length: usize, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_tuple(length, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(self, fields: &[&str], visitor: V) -> Result<V::Value, Error> {
        self.deserialize_tuple(fields.len(), visitor)
    }
}
