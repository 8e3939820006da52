//! What `put` accepts, `get` gives back equal.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, UNIX_EPOCH};

use entente_txn::limits::{MAX_VALUE, MAX_VALUE_DEPTH};
use entente_txn::{Operations, Store, Table};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{comes_back, read_as, refusal};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Peer {
    address: SocketAddr,
    id: uuid::Uuid,
    key: Vec<u8>,
    note: Option<Option<String>>,
}

fn peer() -> Peer {
    let (address, id) = ("127.0.0.1:7001".parse().unwrap(), uuid::Uuid::from_u128(7 << 100));
    Peer { address, id, key: vec![200; 9], note: Some(None) }
}

#[test]
fn json_values_come_back() {
    comes_back(json!({"a": [1, -2, 0.1, null, u64::MAX], "b": {"c": "d", "e": true}}));
    comes_back([Some(json!(null)), None]);
}

#[test]
fn tagged_enums_come_back() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(tag = "kind")]
    enum Internal {
        Left,
        Joined(Peer),
        Moved { to: IpAddr, load: f32 },
    }
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(tag = "kind", content = "with")]
    enum Adjacent {
        Left,
        Joined(Peer),
        Both(u128, Option<()>),
    }
    comes_back([
        Internal::Left,
        Internal::Joined(peer()),
        Internal::Moved { to: [127, 0, 0, 1].into(), load: 0.1 },
    ]);
    comes_back([Adjacent::Left, Adjacent::Joined(peer()), Adjacent::Both(u128::MAX, Some(()))]);
}

#[test]
fn untagged_enums_come_back() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Setting {
        Nothing,
        Whole(i64),
        Fraction(f64),
        Text(String),
        Member(Peer),
        List(Vec<Setting>),
    }
    use Setting::*;
    comes_back(List(vec![Nothing, Whole(1), Fraction(1.0), Text("1".into()), Member(peer()), List(vec![])]));
}

#[test]
fn flattened_fields_come_back() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Member<Rest> {
        name: String,
        #[serde(flatten)]
        rest: Rest,
    }
    comes_back(Member { name: "a".into(), rest: peer() });
    comes_back(Member { name: "a".into(), rest: BTreeMap::from([(0, 1), (5, 6)]) });
    let twice = Member { name: "a".into(), rest: BTreeMap::from([("name".to_owned(), "b".to_owned())]) };
    assert!(refusal(&twice).contains("duplicate field `name`"));
}

#[test]
fn fields_that_are_skipped_when_empty_come_back() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Rules {
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        allow: Vec<u32>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        deny: Vec<u32>,
    }
    comes_back(Rules { allow: vec![], deny: vec![7] });
    comes_back(Rules { allow: vec![], deny: vec![] });
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Stage {
    #[serde(skip)]
    Draft,
    Open,
    Paid,
    Refunded,
}

#[test]
fn a_variant_after_a_skipped_one_comes_back() {
    comes_back([Stage::Open, Stage::Paid]);
    comes_back(Stage::Refunded);
}

#[test]
fn what_postcard_could_store_comes_back() {
    #[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
    struct Unit;
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Byte(u8);
    comes_back([None, Some(None), Some(Some(None)), Some(Some(Some(())))]);
    comes_back((Some(Unit), 'é', [0_u8; 0], [255_u8; 32], Ok::<u8, String>(1), 1..5));
    comes_back((u128::MAX, i128::MIN, -(1_i128 << 64), i128::from(i64::MIN) - 1, u64::MAX, i64::MIN));
    comes_back((f32::MIN_POSITIVE, f64::INFINITY, Duration::MAX, UNIX_EPOCH + Duration::new(5, 6), peer()));
    comes_back(BTreeMap::from([((1, Some(Unit)), 'a'), ((1, None), 'b')]));
    comes_back((vec![Some(1_u8); 9], Vec::from_iter((0..9).map(Byte)), vec![(1_u8,); 9], vec![[1_u8; 4]; 4]));
    comes_back(Cow::Borrowed("either variant writes the same text"));
    comes_back(HashMap::<u32, HashSet<u8>>::from_iter((0..99).map(|key| (key, (0..99).collect()))));

    let odd_nan = f64::from_bits(f64::NAN.to_bits() | 77);
    let back: [f64; 2] = read_as(&[odd_nan, -0.0]).unwrap();
    assert_eq!(back.map(f64::to_bits), [odd_nan, -0.0].map(f64::to_bits));
}

