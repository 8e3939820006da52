//! Serde types that are made up at run time, with their values.
//!
//! A [`Shape`] asks a deserializer for what derived code would, and takes whatever derived code would
//! take: fields by name or by position, variants by name or by number. Scalars use serde's own impls.

use std::cell::RefCell;
use std::fmt;

use fastrand::Rng;
use serde::de::{self, DeserializeSeed, EnumAccess, MapAccess, SeqAccess, VariantAccess, Visitor};
use serde::ser::{SerializeMap, SerializeSeq, SerializeStruct, SerializeStructVariant, SerializeTuple};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub(super) const NAMES: [&str; 8] = ["a", "b", "c", "d", "e", "f", "g", "h"];

/// Fields or variants. A field that is an option may be absent.
pub(super) type Named<T> = Vec<(&'static str, T)>;

macro_rules! scalars {
    ($($name:ident($type:ty) = $make:expr;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub(super) enum Kind { $($name),* }

        #[derive(Clone, Debug, PartialEq, Serialize)]
        #[serde(untagged)]
        pub(super) enum Scalar { $($name($type)),* }

        impl Kind {
            pub(super) const ALL: &[Self] = &[$(Self::$name),*];

            fn generate(self, rng: &mut Rng) -> Scalar {
                // Small numbers are as likely as large ones.
                let bits = rng.u128(..) >> rng.u32(..128);
                let bits = if rng.u8(..4) == 0 { !bits } else { bits };
                match self { $(Self::$name => Scalar::$name(($make)(bits))),* }
            }

            fn read<'de, D: Deserializer<'de>>(self, from: D) -> Result<Scalar, D::Error> {
                match self { $(Self::$name => <$type>::deserialize(from).map(Scalar::$name)),* }
            }
        }
    };
}

scalars! {
    Unit(()) = |_| ();
    Bool(bool) = |bits| bits % 2 == 0;
    U8(u8) = |bits| bits as u8;
    U32(u32) = |bits| bits as u32;
    U64(u64) = |bits| bits as u64;
    U128(u128) = |bits| bits;
    I16(i16) = |bits| bits as i16;
    I64(i64) = |bits| bits as i64;
    I128(i128) = |bits| bits as i128;
    F32(f32) = |bits| bits as i32 as f32 / 8.0;
    F64(f64) = |bits| bits as i64 as f64 / 10.0;
    Char(char) = |bits| char::from_u32(bits as u32 % 0x800).unwrap();
    Text(String) = |bits| "aé\0".chars().cycle().take(bits as usize % 30).collect();
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Shape {
    Scalar(Kind),
    Option(Box<Shape>),
    Newtype(Box<Shape>),
    List(Box<Shape>),
    Tuple(Vec<Shape>),
    Map(Box<[Shape; 2]>),
    Struct(Named<Shape>),
    /// A variant is a unit, a struct, or a newtype around anything else.
    Enum(Named<Option<Shape>>),
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Data {
    Scalar(Scalar),
    Option(Option<Box<Data>>),
    Newtype(Box<Data>),
    List(Vec<Data>),
    Tuple(Vec<Data>),
    Map(Vec<(Data, Data)>),
    Struct(Named<Data>),
    Variant(u32, &'static str, Option<Box<Data>>),
}

impl Shape {
    pub(super) fn generate(rng: &mut Rng, depth: u32) -> Self {
        let inner = |rng: &mut Rng| Self::generate(rng, depth - 1);
        let names = NAMES.into_iter().take(rng.usize(1..5));
        match if depth == 0 { 0 } else { rng.u8(..11) } {
            0 | 1 => Self::Scalar(*rng.choice(Kind::ALL).unwrap()),
            2 | 3 => Self::Option(inner(rng).into()),
            4 => Self::Newtype(inner(rng).into()),
            5 => Self::List(inner(rng).into()),
            6 => Self::Tuple(names.map(|_| inner(rng)).collect()),
            7 => Self::Map([inner(rng), inner(rng)].into()),
            8 | 9 => Self::Struct(names.map(|name| (name, inner(rng))).collect()),
            _ => Self::Enum(names.map(|name| (name, rng.bool().then(|| inner(rng)))).collect()),
        }
    }

    pub(super) fn value(&self, rng: &mut Rng) -> Data {
        match self {
            Self::Scalar(kind) => Data::Scalar(kind.generate(rng)),
            Self::Option(inner) => Data::Option((rng.u8(..3) > 0).then(|| inner.value(rng).into())),
            Self::Newtype(inner) => Data::Newtype(inner.value(rng).into()),
            Self::List(inner) => Data::List((0..rng.u8(..7)).map(|_| inner.value(rng)).collect()),
            Self::Tuple(parts) => Data::Tuple(parts.iter().map(|part| part.value(rng)).collect()),
            Self::Map(pair) => {
                Data::Map((0..rng.u8(..4)).map(|_| (pair[0].value(rng), pair[1].value(rng))).collect())
            }
            Self::Struct(fields) => {
                Data::Struct(fields.iter().map(|(name, it)| (*name, it.value(rng))).collect())
            }
            Self::Enum(variants) => {
                let at = rng.usize(..variants.len());
                Data::Variant(
                    at as u32,
                    variants[at].0,
                    variants[at].1.as_ref().map(|it| it.value(rng).into()),
                )
            }
        }
    }
}

thread_local! {
    /// The shape that [`Data`] is read as.
    pub(super) static SHAPE: RefCell<Shape> = const { RefCell::new(Shape::Scalar(Kind::Unit)) };
}

impl<'de> Deserialize<'de> for Data {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        SHAPE.with_borrow(|shape| shape.deserialize(from))
    }
}

impl Serialize for Data {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        macro_rules! parts {
            ($begin:expr, $method:ident, $parts:expr, |$part:pat_param| $($argument:expr),+) => {{
                let mut out = $begin?;
                $parts.iter().try_for_each(|$part| out.$method($($argument),+))?;
                out.end()
            }};
        }
        // Collections of odd length don't say how long they are.
        let told = |len: usize| Some(len).filter(|len| len % 2 == 0);
        match self {
            Self::Scalar(scalar) => scalar.serialize(to),
            Self::Option(inner) => inner.serialize(to),
            Self::Newtype(inner) => to.serialize_newtype_struct("Newtype", inner),
            Self::List(all) => parts!(to.serialize_seq(told(all.len())), serialize_element, all, |it| it),
            Self::Tuple(all) => parts!(to.serialize_tuple(all.len()), serialize_element, all, |it| it),
            Self::Map(all) => {
                parts!(to.serialize_map(told(all.len())), serialize_entry, all, |it| &it.0, &it.1)
            }
            Self::Struct(all) => {
                parts!(to.serialize_struct("Struct", all.len()), serialize_field, all, |it| it.0, &it.1)
            }
            Self::Variant(at, name, content) => match content.as_deref() {
                None => to.serialize_unit_variant("Enum", *at, name),
                Some(Self::Struct(all)) => {
                    parts!(
                        to.serialize_struct_variant("Enum", *at, name, all.len()),
                        serialize_field,
                        all,
                        |it| it.0,
                        &it.1
                    )
                }
                Some(other) => to.serialize_newtype_variant("Enum", *at, name, other),
            },
        }
    }
}

impl<'de> DeserializeSeed<'de> for &Shape {
    type Value = Data;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<Data, D::Error> {
        match self {
            Shape::Scalar(kind) => kind.read(from).map(Data::Scalar),
            Shape::Option(_) => from.deserialize_option(self),
            Shape::Newtype(_) => from.deserialize_newtype_struct("Newtype", self),
            Shape::List(_) => from.deserialize_seq(self),
            Shape::Tuple(parts) => from.deserialize_tuple(parts.len(), self),
            Shape::Map(_) => from.deserialize_map(self),
            Shape::Struct(fields) => from.deserialize_struct("Struct", &NAMES[..fields.len()], self),
            Shape::Enum(variants) => from.deserialize_enum("Enum", &NAMES[..variants.len()], self),
        }
    }
}

fn wrong<T, E: de::Error>(what: &str) -> Result<T, E> {
    Err(E::custom(what))
}

impl<'de> Visitor<'de> for &Shape {
    type Value = Data;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self:?}")
    }

    fn visit_none<E: de::Error>(self) -> Result<Data, E> {
        if matches!(self, Shape::Option(_)) { Ok(Data::Option(None)) } else { wrong("no option") }
    }

    fn visit_some<D: Deserializer<'de>>(self, from: D) -> Result<Data, D::Error> {
        let Shape::Option(inner) = self else { return wrong("no option") };
        Ok(Data::Option(Some(inner.deserialize(from)?.into())))
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, from: D) -> Result<Data, D::Error> {
        let Shape::Newtype(inner) = self else { return wrong("no newtype") };
        Ok(Data::Newtype(inner.deserialize(from)?.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<Data, A::Error> {
        let mut next = |shape| seq.next_element_seed(shape);
        let present = |data: Option<Data>| data.map_or_else(|| wrong("too short"), Ok);
        match self {
            Shape::List(inner) => {
                std::iter::from_fn(|| next(&**inner).transpose()).collect::<Result<_, _>>().map(Data::List)
            }
            Shape::Tuple(parts) => {
                parts.iter().map(|it| present(next(it)?)).collect::<Result<_, _>>().map(Data::Tuple)
            }
            Shape::Struct(fields) => {
                let fields = fields.iter().map(|(name, it)| Ok((*name, present(next(it)?)?)));
                fields.collect::<Result<_, _>>().map(Data::Struct)
            }
            _ => wrong("no sequence"),
        }
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Data, A::Error> {
        let fields = match self {
            Shape::Struct(fields) => fields,
            Shape::Map(pair) => {
                let entries = std::iter::from_fn(|| map.next_entry_seed(&pair[0], &pair[1]).transpose());
                return entries.collect::<Result<_, _>>().map(Data::Map);
            }
            _ => return wrong("no map"),
        };
        let absent = |shape: &Shape| matches!(shape, Shape::Option(_)).then_some(Data::Option(None));
        let mut found: Vec<_> = fields.iter().map(|(_, shape)| absent(shape)).collect();
        while let Some(at) = map.next_key_seed(Position(fields))? {
            match at {
                Some(at) => found[at] = Some(map.next_value_seed(&fields[at].1)?),
                None => _ = map.next_value::<de::IgnoredAny>()?,
            }
        }
        let all: Option<_> = fields.iter().zip(found).map(|((name, _), data)| Some((*name, data?))).collect();
        all.map_or_else(|| wrong("a field is missing"), |all| Ok(Data::Struct(all)))
    }

    fn visit_enum<A: EnumAccess<'de>>(self, access: A) -> Result<Data, A::Error> {
        let Shape::Enum(variants) = self else { return wrong("no enum") };
        let (Some(at), variant) = access.variant_seed(Position(variants))? else {
            return wrong("no such variant");
        };
        let content = match &variants[at].1 {
            None => variant.unit_variant().map(|()| None)?,
            Some(shape @ Shape::Struct(fields)) => {
                Some(variant.struct_variant(&NAMES[..fields.len()], shape)?)
            }
            Some(shape) => Some(variant.newtype_variant_seed(shape)?),
        };
        Ok(Data::Variant(at as u32, variants[at].0, content.map(Box::new)))
    }
}

/// Finds a field or a variant.
struct Position<'a, T>(&'a Named<T>);

impl<'de, T> DeserializeSeed<'de> for Position<'_, T> {
    type Value = Option<usize>;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<Self::Value, D::Error> {
        from.deserialize_identifier(self)
    }
}

impl<T> Visitor<'_> for Position<'_, T> {
    type Value = Option<usize>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an identifier")
    }

    fn visit_u64<E>(self, at: u64) -> Result<Self::Value, E> {
        Ok(Some(at as usize).filter(|at| *at < self.0.len()))
    }

    fn visit_str<E>(self, name: &str) -> Result<Self::Value, E> {
        Ok(self.0.iter().position(|it| it.0 == name))
    }
}
