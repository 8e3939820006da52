use super::AnomalyKind::*;
use super::*;

/// One transaction a line. `rx1` reads 1 from x, `wx1` writes it, `rx` and `wx` mean absent, and
/// `sx1y2` scans everything. A line may end in `abort` or `unknown`.
fn history(lines: &[&str]) -> History<char> {
    let mut history = History::new();
    for (at, line) in lines.iter().enumerate() {
        let (mut record, mut outcome) = (Record::new(format!("T{}", at + 1)), Outcome::Committed);
        for word in line.split(' ') {
            let chars: Vec<char> = word.chars().collect();
            let value = |digit: Option<&char>| digit.map(|digit| u64::from(digit.to_digit(10).unwrap()));
            match chars[0] {
                'r' => drop(record.read(chars[1], value(chars.get(2)))),
                'w' => drop(record.write(chars[1], value(chars.get(2)))),
                's' => drop(
                    record.scan(.., chars[1..].chunks(2).map(|row| (row[0], value(row.get(1)).unwrap()))),
                ),
                'a' => outcome = Outcome::Aborted,
                _ => outcome = Outcome::Unknown,
            }
        }
        history.add(record, outcome);
    }
    history
}

#[test]
fn each_anomaly_is_named() {
    for (kind, lines) in [
        (Ambiguous, &["wx1", "wx1"][..]),
        (Garbage, &["rx7"]),
        (Internal, &["wx1 rx"]),
        (Internal, &["rx1 wx1"]),
        (G1a, &["wx1 abort", "rx1"]),
        (G1b, &["wx1 wx2", "rx1"]),
        (G1c, &["wx1 ry1", "wy1 rx1"]),
        (P4, &["wx1", "rx1 wx2", "rx1 wx3"]),
        (GSingle, &["wx1 wy1", "rx1 ry1 wx2 wy2", "rx1 ry2"]),
        (GSingle, &["wx1 wy1", "rx1 ry"]),
        (GSingle, &["s sx1", "wx1"]),
        (G2Item, &["wx1 wy1", "rx1 ry1 wx2", "rx1 ry1 wy2"]),
        (G2, &["s wx1", "s wy1"]),
        (G2, &["s wx1 unknown", "s wy1", "rx1"]),
    ] {
        assert_eq!(history(lines).check().map_err(|anomaly| anomaly.kind), Err(kind), "{lines:?}");
    }
}

#[test]
fn a_dirty_write_shows_in_the_order_of_versions() {
    let mut history = history(&["wx1 wy1", "wx2 wy2"]);
    history.order('x', [1, 2]);
    assert_eq!(history.check(), Ok(()));
    history.order('y', [2, 1]);
    let told = history.check().unwrap_err().to_string();
    assert_eq!(told, "G0, a dirty write: T2 overwrote T1's 'x'; T1 overwrote T2's 'y'");
}

#[test]
fn serializable_histories_pass() {
    for lines in [
        &["rx1 wx2 rx2", "rx wx1", "sx2", "s", "rx1"][..],
        &["s wx1 abort", "s wy1"],
        &["s wx1 unknown", "s wy1"],
        &["wx1", "rx1 wx wy1", "ry1 rx wx2"],
    ] {
        assert_eq!(history(lines).check(), Ok(()), "{lines:?}");
    }
}
