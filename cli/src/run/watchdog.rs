//! A process that kills its own process group when the lock may be gone.
//!
//! The process that holds the lock can't be relied on for that, since it may be killed or stopped. So it keeps telling
//! the watchdog how long the lease lasts, over a pipe. The watchdog acts when that time has passed, or the pipe ends.

use std::io::{self, Read, Write};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use entente::Clock;
use entente::io::SystemClock;
use entente::protocol::Time;
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::unistd::{Pid, getpgrp, getpid};

use super::process::kill_tree;
use crate::failure::{Done, Exit, Failure};

/// What it is called in a list of processes.
pub(super) const NAME: &str = "lock-watchdog";
/// It looks at the clock at least this often, since a timer doesn't count the time that the machine is suspended.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

/// Kill the group, and this program with its descendants, at this time. [`SystemClock`] reads the same in every process
/// of a machine.
#[derive(Clone, Copy)]
pub(super) struct Order {
    pub(super) deadline: Time,
    pub(super) program: Option<Pid>,
}

impl Order {
    pub(super) fn to_bytes(self) -> Vec<u8> {
        let program = self.program.map_or(0, Pid::as_raw);
        [&self.deadline.as_nanos().to_le_bytes()[..], &program.to_le_bytes()].concat()
    }

    fn read(input: &mut impl Read) -> io::Result<Self> {
        let (mut deadline, mut program) = ([0; 8], [0; 4]);
        input.read_exact(&mut deadline).and_then(|()| input.read_exact(&mut program))?;
        let program = Some(i32::from_le_bytes(program)).filter(|id| *id > 0).map(Pid::from_raw);
        Ok(Self { deadline: Time::from_nanos(u64::from_le_bytes(deadline)), program })
    }
}

pub(crate) fn watchdog() -> Done {
    if std::env::args_os().next().is_none_or(|name| name != NAME) || getpgrp() != getpid() {
        return Err(Failure::new(Exit::Usage, "only `entente lock` starts a watchdog"));
    }
    // The signals that are meant for the program come to the whole group.
    SigSet::all().thread_block()?;
    #[cfg(target_os = "linux")]
    nix::sys::prctl::set_name(c"lock-watchdog")?;
    let (sender, orders) = mpsc::channel();
    thread::spawn(
        move || while Order::read(&mut io::stdin()).is_ok_and(|order| sender.send(order).is_ok()) {},
    );
    io::stdout().write_all(b"\n")?;

    let mut order = Order { deadline: Time::MAX, program: None };
    loop {
        match orders.recv_timeout(LONGEST_SLEEP.min(order.deadline - SystemClock.now())) {
            Ok(newer) => order = newer,
            Err(mpsc::RecvTimeoutError::Timeout) if SystemClock.now() < order.deadline => {}
            Err(_) => break,
        }
    }
    order.program.into_iter().for_each(kill_tree);
    Ok(killpg(getpgrp(), Signal::SIGKILL)?)
}
