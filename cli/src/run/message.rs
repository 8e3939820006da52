//! What `entente lock` and its watchdog say to each other, as lines of JSON over two pipes.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, Read, Write};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// To the watchdog.
#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    /// Kill the program at this time, in nanoseconds of the `SystemClock`, which all processes of a machine share.
    Deadline(u64),
    /// Start this program, with these variables added to its environment.
    Start(Vec<OsString>, [(String, String); 2]),
    /// Send this signal to the program and its process group.
    Signal(i32),
}

/// From the watchdog.
#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    /// No signal but SIGKILL ends the watchdog from now on.
    Ready,
    /// The program has been stopped by this signal.
    Stopped(i32),
    /// The program has ended with this code.
    Exited(u8),
    /// The deadline has passed, and the program is killed for that.
    Overdue,
}

/// A failure is ignored, since the other side's end is noticed where its own messages end.
pub(super) fn send(mut pipe: impl Write, message: &impl Serialize) {
    let line = serde_json::to_string(message).expect("orders and reports can be written as JSON") + "\n";
    drop(pipe.write_all(line.as_bytes()));
}

/// The messages that come, until the other side ends.
pub(super) fn receive<T: DeserializeOwned>(pipe: impl Read) -> impl Iterator<Item = T> {
    BufReader::new(pipe).lines().map_while(|line| serde_json::from_str(&line.ok()?).ok())
}
