//! Running the `node` example as real processes.
//!
//! `cargo test` builds the example. With `--test it` it doesn't: run `cargo build --example node` first.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc;

use tempfile::TempDir;

use crate::support::{PATIENCE, eventually, free_address};

/// The `node` example, with no arguments yet.
pub(crate) fn node_command() -> Command {
    example("node")
}

pub(crate) fn example(name: &str) -> Command {
    let mut path = std::env::current_exe().unwrap();
    path.pop();
    path.set_file_name("examples");
    path.push(format!("{name}{}", std::env::consts::EXE_SUFFIX));
    assert!(path.exists(), "build the example first: cargo build --example {name}");
    Command::new(path)
}

/// One running `node`. Dropping it kills it.
pub(crate) struct Process {
    child: Child,
    replies: mpsc::Receiver<String>,
}

impl Process {
    /// Starts it, and waits until it takes commands.
    pub(crate) fn start(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (output, (sender, replies)) = (BufReader::new(child.stdout.take().unwrap()), mpsc::channel());
        std::thread::spawn(move || output.lines().map_while(Result::ok).try_for_each(|it| sender.send(it)));
        let process = Self { child, replies };
        assert_eq!(process.reply(), "ready");
        process
    }

    /// Sends a line, without waiting for its reply.
    pub(crate) fn tell(&self, line: &str) {
        self.child.stdin.as_ref().unwrap().write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    /// The next reply.
    #[track_caller]
    pub(crate) fn reply(&self) -> String {
        self.replies.recv_timeout(PATIENCE).expect("the node gave no reply")
    }

    /// The next reply, if it has come.
    #[cfg(feature = "replica")]
    pub(crate) fn try_reply(&self) -> Option<String> {
        self.replies.try_recv().ok()
    }

    #[track_caller]
    pub(crate) fn ask(&self, line: &str) -> String {
        self.tell(line);
        self.reply()
    }

    /// Takes a lock, and returns its token.
    #[track_caller]
    pub(crate) fn lock(&self, name: &str) -> u64 {
        let reply = self.ask(&format!("lock {name}"));
        reply.strip_prefix("ok ").and_then(|token| token.parse().ok()).expect(&reply)
    }

    /// Ends its input, and waits until it has exited.
    pub(crate) fn finish(&mut self) -> ExitStatus {
        self.child.stdin = None;
        eventually("the node exits", || self.child.try_wait().unwrap())
    }

    #[cfg(unix)]
    pub(crate) fn signal(&self, signal: rustix::process::Signal) {
        rustix::process::kill_process(rustix::process::Pid::from_child(&self.child), signal).unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _may_have_exited = self.child.kill();
        self.child.wait().unwrap();
    }
}

/// A cluster of processes, indexed by id.
pub(crate) struct Processes {
    running: BTreeMap<u64, Process>,
    addresses: BTreeMap<u64, String>,
    founders: u64,
    flags: Vec<String>,
    data: TempDir,
}

impl Processes {
    /// Starts the nodes from 1 to `size`, each with `flags`.
    pub(crate) fn start(size: u64, flags: &[&str]) -> Self {
        let mut cluster = Self {
            running: BTreeMap::new(),
            addresses: (1..=size).map(|id| (id, free_address())).collect(),
            founders: size,
            flags: flags.iter().map(|flag| flag.to_string()).collect(),
            data: TempDir::new().unwrap(),
        };
        (1..=size).for_each(|id| cluster.restart(id));
        cluster
    }

    /// Starts a node on its data directory, after killing it if it is running. One that isn't among the
    /// founders joins.
    pub(crate) fn restart(&mut self, id: u64) {
        self.kill(id);
        let mut command = node_command();
        let address = self.addresses.entry(id).or_insert_with(free_address);
        command.args(["--id", &id.to_string(), "--listen", address, "--log", "off"]).args(&self.flags);
        command.arg("--data").arg(self.data.path().join(id.to_string()));
        let is_peer = |peer: u64| peer != id && (id > self.founders || peer <= self.founders);
        for (peer, address) in self.addresses.iter().filter(|(peer, _)| is_peer(**peer)) {
            command.args(["--peer", &format!("{peer}={address}")]);
        }
        command.args((id > self.founders).then_some("--join"));
        self.running.insert(id, Process::start(&mut command));
    }

    /// Kills a node outright.
    pub(crate) fn kill(&mut self, id: u64) {
        self.running.remove(&id);
    }

    /// The node that says it is the leader, once one does, and its token.
    pub(crate) fn leader(&self) -> (u64, u64) {
        let claim = |process: &Process| process.ask("leader").strip_prefix("self ")?.parse().ok();
        eventually("a node leads", || self.running.iter().find_map(|(id, it)| Some((*id, claim(it)?))))
    }
}

impl std::ops::Index<u64> for Processes {
    type Output = Process;

    fn index(&self, id: u64) -> &Process {
        &self.running[&id]
    }
}
