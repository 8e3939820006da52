//! The program and its watchdog, as the process that holds the lock sees them.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, PipeWriter};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::Sender;
use std::thread::JoinHandle;
use std::time::Duration;
use std::{env, thread};

use entente::io::SystemClock;
use entente::{Clock, Guard};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, dup, getpgrp, getpid, tcgetpgrp, tcsetpgrp};

use super::message::{Order, Report, receive, send};
use super::process::{adopt_orphans, children, kill_descendants};
use super::{Event, watchdog};
use crate::failure::{Done, Exit, Failure};

/// A watchdog, and the program that it starts. Dropping it kills the program with all its descendants.
pub(super) struct Job {
    /// It is not waited for until the end, so its id, which is also the process group's, can't pass to another.
    watchdog: Child,
    /// The pipe for orders, and the thread that reads reports until the watchdog has ended.
    link: Option<(PipeWriter, JoinHandle<()>)>,
    /// Whether every descendant of this process is the job's. A shell that has replaced itself may have left others.
    owns_descendants: bool,
    /// The terminal, once the group has been put in its foreground.
    terminal: Option<File>,
    /// Whether the program is stopped, since it used the terminal from the background.
    wants_terminal: bool,
}

impl Job {
    /// Starts the watchdog. Its reports go to `events`.
    pub(super) fn new(events: Sender<Event>) -> Done<Self> {
        // If SIGCHLD was inherited as ignored, no child could be waited for. Any handler undoes that.
        signal_hook::flag::register(Signal::SIGCHLD as i32, Arc::new(AtomicBool::new(false)))?;
        let owns_descendants = children(getpid()).is_empty();
        if owns_descendants {
            // If the watchdog is killed, the program and its descendants pass to this process.
            adopt_orphans()?;
        }
        let ((their_orders, orders), (reports, their_reports)) = (io::pipe()?, io::pipe()?);
        // A duplicate stays open in a new program.
        let theirs = [dup(their_orders)?, dup(their_reports)?];
        let mut command = Command::new(env::current_exe()?);
        // Under a name of its own, so that `pkill -9 entente` leaves it to do its work.
        command.arg0(watchdog::NAME).arg("watchdog").args(theirs.iter().map(|it| it.as_raw_fd().to_string()));
        let watchdog = command.process_group(0).spawn()?;
        drop(theirs);

        let mut reports = receive::<Report>(reports);
        reports.next().ok_or_else(|| Failure::new(Exit::Failed, "the watchdog didn't start"))?;
        let reader = thread::spawn(move || {
            reports.map(Event::Report).chain([Event::WatchdogGone]).for_each(|it| drop(events.send(it)));
        });
        Ok(Self {
            watchdog,
            link: Some((orders, reader)),
            owns_descendants,
            terminal: None,
            wants_terminal: false,
        })
    }

    fn group(&self) -> Pid {
        Pid::from_raw(self.watchdog.id() as i32)
    }

    /// Undoes a SIGSTOP, which the watchdog gets if the program's group does.
    fn wake_watchdog(&self) {
        _ = kill(self.group(), Signal::SIGCONT);
    }

    fn order(&self, order: &Order) {
        self.wake_watchdog();
        self.link.iter().for_each(|(orders, _)| send(orders, order));
    }

    /// Lets the program live for as long as the guard now will and `grace` more, and says how long the guard will.
    pub(super) fn extend(&self, guard: &Guard, grace: Duration) -> Duration {
        // The clock is read first, so a pause in between can only bring the deadline forward.
        let (now, remaining) = (SystemClock.now(), guard.remaining());
        if !remaining.is_zero() {
            self.order(&Order::Deadline((now + remaining + grace).as_nanos()));
        }
        remaining
    }

    /// Has the program started, with these variables added to its environment.
    pub(super) fn start(&self, command: &[OsString], added: [(&str, String); 2]) {
        self.order(&Order::Start(command.to_vec(), added.map(|(name, value)| (name.into(), value))));
    }

    fn signal(&self, signal: Signal) {
        self.order(&Order::Signal(signal as i32));
    }

    /// Passes a signal on. A program that waits for the terminal is woken, so that it can act on it.
    pub(super) fn pass_on(&mut self, signal: Signal) {
        self.signal(signal);
        if std::mem::take(&mut self.wants_terminal) {
            self.signal(Signal::SIGCONT);
        }
    }

    /// Ctrl-Z is undone, since the shell would go on waiting for this process.
    pub(super) fn on_stop(&mut self, stopped_by: i32) {
        match Signal::try_from(stopped_by) {
            Ok(Signal::SIGTTIN | Signal::SIGTTOU) => self.wants_terminal = true,
            Ok(Signal::SIGTSTP) => self.signal(Signal::SIGCONT),
            _ => {}
        }
    }

    /// Gives the terminal to a program that is stopped for want of it, once this process is in the foreground.
    pub(super) fn hand_over_terminal(&mut self) {
        if self.wants_terminal
            && let Ok(terminal) = File::open("/dev/tty")
            && tcgetpgrp(&terminal) == Ok(getpgrp())
            && tcsetpgrp(&terminal, self.group()).is_ok()
        {
            (self.terminal, self.wants_terminal) = (Some(terminal), false);
            self.signal(Signal::SIGCONT);
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        // The end of its orders has the watchdog kill everything, and then end.
        if let Some((orders, reader)) = self.link.take() {
            drop(orders);
            self.wake_watchdog();
            drop(reader.join());
        }
        // It may have been killed before it could.
        _ = killpg(self.group(), Signal::SIGKILL);
        drop(self.watchdog.wait());
        if self.owns_descendants {
            kill_descendants();
        }
        self.terminal.iter().for_each(|terminal| _ = tcsetpgrp(terminal, getpgrp()));
    }
}
