//! Runs each script of `tests/scripts` under the three schedulers.
//!
//! A script's first column is what the transactions do, and the others are what comes of it. While a
//! transaction waits, its later lines wait behind it. Besides matching the columns, the transactions
//! that commit must be explained by some serial order. `ENTENTE_BLESS=1` rewrites the columns.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::task::{Context, Poll};

use entente_txn::internal::{Branch, PollOperations, StoreSteps};
use entente_txn::{Concurrency, Error, KeyRange};

use crate::support::{SCHEDULERS, builder, contents, once, put, show, text};

type Line<'a> = (usize, Vec<&'a str>);

fn step(cx: &mut Context<'_>, branch: &mut Option<Branch>, words: &[&str]) -> Poll<Result<String, Error>> {
    let ok = |()| "ok".to_owned();
    match (branch.as_mut().unwrap(), words) {
        (txn, ["get", key]) => {
            txn.poll_get(cx, "t", key.as_bytes()).map_ok(|value| value.map_or("none".into(), text))
        }
        (txn, ["put", key, value]) => {
            txn.poll_write(cx, "t", key.as_bytes(), Some(value.as_bytes())).map_ok(ok)
        }
        (txn, ["delete", key]) => txn.poll_write(cx, "t", key.as_bytes(), None).map_ok(ok),
        (txn, ["scan"]) => txn.poll_scan(cx, "t", &KeyRange::default()).map_ok(show),
        (txn, ["commit"]) => txn.poll_commit(cx).map_ok(|()| "committed".to_owned()),
        (_, ["abort"]) => Poll::Ready(Ok(branch.take().map(drop).map(ok).unwrap())),
        _ => panic!("no such step: {words:?}"),
    }
}

/// What each line gave, with whether it waited, and the rows at the end.
fn run(concurrency: Concurrency, lines: &[Line<'_>]) -> (Vec<(bool, String)>, String) {
    let store = builder(concurrency).in_memory();
    put(&store, "x", "10").and(put(&store, "y", "20")).unwrap();
    let mut txns = [(); 3].map(|()| Some(store.branch(store.attempt(None))));
    let (mut results, mut open) = (vec![(false, String::new()); lines.len()], Vec::new());
    for issued in 0..lines.len() {
        open.push(issued);
        let mut next = 0;
        while let Some(&at) = open.get(next) {
            let (txn, words) = &lines[at];
            let first = open.iter().find(|&&other| lines[other].0 == *txn) == Some(&at);
            let failed = txns[*txn].as_ref().is_some_and(|branch| branch.failure().is_some());
            match first.then(|| once(|cx| step(cx, &mut txns[*txn], words))) {
                Some(Poll::Ready(result)) => {
                    assert!(result.as_ref().err().is_none_or(Error::is_conflict), "{result:?}");
                    results[at] =
                        (at < issued, result.unwrap_or(if failed { "-" } else { "aborted" }.to_owned()));
                    open.remove(std::mem::take(&mut next));
                }
                _ => next += 1,
            }
        }
    }
    assert!(open.is_empty(), "lines {open:?} wait for ever");
    (results, contents(&store))
}

fn is_serial(order: &[usize], lines: &[Line<'_>], results: &[(bool, String)], end: &str) -> bool {
    let mut rows = BTreeMap::from([("x", "10"), ("y", "20")]);
    let all = |rows: &BTreeMap<&str, &str>| show(rows.iter().map(|(&k, &v)| (k.into(), v.into())).collect());
    for txn in order {
        for ((_, words), (_, result)) in lines.iter().zip(results).filter(|((own, _), _)| own == txn) {
            match words[..] {
                ["get", key] if rows.get(key).unwrap_or(&"none") != result => return false,
                ["scan"] if all(&rows) != *result => return false,
                ["put", key, value] => drop(rows.insert(key, value)),
                ["delete", key] => drop(rows.remove(key)),
                _ => {}
            }
        }
    }
    all(&rows) == end
}

fn check(name: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/scripts/{name}.txt"));
    let script = fs::read_to_string(&path).unwrap().replace("\r\n", "\n");
    let steps: Vec<&str> =
        script.lines().filter_map(|line| line.starts_with('T').then(|| line.split('|').next())?).collect();
    let lines: Vec<Line<'_>> = steps
        .iter()
        .map(|line| (line[1..2].parse::<usize>().unwrap() - 1, line[2..].split_whitespace().collect()))
        .collect();
    let mut table: Vec<String> =
        [""].iter().chain(&steps).chain(&["at the end"]).map(|step| format!("{:12}", step.trim())).collect();
    for concurrency in SCHEDULERS {
        let (results, end) = run(concurrency, &lines);
        let committed = |txn: &usize| {
            lines.iter().zip(&results).any(|(line, result)| line.0 == *txn && result.1 == "committed")
        };
        let mut orders = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]].into_iter();
        let serial = orders.any(|order| {
            is_serial(&Vec::from_iter(order.into_iter().filter(committed)), &lines, &results, &end)
        });
        assert!(serial && (0..3).any(|txn| committed(&txn)), "{concurrency:?}: {results:?}, then {end}");
        let cells = results
            .into_iter()
            .map(|(waited, result)| if waited { format!("waits; {result}") } else { result });
        for (row, cell) in
            table.iter_mut().zip([format!("{concurrency:?}")].into_iter().chain(cells).chain([end]))
        {
            *row += &format!("| {cell:18}");
        }
    }
    let comments = script.lines().take_while(|line| line.starts_with('#')).chain([""]);
    let actual: String =
        comments.chain(table.iter().map(|row| row.trim_end())).flat_map(|line| [line, "\n"]).collect();
    if std::env::var_os("ENTENTE_BLESS").is_some() {
        fs::write(path, actual).unwrap();
    } else {
        assert!(actual == script, "{name} now gives\n{actual}");
    }
}

macro_rules! scripts {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            check(&stringify!($name).replace('_', "-"));
        }
    )*};
}

scripts!(g0 g1a g1b g1c otv pmp p4 g_single g2_item g2 absent_keys deleted_phantom);
