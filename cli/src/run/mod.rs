//! `lock`: running a program under a lock.
//!
//! The program and all that it starts are in a process group of their own, beside a [watchdog](watchdog()). The whole
//! group is killed before the lock is released, as soon as it is lost, and if this process dies or is stopped.

mod group;
mod launcher;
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

use self::group::Group;
pub(crate) use self::launcher::Launcher;
pub(crate) use self::watchdog::watchdog;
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
    /// The program has ended, with this code.
    Exited(u8),
    /// The program has been stopped by this signal.
    Stopped(Signal),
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
        (signals | SigSet::from_iter(JOB_CONTROL) | launcher::GO).thread_block().map_err(own)?;
        let ((sender, events), first_signal) = (mpsc::channel(), Arc::new(OnceLock::new()));
        let group = Group::start(sender.clone()).map_err(own)?;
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
            // The group is dropped, and so killed, before the guard is.
            self.supervise(group, &guard, &sender, &events)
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
        mut group: Group,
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
        if group.extend(guard, self.grace).is_zero() {
            return Err(Failure::new(Exit::NotGranted, format!("the lock `{}` was lost at once", self.name)));
        }
        let environment = [("ENTENTE_TOKEN", guard.token().to_string()), ("ENTENTE_LOCK", self.name.clone())];
        group.spawn(&self.command, environment, sender.clone()).map_err(own)?;
        loop {
            let remaining = group.extend(guard, self.grace);
            if remaining.is_zero() {
                break;
            }
            group.hand_over_terminal();
            match events.recv_timeout(LONGEST_SLEEP.min(remaining / 8)) {
                Ok(Event::Exited(0)) if guard.is_valid() => return Ok(()),
                // The watchdog kills by the same signal, if it hasn't heard of the lease in time.
                Ok(Event::Exited(code))
                    if !guard.is_valid() || (code == code_of(Signal::SIGKILL) && group.is_overdue()) =>
                {
                    return Err(was_lost());
                }
                Ok(Event::Exited(code)) => return Err(Failure::silent(code)),
                Ok(Event::Signal(signal)) => group.pass_on(signal),
                Ok(Event::Stopped(signal)) => group.on_stop(signal),
                Ok(Event::WatchdogGone) if !guard.is_valid() || group.is_overdue() => return Err(was_lost()),
                Ok(Event::WatchdogGone) => return Err(own(ended("the watchdog was killed".into()))),
                Ok(Event::Lost | Event::Answered(_)) | Err(_) => {}
            }
        }
        if !self.grace.is_zero() {
            group.pass_on(Signal::SIGTERM);
            let began = Instant::now();
            let next = || events.recv_timeout(self.grace.saturating_sub(began.elapsed())).ok();
            for event in std::iter::from_fn(next).take_while(|event| !matches!(event, Event::Exited(_))) {
                if let Event::Signal(signal) = event {
                    group.pass_on(signal);
                }
            }
        }
        Err(was_lost())
    }
}
