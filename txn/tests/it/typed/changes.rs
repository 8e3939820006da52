//! Reading rows through the types of a program's next version, or its last.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::read_as;

#[test]
fn an_integer_keeps_its_value_in_another_type_or_is_an_error() {
    assert_eq!(read_as(&10_u64), Ok(10_i64));
    assert_eq!(read_as(&-10_i128), Ok(-10_i8));
    assert_eq!(read_as(&10_u8), Ok(Some(10.0_f32)));
    assert!(read_as::<u64>(&-1).is_err() && read_as::<u8>(&256).is_err() && read_as::<bool>(&1).is_err());
}

#[test]
fn no_number_is_rounded() {
    assert!(read_as::<f64>(&((1_u64 << 53) + 1)).unwrap_err().contains("rounded"));
    assert!(read_as::<f64>(&u64::MAX).is_err() && read_as::<i64>(&1.5).is_err());
    assert!(read_as::<f32>(&0.1_f64).is_err() && read_as::<f32>(&1e300).is_err());
    assert_eq!(read_as(&0.5_f64), Ok(0.5_f32));

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(tag = "kind")]
    enum Tagged<N> {
        Sum { exact: f64, of: N },
    }
    assert!(read_as::<Tagged<f32>>(&Tagged::Sum { exact: 0.1, of: 0.1 }).unwrap_err().contains("rounded"));
    assert!(read_as::<Tagged<f32>>(&Tagged::Sum { exact: 16777216.0, of: 16777217.0 }).is_err());
    assert!(read_as::<Tagged<f64>>(&Tagged::Sum { exact: 0.1, of: i64::MAX }).is_err());
    assert_eq!(read_as(&Tagged::Sum { exact: 0.1, of: 3 }), Ok(Tagged::Sum { exact: 0.1, of: 3.0_f32 }));
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Transfer {
    from: u32,
    to: u32,
}

#[test]
fn reordered_fields_keep_their_values() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Reordered {
        to: u32,
        from: u32,
    }
    assert_eq!(read_as(&Transfer { from: 1, to: 2 }), Ok(Reordered { to: 2, from: 1 }));
}

#[test]
fn an_inserted_variant_moves_no_other() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    enum Old {
        Open,
        Paid,
    }
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    enum New {
        Open,
        Refunded,
        Paid,
    }
    assert_eq!((read_as(&Old::Paid), read_as(&New::Paid)), (Ok(New::Paid), Ok(Old::Paid)));
    assert!(read_as::<Old>(&New::Refunded).unwrap_err().contains("unknown variant `Refunded`"));
    assert!(read_as::<Old>(&1).is_err());
}

#[test]
fn old_and_new_copies_read_each_others_rows_when_a_field_with_a_default_is_added() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct New {
        from: u32,
        #[serde(default)]
        tags: Vec<String>,
        to: u32,
    }
    assert_eq!(read_as(&Transfer { from: 1, to: 2 }), Ok(New { from: 1, tags: vec![], to: 2 }));
    assert_eq!(read_as(&New { from: 1, tags: vec!["a".into()], to: 2 }), Ok(Transfer { from: 1, to: 2 }));
}

#[test]
fn an_error_names_the_field() {
    let error =
        read_as::<Transfer>(&BTreeMap::from([("from".to_owned(), 1), ("to".to_owned(), -1)])).unwrap_err();
    assert!(
        error.ends_with("Transfer: invalid value: integer `-1`, expected u32, in the field `to`"),
        "{error}"
    );
}

#[test]
fn nothing_is_matched_to_a_name_by_its_position() {
    assert!(read_as::<Transfer>(&(1, 2)).is_err());
    assert!(read_as::<Transfer>(&BTreeMap::from([(0, 1), (1, 2)])).is_err());
    assert!(read_as::<((u32, u32), u32)>(&((1, 2, 3), 4)).unwrap_err().contains("more elements"));
    assert!(read_as::<[u8; 4]>(&[1_u8; 5]).is_err());
}
