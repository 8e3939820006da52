//! Naming a key, or a range of keys, without owning one.

use std::ops::{self, Bound, RangeBounds};
use std::rc::Rc;
use std::sync::Arc;

use super::key::{OrderedKey, escape};
use crate::KeyRange;

/// What can stand for a key of type `K`: the key itself, a pointer to it, `str` for a `String`, a slice
/// for a `Vec<u8>`, or a tuple that has `&str` where the key has a `String`.
#[diagnostic::on_unimplemented(message = "`{Self}` can't stand for a key of type `{K}`")]
pub trait AsKey<K> {
    /// Appends the bytes of the key that it stands for.
    fn append_key(&self, out: &mut Vec<u8>);
}

/// A range of keys of type `K`, such as `..`, `1..=9`, or `"a".."m"` for a `String`.
///
/// The compiler infers `Q`, which only keeps ranges of keys apart from ranges of their borrowed forms.
#[diagnostic::on_unimplemented(message = "`{Self}` is not a range of keys of type `{K}`")]
pub trait KeyBounds<K, Q> {
    /// The range of the keys' bytes.
    fn key_range(&self) -> KeyRange;
}

mod sealed {
    /// Stands for a `K`, and is neither a `K` nor a pointer to one.
    pub trait Borrowed<K>: super::AsKey<K> {}
}

/// The bytes under which a table stores a key.
pub fn bytes_of<K>(key: &(impl AsKey<K> + ?Sized)) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(32);
    key.append_key(&mut bytes);
    bytes
}

fn range_of<K, Q: AsKey<K>>(range: &impl RangeBounds<Q>) -> KeyRange {
    KeyRange::new(range.start_bound().map(bytes_of), range.end_bound().map(bytes_of))
}

macro_rules! pointers {
    ($($pointer:ty),*) => {$(
        impl<K: OrderedKey> AsKey<K> for $pointer {
            fn append_key(&self, out: &mut Vec<u8>) {
                K::encode(self, out);
            }
        }
    )*};
}

pointers!(K, &K, &mut K, Box<K>, Rc<K>, Arc<K>);

macro_rules! strings {
    ($($key:ty: $form:ty $(where $len:ident)?;)*) => {$(
        impl<$(const $len: usize)?> AsKey<$key> for $form {
            fn append_key(&self, out: &mut Vec<u8>) {
                escape(self.as_ref(), out);
            }
        }

        impl<$(const $len: usize)?> sealed::Borrowed<$key> for $form {}
    )*};
}

strings! {
    String: str;
    String: &str;
    Vec<u8>: [u8];
    Vec<u8>: &[u8];
    Vec<u8>: [u8; N] where N;
    Vec<u8>: &[u8; N] where N;
}

/// Each field is either a key of its own type or a `&str`. This goes through the fields and takes both
/// choices at each. The first bracket gathers the generic types, and the second notes each `&str`.
macro_rules! tuples {
    ([$($generic:ident)*] [$($lent:tt)*] [$($done:tt)*] $field:tt $part:ident $($rest:tt)*) => {
        tuples!([$($generic)* $part] [$($lent)*] [$($done)* ($field, $part, $part)] $($rest)*);
        tuples!([$($generic)*] [$($lent)* $field] [$($done)* ($field, String, &str)] $($rest)*);
    };
    // With no `&str` the tuple is the key itself.
    ([$($generic:ident)*] [] [$($done:tt)*]) => {};
    ([$($generic:ident)*] [$($lent:tt)+] [$(($field:tt, $key:ty, $form:ty))*]) => {
        impl<$($generic: OrderedKey),*> AsKey<($($key,)*)> for ($($form,)*) {
            fn append_key(&self, out: &mut Vec<u8>) {
                $(AsKey::<$key>::append_key(&self.$field, out);)*
            }
        }

        impl<$($generic: OrderedKey),*> sealed::Borrowed<($($key,)*)> for ($($form,)*) {}
    };
}

tuples!([] [] [] 0 A 1 B);
tuples!([] [] [] 0 A 1 B 2 C);
tuples!([] [] [] 0 A 1 B 2 C 3 D);

impl<K: OrderedKey, R: RangeBounds<K>> KeyBounds<K, ()> for R {
    fn key_range(&self) -> KeyRange {
        range_of::<K, K>(self)
    }
}

macro_rules! borrowed_ranges {
    ($($range:ty),*) => {$(
        impl<K, Q: sealed::Borrowed<K>> KeyBounds<K, (Q,)> for $range {
            fn key_range(&self) -> KeyRange {
                range_of::<K, Q>(self)
            }
        }
    )*};
}

borrowed_ranges!(
    ops::Range<Q>,
    ops::RangeFrom<Q>,
    ops::RangeInclusive<Q>,
    ops::RangeTo<Q>,
    ops::RangeToInclusive<Q>,
    (Bound<Q>, Bound<Q>)
);