#[test]
fn a_type_that_can_be_read_only_by_position_comes_back_and_notices_a_change() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(rename_all(serialize = "UPPERCASE"))]
    struct Old {
        low: Option<u8>,
        high: Option<u8>,
    }
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(rename_all(serialize = "UPPERCASE"))]
    struct Reordered {
        high: Option<u8>,
        low: Option<u8>,
    }
    let old = Old { low: Some(1), high: Some(9) };
    assert!(read_as::<Reordered>(&old).unwrap_err().contains("only by position"));
    comes_back(old);
}

#[test]
fn a_value_that_is_written_differently_each_time_comes_back() {
    static NONCE: AtomicU32 = AtomicU32::new(1);
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[serde(from = "(u32, u32)", into = "(u32, u32)")]
    struct Masked(u32);
    impl From<Masked> for (u32, u32) {
        fn from(secret: Masked) -> Self {
            let nonce = NONCE.fetch_add(1, Ordering::Relaxed);
            (nonce, secret.0 ^ nonce)
        }
    }
    impl From<(u32, u32)> for Masked {
        fn from((nonce, masked): (u32, u32)) -> Self {
            Self(masked ^ nonce)
        }
    }
    comes_back(Masked(1000));
}

/// A type that is written as a string.
macro_rules! as_text {
    ($name:ident($inner:ty), $write:expr, $read:expr) => {
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(from = "String", into = "String")]
        struct $name($inner);
        impl From<$name> for String {
            fn from(value: $name) -> Self {
                $write(value.0)
            }
        }
        impl From<String> for $name {
            fn from(text: String) -> Self {
                Self($read(text))
            }
        }
    };
}

#[test]
fn a_hash_set_that_is_written_as_one_string_always_comes_back() {
    as_text!(Tags(HashSet<char>), String::from_iter, |text: String| text.chars().collect());
    for size in [2, 3, 8].repeat(50) {
        comes_back(Tags(('a'..).take(size).collect()));
    }
}

#[test]
fn a_negative_zero_in_a_string_may_lose_its_sign_and_nothing_else_may_change() {
    as_text!(Unsigned(String), String::from, |text: String| text.replace('-', ""));
    assert_eq!(read_as(&Unsigned("-0.00".into())), Ok(Unsigned("0.00".into())));
    assert!(refusal(&Unsigned("-0.01".into())).contains("another value"));
}

#[test]
fn a_readable_form_that_rounds_changes_no_value() {
    /// For people it is written as whole kilobytes.
    #[derive(Debug, PartialEq)]
    struct Size(u64);
    impl Serialize for Size {
        fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
            if to.is_human_readable() {
                format!("{}", self.0 / 1000).serialize(to)
            } else {
                self.0.serialize(to)
            }
        }
    }
    impl<'de> Deserialize<'de> for Size {
        fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
            if !from.is_human_readable() {
                return u64::deserialize(from).map(Self);
            }
            Ok(Self(String::deserialize(from)?.parse::<u64>().unwrap() * 1000))
        }
    }
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(tag = "kind")]
    enum Tagged {
        File { size: Size },
    }
    comes_back(Size(1234));
    comes_back(Tagged::File { size: Size(2000) });
    assert!(refusal(&Tagged::File { size: Size(1234) }).contains("another value"));
}

