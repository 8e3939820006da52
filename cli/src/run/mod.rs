//! `lock`: running a program under a lock.
//!
//! The program is the child of a [`Watchdog`], which kills it and all that it has started: before the lock is released,
//! as soon as it is lost, and if this process dies or is stopped.

mod job;
mod launcher;
mod message;
mod process;
mod watchdog;

use std::ffi::OsString;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use entente::{Error, Guard, Node};
use nix::sys::signal::{SigSet, Signal, raise};

use self::job::Job;
pub(crate) use self::launcher::Launcher;
use self::message::Report;
pub(crate) use self::watchdog::Watchdog;
use crate::connection::{Connection, parse_time, unreachable};
use crate::failure::{Done, Exit, Failure};

/// The signals that are passed on to the program.
const PASSED_ON: [Signal; 7] = {
    use Signal::*;
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM]
};

/// These would stop this process, which would cost the lock. With SIGTTOU blocked it can also take the terminal back.
const JOB_CONTROL: [Signal; 3] = [Signal::SIGTSTP, Signal::SIGTTIN, Signal::SIGTTOU];
/// It looks at least this often whether it has been put in the foreground.
const LONGEST_SLEEP: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
#[command(after_help = "\
The program gets the fencing token in ENTENTE_TOKEN, and the name in ENTENTE_LOCK.

Exit codes: the program's own, or 128 and the signal that ended it; 123 the lock was lost, and the program was ended;
124 the lock is busy or the wait ran out; 125 any other failure; 126 the program can't be run; 127 it wasn't found.")]
pub(crate) struct Lock {
    /// The lock
    name: String,
    /// The program and its arguments
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    /// Hold it beside other shared holders
    #[arg(long)]
    shared: bool,
    /// Give up at once if another holds it or waits for it
    #[arg(long, conflicts_with = "wait")]
    no_wait: bool,
    /// Give up after this long
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    wait: Option<Duration>,
    /// If the lock is lost, send SIGTERM and wait this long before SIGKILL. The next holder may run meanwhile
    #[arg(long, value_name = "TIME", value_parser = parse_time, default_value = "0s")]
    grace: Duration,
}

enum Event {
    Signal(Signal),
    Answered(Result<Guard, Error>),
    Lost,
    Report(Report),
    WatchdogGone,
}

fn code_of(signal: Signal) -> u8 {
    128 + signal as u8
}

/// A failure of this command's own, which must not pass for one of the program's.
fn own(failure: impl Into<Failure>) -> Failure {
    let mut failure = failure.into();
    failure.code = Exit::LockFailed as u8;
    failure
}

impl Lock {
    pub(crate) fn run(self, connection: &Connection) -> Done {
        // Before any thread starts, so that all of them leave these to the one that waits for them.
        let signals = SigSet::from_iter(PASSED_ON.into_iter().filter(|signal| !process::ignores(*signal)));
        (signals | SigSet::from_iter(JOB_CONTROL)).thread_block().map_err(own)?;
        let ((sender, events), first_signal) = (mpsc::channel(), Arc::new(OnceLock::new()));
        let job = Job::new(sender.clone()).map_err(own)?;
        let (on_signal, first) = (sender.clone(), first_signal.clone());
        thread::spawn(move || {
            while let Ok(signal) = signals.wait() {
                drop(on_signal.send(Event::Signal(signal)));
                first.get_or_init(|| signal);
            }
        });

        let node = connection.builder().map_err(own)?.start().map_err(own)?;
        if !connection.wait_for(|| node.is_ready() || first_signal.get().is_some()) {
            return Err(own(unreachable(&node)));
        }
        let outcome = self.acquire(&node, &sender, &events).and_then(|guard| {
            // The job is dropped, and so killed, before the guard is.
            self.supervise(job, &guard, &sender, &events)
        });
        node.shutdown();
        // A shell ends its script at Ctrl-C only if the command dies of that.
        let is_interrupted = outcome.as_ref().is_err_and(|it| it.code == code_of(Signal::SIGINT));
        if is_interrupted && first_signal.get() == Some(&Signal::SIGINT) {
            _ = SigSet::from(Signal::SIGINT).thread_unblock().and_then(|()| raise(Signal::SIGINT));
        }
        outcome
    }

