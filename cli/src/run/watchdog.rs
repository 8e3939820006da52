//! A process that starts the program, and kills it with all its descendants when the lock may be gone.
//!
//! The process that holds the lock can't be relied on for that, since it may be killed or stopped. So it keeps telling
//! the watchdog how long the lease lasts, over a pipe. The watchdog acts when that time has passed, when the pipe ends,
//! or when the program does.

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
use nix::errno::Errno;
use nix::sys::signal::{SigSet, Signal, kill, killpg};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, close};

use super::message::{Order, Report, receive, send};
use super::process::{adopt_orphans, kill_descendants};
use super::{code_of, launcher};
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
        if env::args_os().next().is_none_or(|name| name != NAME) {
            return Err(Failure::new(Exit::Usage, "only `entente lock` starts a watchdog"));
        }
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
        program.into_iter().for_each(|group| _ = killpg(group, Signal::SIGKILL));
        kill_descendants(&[]);
        last?.iter().for_each(|last| send(&reports, last));
        Ok(())
    }
}

/// Follows the orders until it is time to kill, and gives the report to make after that.
fn watch(inputs: &Receiver<Input>, reports: &File, program: &mut Option<Pid>) -> io::Result<Option<Report>> {
    // The path is read now, since it changes if the file is replaced during the wait for the lock.
    let (mut launcher, mut deadline) = (Command::new(env::current_exe()?), Time::MAX);
    launcher.arg0(launcher::NAME).args(["launcher", "--"]).process_group(0);
    send(reports, &Report::Ready);
    loop {
        match inputs.recv_timeout(LONGEST_SLEEP.min(deadline - SystemClock.now())) {
            Ok(Input::Order(Order::Deadline(nanos))) => deadline = Time::from_nanos(nanos),
            Ok(Input::OrdersEnded) | Err(RecvTimeoutError::Disconnected) => return Ok(None),
            _ if deadline <= SystemClock.now() => return Ok(Some(Report::Overdue)),
            Ok(Input::Order(Order::Start(command, added))) => {
                let id = launcher.args(command).envs(added).spawn()?.id() as i32;
                *program = Some(Pid::from_raw(id));
                send(reports, &Report::Started(id));
            }
            Ok(Input::Child) | Err(RecvTimeoutError::Timeout) => {
                if let Some(code) = program.and_then(|program| reap(program, reports)) {
                    return Ok(Some(Report::Exited(code)));
                }
            }
        }
    }
}

/// Collects the children that have ended, adopted ones too, and gives the program's code if it is among them.
fn reap(program: Pid, reports: &File) -> Option<u8> {
    loop {
        match waitpid(None, Some(WaitPidFlag::WNOHANG | WaitPidFlag::WUNTRACED)) {
            Ok(WaitStatus::Exited(id, code)) if id == program => return Some(code as u8),
            Ok(WaitStatus::Signaled(id, signal, _)) if id == program => return Some(code_of(signal)),
            Ok(WaitStatus::Stopped(id, signal)) if id == program => {
                send(reports, &Report::Stopped(signal as i32));
            }
            // Its code is lost if SIGCHLD is ignored, or if a real-time signal has ended it.
            Ok(WaitStatus::StillAlive) | Err(_) => {
                return (kill(program, None) == Err(Errno::ESRCH)).then_some(Exit::LockFailed as u8);
            }
            Ok(_) => {}
        }
    }
}
