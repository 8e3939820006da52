//! Writing for people and for programs. Whatever users chose stays text: no control character reaches the terminal.

use std::fmt::{Display, Write as _};
use std::io::{self, Write};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::Value;
use tabwriter::TabWriter;

use crate::failure::Done;

#[derive(Clone, Copy)]
pub(crate) struct Output {
    pub(crate) json: bool,
}

impl Output {
    /// Like [`either`](Self::either), for a command whose exit code is its verdict even if nobody reads on.
    pub(crate) fn before_verdict(
        self,
        json: impl FnOnce() -> Value,
        for_people: impl FnOnce() -> Done,
    ) -> Done {
        self.either(json, for_people).or_else(|failure| if failure.code == 0 { Ok(()) } else { Err(failure) })
    }

    /// Prints one of the two forms of a result.
    pub(crate) fn either(self, json: impl FnOnce() -> Value, for_people: impl FnOnce() -> Done) -> Done {
        if self.json { print_json(&json()) } else { for_people() }
    }
}

pub(crate) fn print(text: impl Display) -> Done {
    Ok(writeln!(io::stdout(), "{text}")?)
}

/// Prints to standard error, where it is no part of the result.
pub(crate) fn note(text: impl Display) {
    drop(writeln!(io::stderr(), "{text}"));
}

/// Prints on one line. JSON itself escapes only some of the characters that a terminal acts on.
fn print_json(value: &Value) -> Done {
    let mut text = String::new();
    for c in value.to_string().chars() {
        match is_printable(c) {
            true => text.push(c),
            false => c.encode_utf16(&mut [0; 2]).iter().for_each(|unit| _ = write!(text, "\\u{unit:04x}")),
        }
    }
    print(text)
}

/// Prints columns under a heading, if there is one. Each cell must be [`text`] already.
pub(crate) fn table<const N: usize>(
    heading: Option<[&str; N]>,
    rows: impl IntoIterator<Item = [String; N]>,
) -> Done {
    let mut table = TabWriter::new(io::BufWriter::new(io::stdout()));
    for row in heading.map(|heading| heading.map(String::from)).into_iter().chain(rows) {
        writeln!(table, "{}", row.join("\t").trim_end())?;
    }
    Ok(table.flush()?)
}

fn is_printable(c: char) -> bool {
    // After another character, an accent is left as it is.
    c == ' ' || c.is_ascii_graphic() || (!c.is_ascii() && format!("a{c}").escape_debug().count() == 2)
}

/// A message that may quote users, on one line.
pub(crate) fn line(message: &str) -> String {
    let mut line = String::new();
    message.chars().for_each(|c| if is_printable(c) { line.push(c) } else { line.extend(c.escape_debug()) });
    line
}

/// What a user chose, so written that no two differing texts look the same.
pub(crate) fn text(chosen: impl AsRef<[u8]>) -> String {
    let chunks = chosen.as_ref().utf8_chunks();
    chunks
        .map(|it| format!("{}{}", line(&it.valid().replace('\\', "\\\\")), it.invalid().escape_ascii()))
        .collect()
}

pub(crate) fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| text(value.to_string()))
}

pub(crate) fn yes_or_no(is_so: bool) -> String {
    if is_so { "yes" } else { "no" }.into()
}

/// The items, with commas between them.
pub(crate) fn list(items: &[impl Display]) -> String {
    Some(Vec::from_iter(items.iter().map(ToString::to_string)).join(", "))
        .filter(|it| !it.is_empty())
        .unwrap_or("none".into())
}

/// A span, to the millisecond if it is short and else to the second.
pub(crate) fn span(span: Duration) -> String {
    let millis = if span < Duration::from_secs(10) { span.subsec_millis() } else { 0 };
    humantime::format_duration(Duration::new(span.as_secs(), millis * 1_000_000)).to_string()
}

/// A line of progress on standard error, if that is a terminal. It is cleared when dropped.
pub(crate) fn progress(template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{spinner}} {template} ({{elapsed}})"));
    let bar = ProgressBar::new_spinner().with_style(style.expect("the templates are well formed"));
    let bar = bar.with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(100));
    bar
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_that_a_terminal_acts_on_is_left_and_ordinary_text_is_untouched() {
        assert_eq!(text("a\x1b[2J\n\t\u{9b}\u{202e}\x7f\\"), r"a\u{1b}[2J\n\t\u{9b}\u{202e}\u{7f}\\");
        assert_eq!(text(b"\xff\0"), r"\xff\0");
        assert_eq!(text("it's \"naïve\" 名前 e\u{301}"), "it's \"naïve\" 名前 e\u{301}");
    }
}
