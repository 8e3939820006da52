//! The process group in which a program runs under a lock.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::Sender;
use std::time::Duration;
use std::{env, thread};

use entente::io::SystemClock;
use entente::protocol::Time;
use entente::{Clock, Guard};
use nix::errno::Errno;
use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, getpgid, getpgrp, tcgetpgrp, tcsetpgrp};

use super::process::kill_tree;
use super::watchdog::{self, Order};
use super::{Event, code_of, launcher};
use crate::failure::{Done, Exit, Failure};

/// A process group whose leader is a watchdog. Dropping it kills every process in it.
pub(super) struct Group {
    /// It is not waited for until the end, so the group's id can't pass to another.
    watchdog: Child,
    id: Pid,
    /// Where this command was at its start. It may have been replaced by the time that the lock is granted.
    executable: PathBuf,
    program: Option<Pid>,
    /// When the watchdog kills the group, unless it hears more.
    deadline: Time,
    /// Whether it has ever been told of a later one too late.
    was_late: bool,
    /// The terminal, once the group has been put in its foreground.
    terminal: Option<File>,
    /// Whether the program is stopped, since it used the terminal from the background.
    wants_terminal: bool,
}

impl Group {
    pub(super) fn start(events: Sender<Event>) -> Done<Self> {
        let executable = env::current_exe()?;
        let mut command = Command::new(&executable);
        // Under a name of its own, so that `pkill -9 entente` leaves it to do its work.
        command
            .arg0(watchdog::NAME)
            .arg("watchdog")
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut watchdog = command.spawn()?;
        let mut output = watchdog.stdout.take().expect("it is piped");
        let id = Pid::from_raw(watchdog.id() as i32);
        let group = Self {
            watchdog,
            id,
            executable,
            program: None,
            deadline: Time::MAX,
            was_late: false,
            terminal: None,
            wants_terminal: false,
        };
        output.read_exact(&mut [0]).map_err(|_| Failure::new(Exit::Failed, "the watchdog didn't start"))?;
        thread::spawn(move || {
            drop(io::copy(&mut output, &mut io::sink()));
            drop(events.send(Event::WatchdogGone));
        });
        Ok(group)
    }

    /// Lets the group live for as long as the guard now will and `grace` more, and says how long the guard will.
    pub(super) fn extend(&mut self, guard: &Guard, grace: Duration) -> Duration {
        // The clock is read first, so a pause in between can only bring the deadline forward.
        let (now, remaining) = (SystemClock.now(), guard.remaining());
        if !remaining.is_zero() {
            let before = std::mem::replace(&mut self.deadline, now + remaining + grace);
            self.instruct();
            self.was_late |= before <= SystemClock.now();
        }
        remaining
    }

    fn instruct(&mut self) {
        let order = Order { deadline: self.deadline, program: self.program };
        // If the watchdog is gone, that is noticed where its output ends.
        self.watchdog.stdin.iter_mut().for_each(|input| drop(input.write_all(&order.to_bytes())));
    }

    /// Whether the watchdog may have found its deadline passed.
    pub(super) fn is_overdue(&self) -> bool {
        self.was_late || self.deadline <= SystemClock.now()
    }

    /// Starts a program in the group, with these variables added to its environment.
    pub(super) fn spawn(
        &mut self,
        command: &[OsString],
        added: [(&str, String); 2],
        events: Sender<Event>,
    ) -> Done {
        let mut launcher = Command::new(&self.executable);
        launcher.arg0(launcher::NAME).args(["launcher", "--"]).args(command).envs(added);
        let program = Pid::from_raw(launcher.process_group(self.id.as_raw()).spawn()?.id() as i32);
        self.program = Some(program);
        self.instruct();
        thread::spawn(move || report_changes(program, &events));
        Ok(kill(program, launcher::GO)?)
    }

    /// Sends a signal to the group, and to the program if it has left that, as an interactive shell does.
    fn signal(&self, signal: Signal) {
        let has_left = |program: &Pid| getpgid(Some(*program)).is_ok_and(|group| group != self.id);
        self.program.filter(has_left).into_iter().for_each(|program| _ = kill(program, signal));
        _ = killpg(self.id, signal);
    }

    /// Passes a signal on. A program that waits for the terminal is woken, so that it can act on it.
    pub(super) fn pass_on(&mut self, signal: Signal) {
        self.signal(signal);
        if std::mem::take(&mut self.wants_terminal) {
            self.signal(Signal::SIGCONT);
        }
    }

    /// Ctrl-Z is undone, since the shell would go on waiting for this process.
    pub(super) fn on_stop(&mut self, stopped_by: Signal) {
        match stopped_by {
            Signal::SIGTTIN | Signal::SIGTTOU => self.wants_terminal = true,
            Signal::SIGTSTP => self.signal(Signal::SIGCONT),
            _ => {}
        }
    }

    /// Gives the terminal to a program that is stopped for want of it, once this process is in the foreground.
    pub(super) fn hand_over_terminal(&mut self) {
        if self.wants_terminal
            && let Ok(terminal) = File::open("/dev/tty")
            && tcgetpgrp(&terminal) == Ok(getpgrp())
            && tcsetpgrp(&terminal, self.id).is_ok()
        {
            (self.terminal, self.wants_terminal) = (Some(terminal), false);
            self.signal(Signal::SIGCONT);
        }
    }
}

fn report_changes(program: Pid, events: &Sender<Event>) {
    loop {
        let event = match waitpid(program, Some(WaitPidFlag::WUNTRACED)) {
            Ok(WaitStatus::Exited(_, code)) => Event::Exited(code as u8),
            Ok(WaitStatus::Signaled(_, signal, _)) => Event::Exited(code_of(signal)),
            Ok(WaitStatus::Stopped(_, signal)) => Event::Stopped(signal),
            Ok(_) | Err(Errno::EINTR) => continue,
            Err(_) => Event::Exited(Exit::LockFailed as u8),
        };
        let is_last = matches!(event, Event::Exited(_));
        if events.send(event).is_err() || is_last {
            return;
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.program.into_iter().for_each(kill_tree);
        _ = killpg(self.id, Signal::SIGKILL);
        drop(self.watchdog.wait());
        self.terminal.iter().for_each(|terminal| _ = tcsetpgrp(terminal, getpgrp()));
    }
}
