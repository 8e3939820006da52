//! What only Linux can tell of processes. Elsewhere a process has no children, adopts none and ignores no signal.

use std::collections::VecDeque;
use std::time::Duration;
use std::{fs, thread};

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::{Pid, getpid};

/// The first and the longest wait for killed processes to end.
const PAUSES: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(100)];

/// Whether this process was started with a signal ignored, as `nohup` does.
pub(super) fn ignores(signal: Signal) -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal as i32 - 1) & 1 == 1)
}

pub(super) fn children(parent: Pid) -> Vec<Pid> {
    let threads = fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten();
    let lists =
        String::from_iter(threads.filter_map(|it| fs::read_to_string(it.path().join("children")).ok()));
    lists.split_whitespace().filter_map(|id| id.parse().ok()).map(Pid::from_raw).collect()
}

/// Makes this process a *subreaper*: a descendant whose parent ends becomes its child, so none can leave its tree.
pub(super) fn adopt_orphans() -> nix::Result<()> {
    #[cfg(target_os = "linux")]
    nix::sys::prctl::set_child_subreaper(true)?;
    Ok(())
}

/// Kills every descendant of this process, and waits until they have ended.
///
/// One pass can miss a process that is being started or adopted. That is a child of this one by the time that its
/// ancestors have ended, so the passes go on until no child is left that may be killed.
pub(super) fn kill_descendants() {
    let [mut pause, longest] = PAUSES;
    loop {
        let mut own = children(getpid());
        own.retain(|child| kill_tree(*child));
        if own.is_empty() {
            return;
        }
        thread::sleep(pause);
        pause = longest.min(2 * pause);
        own.into_iter().for_each(|child| _ = waitpid(child, Some(WaitPidFlag::WNOHANG)));
    }
}

/// Kills a process and its descendants, and says whether it was allowed to kill that process.
///
/// A parent is killed before its children, or a shell would see one end and go on to its next command.
fn kill_tree(root: Pid) -> bool {
    let mut found = VecDeque::from(children(root));
    let is_killed = kill(root, Signal::SIGKILL).is_ok();
    while let Some(process) = found.pop_front() {
        found.extend(children(process));
        _ = kill(process, Signal::SIGKILL);
    }
    is_killed
}
