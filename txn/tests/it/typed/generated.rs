//! Properties of rows, over generated types and values.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use entente_sim::{demand, seeds};
use entente_txn::{Operations, Store, Table};
use fastrand::Rng;

use super::named;
use super::shapes::{Data, Kind, NAMES, Named, SHAPE, Scalar, Shape};

const ORDERS: Table<u32, Data> = Table::new("orders");

fn store_and_read(data: &Data, written: &Shape, read: &Shape) -> Result<Data, String> {
    let mut txn = Store::builder().in_memory().begin();
    SHAPE.set(written.clone());
    ORDERS.put(&mut txn, &7, data).unwrap();
    SHAPE.set(read.clone());
    ORDERS.get(&mut txn, &7).map(Option::unwrap).map_err(named)
}

#[test]
fn values_of_generated_shapes_come_back() {
    seeds(5000, |seed| {
        let rng = &mut Rng::with_seed(seed);
        let shape = Shape::generate(rng, 4);
        let data = shape.value(rng);
        let back = store_and_read(&data, &shape, &shape);
        demand!(back.as_ref() == Ok(&data), "{data:?} came back as {back:?}");
        Ok(())
    });
}

/// The next version of a type: fields and variants are added, dropped and reordered, and numbers change
/// their types.
fn change(shape: &Shape, rng: &mut Rng) -> Shape {
    fn members<T>(mut members: Named<T>, new: T, rng: &mut Rng) -> Named<T> {
        if rng.bool() {
            members.push((NAMES[members.len()], new));
        }
        rng.shuffle(&mut members);
        if members.len() > 1 && rng.u8(..4) == 0 {
            members.pop();
        }
        members
    }
    let new = Shape::generate(rng, 1);
    match shape {
        Shape::Scalar(kind) if NUMBERS.contains(kind) && rng.u8(..3) == 0 => {
            Shape::Scalar(rng.choice(NUMBERS).unwrap())
        }
        Shape::Scalar(_) => shape.clone(),
        Shape::Option(inner) => Shape::Option(change(inner, rng).into()),
        Shape::Newtype(inner) => Shape::Newtype(change(inner, rng).into()),
        Shape::List(inner) => Shape::List(change(inner, rng).into()),
        Shape::Tuple(parts) => {
            let mut parts: Vec<_> = parts.iter().map(|part| change(part, rng)).collect();
            parts.extend((rng.u8(..8) == 0).then_some(new));
            Shape::Tuple(parts)
        }
        Shape::Map(pair) => Shape::Map(pair.each_ref().map(|it| change(it, rng)).into()),
        Shape::Struct(fields) => {
            let fields = fields.iter().map(|(name, it)| (*name, change(it, rng))).collect();
            Shape::Struct(members(
                fields,
                if rng.u8(..4) == 0 { new } else { Shape::Option(new.into()) },
                rng,
            ))
        }
        Shape::Enum(variants) => {
            let variants =
                variants.iter().map(|(name, it)| (*name, it.as_ref().map(|it| change(it, rng)))).collect();
            Shape::Enum(members(variants, rng.bool().then_some(new), rng))
        }
    }
}

const NUMBERS: [Kind; 9] =
    [Kind::U8, Kind::U32, Kind::U64, Kind::U128, Kind::I16, Kind::I64, Kind::I128, Kind::F32, Kind::F64];

/// A number with all of its digits, and whether it is a float.
fn digits(scalar: &Scalar) -> Option<(String, bool)> {
    let whole = |number: &dyn std::fmt::Display| Some((format!("{number}.{}", "0".repeat(80)), false));
    match scalar {
        Scalar::U8(it) => whole(it),
        Scalar::U32(it) => whole(it),
        Scalar::U64(it) => whole(it),
        Scalar::U128(it) => whole(it),
        Scalar::I16(it) => whole(it),
        Scalar::I64(it) => whole(it),
        Scalar::I128(it) => whole(it),
        Scalar::F32(it) => Some((format!("{it:.80}"), true)),
        Scalar::F64(it) => Some((format!("{it:.80}"), true)),
        _ => None,
    }
}

/// The same scalar in another type, worked out through its digits. No float becomes an integer.
fn convert(scalar: &Scalar, kind: Kind) -> Option<Scalar> {
    let Some((text, is_float)) = digits(scalar) else { return Some(scalar.clone()) };
    let whole = text.split('.').next().filter(|_| !is_float);
    let converted = match kind {
        Kind::U8 => Scalar::U8(whole?.parse().ok()?),
        Kind::U32 => Scalar::U32(whole?.parse().ok()?),
        Kind::U64 => Scalar::U64(whole?.parse().ok()?),
        Kind::U128 => Scalar::U128(whole?.parse().ok()?),
        Kind::I16 => Scalar::I16(whole?.parse().ok()?),
        Kind::I64 => Scalar::I64(whole?.parse().ok()?),
        Kind::I128 => Scalar::I128(whole?.parse().ok()?),
        Kind::F32 => Scalar::F32(text.parse().ok()?),
        _ => Scalar::F64(text.parse().ok()?),
    };
    Some(converted).filter(|it| digits(it).is_some_and(|it| it.0 == text))
}