    fn acquire(&self, node: &Node, sender: &Sender<Event>, events: &Receiver<Event>) -> Done<Guard> {
        // Only the program's name, since its arguments may be secret.
        let program = Path::new(&self.command[0]).file_name().unwrap_or_default().to_string_lossy();
        let request = node.owner().named(&program).request(&self.name);
        let request = if self.shared { request.shared() } else { request };
        let request = if self.no_wait { request.unless_busy() } else { request };
        let (request, sender) =
            (self.wait.into_iter().fold(request, |it, wait| it.timeout(wait)), sender.clone());
        thread::spawn(move || drop(sender.send(Event::Answered(request.wait()))));
        match events.recv() {
            Ok(Event::Answered(Ok(guard))) => Ok(guard),
            Ok(Event::Answered(Err(error @ (Error::Busy { .. } | Error::Timeout { .. })))) => {
                Err(Failure::new(Exit::NotGranted, error))
            }
            Ok(Event::Answered(Err(error))) => Err(own(error)),
            Ok(Event::Signal(signal)) => Err(Failure::silent(code_of(signal))),
            _ => Err(Failure::new(Exit::LockFailed, "the watchdog was killed")),
        }
    }

    /// Runs the program for as long as the guard is valid.
    fn supervise(
        &self,
        mut job: Job,
        guard: &Guard,
        sender: &Sender<Event>,
        events: &Receiver<Event>,
    ) -> Done {
        let (lost, on_loss) = (guard.lost(), sender.clone());
        thread::spawn(move || {
            lost.wait();
            drop(on_loss.send(Event::Lost));
        });
        let ended = |why| Failure::new(Exit::LockLost, format!("{why}, so the program was ended"));
        let was_lost = || ended(format!("the lock `{}` was lost", self.name));
        if job.extend(guard, self.grace).is_zero() {
            return Err(Failure::new(Exit::NotGranted, format!("the lock `{}` was lost at once", self.name)));
        }
        let environment = [("ENTENTE_TOKEN", guard.token().to_string()), ("ENTENTE_LOCK", self.name.clone())];
        job.start(&self.command, environment);
        loop {
            let remaining = job.extend(guard, self.grace);
            if remaining.is_zero() {
                break;
            }
            job.hand_over_terminal();
            match events.recv_timeout(LONGEST_SLEEP.min(remaining / 8)) {
                Ok(Event::Report(Report::Stopped(signal))) => job.on_stop(signal),
                Ok(Event::Report(Report::Exited(0))) if guard.is_valid() => return Ok(()),
                Ok(Event::Report(Report::Exited(code))) if guard.is_valid() => {
                    return Err(Failure::silent(code));
                }
                Ok(Event::Report(Report::Exited(_) | Report::Overdue)) => return Err(was_lost()),
                Ok(Event::WatchdogGone) => return Err(own(ended("the watchdog has died".into()))),
                Ok(Event::Signal(signal)) => job.pass_on(signal),
                Ok(Event::Report(Report::Ready) | Event::Lost | Event::Answered(_)) | Err(_) => {}
            }
        }
        self.end(job, events);
        Err(was_lost())
    }

    /// Ends the program. If it has a grace period, it is asked to first.
    fn end(&self, mut job: Job, events: &Receiver<Event>) {
        if self.grace.is_zero() {
            return;
        }
        job.pass_on(Signal::SIGTERM);
        let began = Instant::now();
        loop {
            match events.recv_timeout(self.grace.saturating_sub(began.elapsed())) {
                Ok(Event::Signal(signal)) => job.pass_on(signal),
                Ok(Event::WatchdogGone) | Err(_) => return,
                Ok(_) => {}
            }
        }
    }
}
