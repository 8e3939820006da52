//! The program and its watchdog, as the process that holds the lock sees them.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::mpsc::Sender;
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
    watchdog: Child,
    /// The children that this process was started with, as by a shell that has replaced itself with it.
    inherited: Vec<Pid>,
    /// The program's process group, once it has started.
    group: Option<Pid>,
    /// The signals that have come for the program before that.
    early_signals: Vec<Signal>,
    /// The terminal, once the group has been put in its foreground.
    terminal: Option<File>,
    /// Whether the program is stopped, since it used the terminal from the background.
    wants_terminal: bool,
}

impl Job {
    /// Starts the watchdog. Its reports go to `events`.
    pub(super) fn new(events: Sender<Event>) -> Done<Self> {
        let inherited = children(getpid());
        // If the watchdog is killed, the program and its descendants pass to this process.
        adopt_orphans()?;
        let ((their_orders, orders), (reports, their_reports)) = (io::pipe()?, io::pipe()?);
        // A duplicate stays open in a new program.
        let theirs = [dup(their_orders)?, dup(their_reports)?];
        let mut command = Command::new(env::current_exe()?);
        // Under a name of its own, so that `pkill -9 entente` leaves it to do its work.
        command.arg0(watchdog::NAME).arg("watchdog").args(theirs.iter().map(|it| it.as_raw_fd().to_string()));
        let mut watchdog = command.process_group(0).spawn()?;
        drop(theirs);
        // The orders are kept where `wait` closes them.
        watchdog.stdin = Some(OwnedFd::from(orders).into());
        let (group, early_signals, terminal, wants_terminal) = Default::default();
        let job = Self { watchdog, inherited, group, early_signals, terminal, wants_terminal };

        let mut reports = receive::<Report>(reports);
        reports.next().ok_or_else(|| Failure::new(Exit::Failed, "the watchdog didn't start"))?;
        thread::spawn(move || {
            reports.map(Event::Report).chain([Event::WatchdogGone]).try_for_each(|it| events.send(it))
        });
        Ok(job)
    }

    fn order(&self, order: &Order) {
        self.watchdog.stdin.iter().for_each(|orders| send(orders, order));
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

    pub(super) fn on_start(&mut self, program: Pid) {
        self.group = Some(program);
        std::mem::take(&mut self.early_signals).into_iter().for_each(|signal| self.signal(signal));
    }

    fn signal(&mut self, signal: Signal) {
        match self.group {
            Some(group) => _ = killpg(group, signal),
            None => self.early_signals.push(signal),
        }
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
        if let Some(group) = self.group.filter(|_| self.wants_terminal)
            && let Ok(terminal) = File::open("/dev/tty")
            && tcgetpgrp(&terminal) == Ok(getpgrp())
            && tcsetpgrp(&terminal, group).is_ok()
        {
            (self.terminal, self.wants_terminal) = (Some(terminal), false);
            self.signal(Signal::SIGCONT);
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        // The end of its orders has the watchdog kill, and it must not be left stopped.
        _ = kill(Pid::from_raw(self.watchdog.id() as i32), Signal::SIGCONT);
        if !self.watchdog.wait().is_ok_and(|status| status.success()) {
            self.signal(Signal::SIGKILL);
            kill_descendants(&self.inherited);
        }
        self.terminal.iter().for_each(|terminal| _ = tcsetpgrp(terminal, getpgrp()));
    }
}
