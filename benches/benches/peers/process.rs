//! Child processes, their ports and their directories. None outlives the run.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, fmt, thread};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tempfile::TempDir;

/// A child that is stopped when this is dropped, or when the thread that started it dies.
pub(crate) struct Process {
    pub(crate) child: Child,
    signal: Signal,
}

impl Process {
    pub(crate) fn start(command: &mut Command, signal: Signal) -> Result<Self> {
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        #[expect(unsafe_code, reason = "there is no safe way to tie a child to its parent")]
        unsafe {
            command.pre_exec(move || Ok(set_parent_process_death_signal(Some(signal))?))
        };
        let child =
            command.spawn().with_context(|| format!("could not start {:?}", command.get_program()))?;
        Ok(Self { child, signal })
    }

    /// Starts a server with its output in `log`, and waits until it listens on `port`.
    pub(crate) fn serve(command: &mut Command, signal: Signal, log: &Path, port: u16) -> Result<Self> {
        let output = File::create(log)?;
        let server =
            Self::start(command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output), signal)?;
        eventually(|| connect(port)).with_context(|| {
            format!("the server didn't start:\n{}", fs::read_to_string(log).unwrap_or_default())
        })?;
        Ok(server)
    }

    /// Signals it and waits for its end.
    pub(crate) fn stop(&mut self) {
        // Once it has been waited for, its id may be another's.
        if matches!(self.child.try_wait(), Ok(None)) {
            let _ = kill_process(Pid::from_child(&self.child), self.signal);
            let _ = self.child.wait();
        }
    }

    /// The time that its living threads have spent on a core.
    pub(crate) fn cpu(&self) -> Result<Duration> {
        let mut nanos = 0;
        for thread in fs::read_dir(format!("/proc/{}/task", self.child.id()))? {
            let stat = fs::read_to_string(thread?.path().join("schedstat")).unwrap_or_default();
            nanos += stat.split(' ').next().and_then(|it| it.parse().ok()).unwrap_or(0);
        }
        Ok(Duration::from_nanos(nanos))
    }

    /// Its resident memory, in MiB.
    pub(crate) fn memory(&self) -> Result<f64> {
        mebibytes(self.child.id(), "VmRSS:")
    }

    /// The most that [`memory`](Self::memory) has been.
    pub(crate) fn peak_memory(&self) -> Result<f64> {
        mebibytes(self.child.id(), "VmHWM:")
    }
}

/// A field of a process's status that is an amount of memory.
pub(crate) fn mebibytes(id: u32, field: &str) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{id}/status"))?;
    let kib = status.lines().find_map(|line| line.strip_prefix(field)).context("the process has ended")?;
    Ok(kib.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
}

impl Drop for Process {
    fn drop(&mut self) {
        self.stop();
    }
}

/// A peer that isn't installed. The run goes on without it, and names it.
#[derive(Debug)]
pub(crate) struct Missing {
    pub(crate) what: &'static str,
    pub(crate) remedy: String,
}

impl Missing {
    pub(crate) fn package(what: &'static str, package: &str) -> Self {
        Self { what, remedy: format!("Debian has it in the package {package}") }
    }
}

impl fmt::Display for Missing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} was not found; {}", self.what, self.remedy)
    }
}

impl std::error::Error for Missing {}

/// Looks for a program on the `PATH`, and then in `elsewhere`.
pub(crate) fn find(what: &'static str, package: &'static str, elsewhere: &[PathBuf]) -> Result<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let mut places = env::split_paths(&path).chain(elsewhere.iter().cloned()).map(|place| place.join(what));
    Ok(places.find(|program| program.is_file()).ok_or_else(|| Missing::package(what, package))?)
}

/// A new directory in `TMPDIR`, or else in `/var/tmp`: `/tmp` is often memory, where a sync is free.
pub(crate) fn scratch() -> Result<TempDir> {
    let parent = env::var_os("TMPDIR").map_or("/var/tmp".into(), PathBuf::from);
    let made = tempfile::Builder::new().prefix("entente-bench-").tempdir_in(&parent);
    made.with_context(|| format!("could not make a directory in {}", parent.display()))
}

pub(crate) fn address(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

/// A free port below those that the system gives to outgoing connections, so it stays free for a restart.
pub(crate) fn free_port() -> Result<u16> {
    static TAKEN: AtomicU16 = AtomicU16::new(0);
    const PORTS: u32 = 12_000;
    let next =
        |_| 20_000 + ((std::process::id() * 997 + u32::from(TAKEN.fetch_add(1, Relaxed))) % PORTS) as u16;
    (0..PORTS).map(next).find(|port| TcpListener::bind(address(*port)).is_ok()).context("no port is free")
}

pub(crate) fn free_ports(count: usize) -> Result<Vec<u16>> {
    (0..count).map(|_| free_port()).collect()
}

pub(crate) fn connect(port: u16) -> Result<TcpStream> {
    let socket = TcpStream::connect(address(port))?;
    socket.set_nodelay(true)?;
    Ok(socket)
}

/// Tries again and again, for half a minute.
pub(crate) fn eventually<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        match attempt() {
            Err(_) if Instant::now() < deadline => thread::sleep(Duration::from_millis(20)),
            result => return result,
        }
    }
}

/// Where the processes of a workload run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Placement {
    /// Wherever the system puts them.
    Unpinned,
    /// All on one core.
    Pinned,
}

impl Placement {
    pub(crate) const BOTH: [Self; 2] = [Self::Unpinned, Self::Pinned];

    /// Runs `work`. What it starts inherits the placement.
    pub(crate) fn within<T>(self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let (all, mut one) = (sched_getaffinity(None)?, CpuSet::new());
        one.set((0..CpuSet::MAX_CPU).rfind(|core| all.is_set(*core)).context("there is no core")?);
        sched_setaffinity(None, if self == Self::Pinned { &one } else { &all })?;
        let result = work();
        sched_setaffinity(None, &all)?;
        result
    }
}