#[test]
fn a_struct_that_tells_a_wrong_number_of_fields_comes_back() {
    #[derive(Debug, PartialEq, Deserialize)]
    struct Miscounted {
        told: usize,
        other: u8,
    }
    impl Serialize for Miscounted {
        fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
            use serde::ser::SerializeStruct;
            let mut fields = to.serialize_struct("Miscounted", self.told)?;
            fields.serialize_field("told", &self.told)?;
            fields.serialize_field("other", &self.other)?;
            fields.end()
        }
    }
    comes_back([0, 1, 3, 300].map(|told| Miscounted { told, other: 7 }));
}

#[test]
fn what_would_not_come_back_is_refused_with_the_reason() {
    assert!(refusal(&Stage::Draft).contains("Stage::Draft cannot be serialized"));

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct NoDefault {
        #[serde(skip_serializing_if = "Vec::is_empty")]
        allow: Vec<u32>,
    }
    assert!(refusal(&NoDefault { allow: vec![] }).contains("missing field `allow`"));

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Forgetful {
        #[serde(skip_deserializing)]
        count: u32,
    }
    assert!(refusal(&Forgetful { count: 1 }).contains("another value"));

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Either<A, B> {
        First(A),
        Second(B),
    }
    use Either::Second;
    assert!(refusal(&Second::<String, String>("a".into())).contains("another variant"));
    assert!(refusal(&[Second::<u32, u64>(1)]).contains("another variant"));
    assert!(refusal(&[Second::<Vec<u32>, Vec<String>>(vec![])]).contains("another variant"));
    assert!(refusal(&[Second::<BTreeSet<u32>, Vec<u32>>(vec![2, 1])]).contains("another variant"));
    assert!(refusal(&[Second::<f64, i64>(1)]).contains("another value"));
    assert!(refusal(&[Second::<f32, f64>(0.1)]).contains("another value"));
    comes_back([Second::<u32, u64>(u64::MAX)]);
}

#[test]
fn bytes_take_their_own_length() {
    let (table, mut txn) = (Table::<u8, Vec<u8>>::new("t"), Store::builder().in_memory().begin());
    let value = vec![255; MAX_VALUE / 64];
    table.put(&mut txn, &1, &value).unwrap();
    assert_eq!(txn.get("t", [1]).unwrap().unwrap().len(), value.len() + 15);
    assert!(table.get(&mut txn, &1).unwrap() == Some(value));
}

#[test]
fn nesting_up_to_the_limit_fits_a_threads_stack_and_more_is_refused() {
    let nested = |depth| {
        (0..depth).fold(json!(1), |inner, _| serde_json::Map::from_iter([("a".into(), inner)]).into())
    };
    comes_back(nested(MAX_VALUE_DEPTH));
    assert!(refusal(&nested(MAX_VALUE_DEPTH + 1)).contains("nested more than"));

    // Reading a number as this would recurse for ever, without taking a byte.
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Chain(Option<Box<Chain>>);
    assert!(read_as::<Chain>(&1).unwrap_err().contains("nested more than"));
}

#[test]
fn a_row_has_the_bytes_that_the_manual_gives() {
    #[derive(Serialize, Deserialize)]
    struct Order {
        total: i64,
        stage: Stage,
        note: Option<Option<u8>>,
        hash: [u8; 4],
    }
    let mut txn = Store::builder().in_memory().begin();
    let order = Order { total: -10, stage: Stage::Paid, note: Some(None), hash: [1, 2, 3, 255] };
    Table::new("t").put(&mut txn, &1_u8, &order).unwrap();
    let row = b"\x80\0EnRow\x02\xA4\x65total\x29\x65stage\x64Paid\x64note\xD8\x7A\xF6\x64hash\xD8\x40\x44\x01\x02\x03\xFF";
    assert_eq!(txn.get("t", [1]).unwrap().unwrap(), row);
}

#[test]
fn errors_stay_on_one_short_line() {
    let error = read_as::<Stage>(&"a\nb".repeat(10_000)).unwrap_err();
    assert!(
        error.len() < 1000 && error.contains(r"unknown variant `a\nb") && !error.contains('\n'),
        "{error}"
    );
}
