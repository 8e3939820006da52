//! Reading lines, and handing each to its caller's thread.

use std::collections::HashMap;
use std::io::{BufRead, Read, Write};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use entente::Node;
use futures_util::FutureExt;

use crate::caller::Caller;
use crate::recipes::Recipes;

const MAX_LINE: u64 = 1 << 20;
const MAX_CALLERS: usize = 2048;
/// How long after the end of input a wait with no timeout may still be served.
const GRACE: Duration = Duration::from_millis(250);

/// Writes one reply. If nobody reads them any more, the commands still run.
pub(crate) fn say(reply: &str) {
    let line = reply.replace(['\r', '\n'], " ") + "\n";
    let _ = std::io::stdout().lock().write_all(line.as_bytes());
}

/// The next line, or what can be read of it with the reason that it can't be used.
fn read_line(input: &mut impl BufRead) -> Option<(String, Option<&'static str>)> {
    let mut bytes = Vec::new();
    input.take(MAX_LINE).read_until(b'\n', &mut bytes).ok().filter(|count| *count > 0)?;
    let fault = if bytes.len() as u64 == MAX_LINE && !bytes.ends_with(b"\n") {
        input.skip_until(b'\n').ok()?;
        Some("the line is longer than 1 MiB")
    } else {
        str::from_utf8(&bytes).is_err().then_some("the line is not UTF-8")
    };
    Some((String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').trim().to_owned(), fault))
}

/// Serves commands until the input has ended and all of them have been answered.
pub(crate) fn serve(node: &Node, mut input: impl BufRead) {
    let (open, closed) = futures_channel::oneshot::channel::<()>();
    let closed = closed.map(drop).boxed().shared();
    let recipes = &Recipes::default();
    thread::scope(|scope| {
        let (mut callers, mut threads) = (HashMap::new(), Vec::new());
        while let Some((line, fault)) = read_line(&mut input) {
            let (prefix, command) = match line.split_whitespace().next() {
                None => continue,
                Some(first) if first.starts_with('@') => (format!("{first} "), &line[first.len()..]),
                Some(_) => (String::new(), &line[..]),
            };
            if callers.len() >= MAX_CALLERS && !callers.contains_key(&prefix) {
                say(&format!("{prefix}error there are {MAX_CALLERS} callers already, which is the limit"));
                continue;
            }
            let queue = callers.entry(prefix).or_insert_with_key(|prefix| {
                let (queue, commands) = mpsc::channel::<Result<String, &str>>();
                let (prefix, closed) = (prefix.clone(), closed.clone());
                threads.push(scope.spawn(move || {
                    let mut caller = Caller::new(node, prefix.trim(), recipes, closed);
                    for command in commands {
                        let reply = command.map_err(String::from).and_then(|command| caller.run(&command));
                        say(&format!("{prefix}{}", reply.unwrap_or_else(|why| format!("error {why}"))));
                    }
                    // Its locks stay held until every caller is done, as they would if input went on.
                    caller
                }));
                queue
            });
            queue
                .send(fault.map_or_else(|| Ok(command.to_owned()), Err))
                .expect("the caller's thread is running");
        }
        drop(callers);
        thread::spawn(move || {
            thread::sleep(GRACE);
            drop(open);
        });
        let _finished: Vec<_> = threads.into_iter().map(thread::ScopedJoinHandle::join).collect();
    });
}