/// What `data` means in a changed shape, if anything.
fn meaning(data: &Data, shape: &Shape) -> Option<Data> {
    let boxed = |data: &Data, shape: &Shape| meaning(data, shape).map(Box::new);
    Some(match (data, shape) {
        (Data::Scalar(scalar), Shape::Scalar(kind)) => Data::Scalar(convert(scalar, *kind)?),
        (Data::Option(None), Shape::Option(_)) => Data::Option(None),
        (Data::Option(Some(inner)), Shape::Option(shape)) => Data::Option(Some(boxed(inner, shape)?)),
        (Data::Newtype(inner), Shape::Newtype(shape)) => Data::Newtype(boxed(inner, shape)?),
        (Data::List(all), Shape::List(shape)) => {
            Data::List(all.iter().map(|it| meaning(it, shape)).collect::<Option<_>>()?)
        }
        (Data::Tuple(all), Shape::Tuple(shapes)) if all.len() == shapes.len() => {
            Data::Tuple(all.iter().zip(shapes).map(|(it, shape)| meaning(it, shape)).collect::<Option<_>>()?)
        }
        (Data::Map(all), Shape::Map(pair)) => {
            let entries = all.iter().map(|(key, value)| meaning(key, &pair[0]).zip(meaning(value, &pair[1])));
            Data::Map(entries.collect::<Option<_>>()?)
        }
        (Data::Struct(all), Shape::Struct(fields)) => {
            let fields = fields.iter().map(|(name, shape)| {
                let stored = all.iter().find(|it| it.0 == *name).map_or(&Data::Option(None), |it| &it.1);
                Some((*name, meaning(stored, shape)?))
            });
            Data::Struct(fields.collect::<Option<_>>()?)
        }
        (Data::Variant(_, name, content), Shape::Enum(variants)) => {
            let at = variants.iter().position(|it| it.0 == *name)?;
            let content = match content.as_ref().zip(variants[at].1.as_ref()) {
                Some((content, shape)) => Some(boxed(content, shape)?),
                None => None,
            };
            Data::Variant(at as u32, name, content)
        }
        _ => return None,
    })
}

#[test]
fn changed_types_read_the_same_meaning_or_an_error() {
    let (read, refused) = (AtomicU64::new(0), AtomicU64::new(0));
    seeds(5000, |seed| {
        let rng = &mut Rng::with_seed(seed);
        let old = Shape::generate(rng, 3);
        let new = change(&old, rng);
        for (written, reading) in [(&old, &new), (&new, &old)] {
            let data = written.value(rng);
            let (got, meant) = (store_and_read(&data, written, reading), meaning(&data, reading));
            demand!(
                got.as_ref().ok() == meant.as_ref(),
                "{data:?}\nas {reading:?}\nis {got:?}\nand not {meant:?}"
            );
            if got.is_ok() { &read } else { &refused }.fetch_add(1, Relaxed);
        }
        Ok(())
    });
    let (read, refused) = (read.into_inner(), refused.into_inner());
    assert!(
        read + refused < 1000 || read.min(refused) * 10 > read + refused,
        "{read} read, {refused} refused"
    );
}

#[test]
fn damaged_rows_give_a_value_or_an_error_and_cut_ones_an_error() {
    seeds(2000, |seed| {
        let rng = &mut Rng::with_seed(seed);
        let (shape, mut txn) = (Shape::generate(rng, 4), Store::builder().in_memory().begin());
        SHAPE.set(shape.clone());
        ORDERS.put(&mut txn, &7, &shape.value(rng)).unwrap();
        let mut row = txn.scan("orders", ..).unwrap().remove(0).1;
        if row.len() > 9 {
            let cut = &row[..rng.usize(9..row.len())];
            demand!(ORDERS.decode_value(cut).is_err(), "{cut:?} was read");
        }
        for _ in 0..8 {
            let at = rng.usize(7..row.len());
            row[at] = rng.u8(..);
            drop((
                ORDERS.decode_value(&row),
                Table::<u32, serde_json::Value>::new("orders").decode_value(&row),
            ));
        }
        Ok(())
    });
}
