//! What only `/proc` tells of processes. Where there is none, a process has no children and ignores no signal.

use std::collections::BTreeSet;
use std::fs;

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

/// Whether this process was started with a signal ignored, as `nohup` does.
pub(super) fn ignores(signal: Signal) -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal as i32 - 1) & 1 == 1)
}

fn children(parent: Pid) -> Vec<Pid> {
    let threads = fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten();
    let lists =
        String::from_iter(threads.filter_map(|it| fs::read_to_string(it.path().join("children")).ok()));
    lists.split_whitespace().filter_map(|id| id.parse().ok()).map(Pid::from_raw).collect()
}

/// Kills a process, its descendants, and each group that one of them has made, as `timeout` and shells do.
pub(super) fn kill_tree(root: Pid) {
    let (mut tree, mut next) = (vec![root], 0);
    while let Some(&process) = tree.get(next) {
        // Stopped, it starts no more children. They are listed before too, since the kernel hangs up on a stopped
        // process whose group has just lost its parent.
        let mut found = BTreeSet::from_iter(children(process));
        _ = kill(process, Signal::SIGSTOP);
        found.extend(children(process));
        tree.extend(found);
        next += 1;
    }
    for process in tree {
        _ = (killpg(process, Signal::SIGKILL), kill(process, Signal::SIGKILL));
    }
}
