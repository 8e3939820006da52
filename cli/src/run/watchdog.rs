//! A process that starts the program, and kills it with all its descendants when the lock may be gone.
//!
//! The process that holds the lock can't be relied on for that, since it may be killed or stopped. So it keeps telling
//! the watchdog how long the lease lasts, over a pipe. The watchdog acts when that time has passed, when the pipe ends,
//! or when the program does.
//!
//! The watchdog leads the program's process group, so that the program is free to start a session or group of its own.

use std::fs::File;
use std::os::fd::RawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;
use std::{env, io, thread};

use entente::Clock;
use entente::io::SystemClock;
use entente::protocol::Time;
use nix::sys::signal::{SigSet, Signal, kill, killpg};
use nix::unistd::{Pid, close, getpgid, getpgrp, getpid};
use rustix::process::{WaitOptions, wait};

use super::launcher;
use super::message::{Order, Report, receive, send};
use super::process::{adopt_orphans, kill_descendants};
use crate::failure::{Done, Exit, Failure};

/// What it is called in a list of processes.
pub(super) const NAME: &str = "lock-watchdog";
/// It looks at the clock at least this often, since a timer doesn't count the time that the machine is suspended.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

/// Its standard streams are the program's, so its two pipes are further descriptors.
#[derive(clap::Args)]
pub(crate) struct Watchdog {
    orders: RawFd,
    reports: RawFd,
}

enum Input {
    Order(Order),
    OrdersEnded,
    /// A child has ended or been stopped.
    Child,
}

impl Watchdog {
    pub(crate) fn run(self) -> Done {
        if env::args_os().next().is_none_or(|name| name != NAME) || getpgrp() != getpid() {
            return Err(Failure::new(Exit::Usage, "only `entente lock` starts a watchdog"));
        }
        // The signals that are meant for the program come to the whole group.
        SigSet::all().thread_block()?;
        #[cfg(target_os = "linux")]
        nix::sys::prctl::set_name(c"lock-watchdog")?;
        adopt_orphans()?;
        // They are opened anew and the first descriptors closed, so that the program inherits neither pipe.
        let orders = File::open(format!("/dev/fd/{}", self.orders))?;
        let reports = File::options().write(true).open(format!("/dev/fd/{}", self.reports))?;
        close(self.orders).and(close(self.reports))?;

        let (sender, inputs) = mpsc::channel();
        let on_child = sender.clone();
        thread::spawn(move || {
            receive(orders).map(Input::Order).chain([Input::OrdersEnded]).try_for_each(|it| sender.send(it))
        });
        thread::spawn(move || {
            while SigSet::from(Signal::SIGCHLD).wait().is_ok() && on_child.send(Input::Child).is_ok() {}
        });
        let mut program = None;
        let last = watch(&inputs, &reports, &mut program);
        program.into_iter().for_each(|program| _ = kill(program, Signal::SIGKILL));
        kill_descendants();
        match last {
            Ok(last) => last.iter().for_each(|last| send(&reports, last)),
            Err(error) => _ = Failure::from(error).about("the watchdog").report(),
        }
        Ok(killpg(getpgrp(), Signal::SIGKILL)?)
    }
}

/// Follows the orders until it is time to kill, and gives the report to make after that.
///
/// `program` is set only from the program's start until it is reaped, so its id can't have passed to another process.
fn watch(inputs: &Receiver<Input>, reports: &File, program: &mut Option<Pid>) -> io::Result<Option<Report>> {
    // The path is read now, since it changes if the file is replaced during the wait for the lock.
    let (mut launcher, mut deadline) = (Command::new(env::current_exe()?), Time::MAX);
    launcher.arg0(launcher::NAME).args(["launcher", "--"]);
    send(reports, &Report::Ready);
    loop {
        match inputs.recv_timeout(LONGEST_SLEEP.min(deadline - SystemClock.now())) {
            Ok(Input::Order(Order::Deadline(nanos))) => deadline = Time::from_nanos(nanos),
            Ok(Input::OrdersEnded) | Err(RecvTimeoutError::Disconnected) => return Ok(None),
            _ if deadline <= SystemClock.now() => return Ok(Some(Report::Overdue)),
            Ok(Input::Order(Order::Start(command, added))) => {
                *program = Some(Pid::from_raw(launcher.args(command).envs(added).spawn()?.id() as i32));
            }
            Ok(Input::Order(Order::Signal(signal))) => pass_on(Signal::try_from(signal)?, *program),
            Ok(Input::Child) | Err(RecvTimeoutError::Timeout) => {}
        }
        if let Some(code) = program.and_then(|program| reap(program, reports)) {
            *program = None;
            return Ok(Some(Report::Exited(code)));
        }
    }
}

/// Sends a signal to the group, and to the program if it has left that, as an interactive shell does.
fn pass_on(signal: Signal, program: Option<Pid>) {
    let has_left = |program: &Pid| getpgid(Some(*program)).is_ok_and(|group| group != getpgrp());
    program.filter(has_left).into_iter().for_each(|program| _ = kill(program, signal));
    _ = killpg(getpgrp(), signal);
}

/// Collects the children that have ended, adopted ones too, and gives the program's code if it is among them.
fn reap(program: Pid, reports: &File) -> Option<u8> {
    loop {
        let (child, status) = wait(WaitOptions::NOHANG | WaitOptions::UNTRACED).ok()??;
        if child.as_raw_pid() == program.as_raw() {
            let Some(signal) = status.stopping_signal() else {
                return status
                    .exit_status()
                    .or(status.terminating_signal().map(|it| 128 + it))
                    .map(|it| it as u8);
            };
            send(reports, &Report::Stopped(signal));
        }
    }
}
