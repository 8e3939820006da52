//! Running the command, and clusters of it.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use entente::{Node, Tcp};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

/// After this long a test is taken to hang. No test that passes waits for it.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

#[track_caller]
pub(crate) fn until(what: &str, mut is_so: impl FnMut() -> bool) {
    let began = Instant::now();
    while !is_so() {
        assert!(began.elapsed() < PATIENCE, "this never happened: {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// A loopback address whose port is below those of outgoing connections, so it stays free while its node is down.
pub(crate) fn free_address() -> String {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let ports = std::iter::repeat_with(|| std::process::id() * 97 + TAKEN.fetch_add(1, Ordering::Relaxed));
    let mut addresses = ports.map(|port| format!("127.0.0.1:{}", 10_000 + port % 22_000));
    addresses.find(|address| TcpListener::bind(address).is_ok()).unwrap()
}

/// The command with these arguments, and with none of its variables from the test's own environment.
pub(crate) fn entente(arguments: &[impl AsRef<OsStr>]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_entente"));
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("ENTENTE_")) {
        command.env_remove(name);
    }
    command.args(arguments).stdin(Stdio::null());
    command
}

/// What a command did.
#[derive(Debug)]
pub(crate) struct Ran {
    pub(crate) code: i32,
    pub(crate) out: String,
    pub(crate) err: String,
}

impl Ran {
    pub(crate) fn of(command: &mut Command) -> Self {
        Self::fed(command, b"")
    }

    pub(crate) fn fed(command: &mut Command, input: &[u8]) -> Self {
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        drop(child.stdin.take().unwrap().write_all(input));
        let output = child.wait_with_output().unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).into_owned());
        Self { code: output.status.code().expect("no signal ends it"), out, err }
    }

    /// The output of one that must have succeeded.
    #[track_caller]
    pub(crate) fn ok(self) -> String {
        assert_eq!(self.code, 0, "{self:?}");
        self.out
    }

    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    /// Demands this exit code, and a last line with these words that is the only one to start with the command's name.
    #[track_caller]
    pub(crate) fn fails(&self, code: i32, words: &str) {
        let last = self.err.lines().last().unwrap_or_default();
        assert!(self.code == code && last.starts_with("entente: ") && last.contains(words), "{self:?}");
        assert_eq!(self.err.matches("entente: ").count(), 1, "{self:?}");
    }
}

/// A process that a test has started. Dropping it kills it.
pub(crate) struct Running {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Running {
    pub(crate) fn start(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        Self { output: BufReader::new(child.stdout.take().unwrap()), child }
    }

    pub(crate) fn line(&mut self) -> String {
        let mut line = String::new();
        self.output.read_line(&mut line).unwrap();
        line.trim_end().into()
    }

    /// All that is still to come. It ends only when every process that shares the output has.
    pub(crate) fn rest(&mut self) -> String {
        std::io::read_to_string(&mut self.output).unwrap()
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    #[track_caller]
    pub(crate) fn code(&mut self) -> Option<i32> {
        until("the process ends", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap().code()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        drop((self.child.kill(), self.child.wait()));
    }
}

/// The status code and the body of an answer over HTTP, if there is one.
pub(crate) fn http(address: &str, path: &str) -> Option<(u16, String)> {
    let (mut stream, mut answer) = (TcpStream::connect(address).ok()?, String::new());
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n").and_then(|()| stream.read_to_string(&mut answer)).ok()?;
    Some((answer.split(' ').nth(1)?.parse().ok()?, answer.split_once("\r\n\r\n")?.1.into()))
}

/// Voters that `entente serve` runs. As in a StatefulSet, each is started with the same list of all.
pub(crate) struct Cluster {
    pub(crate) directory: TempDir,
    pub(crate) addresses: Vec<String>,
    pub(crate) nodes: BTreeMap<u64, Running>,
    /// More arguments for each `serve`.
    pub(crate) flags: Vec<String>,
}

impl Cluster {
    pub(crate) fn new(size: usize, flags: &[&str]) -> Self {
        let (directory, addresses) =
            (tempfile::tempdir().unwrap(), (0..size).map(|_| free_address()).collect());
        Self {
            directory,
            addresses,
            nodes: BTreeMap::new(),
            flags: flags.iter().map(|it| it.to_string()).collect(),
        }
    }

    /// Starts one, and waits until it is healthy.
    pub(crate) fn start(size: usize, flags: &[&str]) -> Self {
        let mut cluster = Self::new(size, flags);
        (1..=size as u64).for_each(|id| cluster.serve(id));
        cluster.await_health();
        cluster
    }

    pub(crate) fn path(&self, name: impl ToString) -> PathBuf {
        self.directory.path().join(name.to_string())
    }

    pub(crate) fn serve_command(&self, id: u64) -> Command {
        let peers = Vec::from_iter((1..).zip(&self.addresses).map(|(id, address)| format!("{id}={address}")));
        let mut command = entente(&["serve", "--id", &id.to_string(), "--peer", &peers.join(",")]);
        command
            .args(["--listen", &self.addresses[id as usize - 1], "--data"])
            .arg(self.path(id))
            .args(&self.flags);
        command
            .stderr(File::options().create(true).append(true).open(self.path(format!("{id}.log"))).unwrap());
        command
    }

    pub(crate) fn serve(&mut self, id: u64) {
        self.nodes.insert(id, Running::start(&mut self.serve_command(id)));
    }

    /// Stops a voter as an orchestrator would.
    pub(crate) fn stop(&mut self, id: u64) {
        let mut node = self.nodes.remove(&id).unwrap();
        node.signal(Signal::SIGTERM);
        assert_eq!(node.code(), Some(0));
    }

    /// Kills a voter's machine, and gives it a new disk. The old one is kept under another name, which is returned.
    pub(crate) fn replace_disk(&mut self, id: u64) -> PathBuf {
        self.nodes.remove(&id);
        let old = self.path(format!("{id}.old"));
        fs::rename(self.path(id), &old).unwrap();
        old
    }

    pub(crate) fn log(&self, id: u64) -> String {
        fs::read_to_string(self.path(format!("{id}.log"))).unwrap_or_default()
    }

    pub(crate) fn command(&self, arguments: &[&str]) -> Command {
        let mut command = entente(arguments);
        command.env("ENTENTE_CONNECT", self.addresses.join(",")).env("ENTENTE_TIMEOUT", "30s");
        command
    }

    /// Runs a command against it. The arguments are words with spaces between them.
    pub(crate) fn run(&self, arguments: &str) -> Ran {
        Ran::of(&mut self.command(&Vec::from_iter(arguments.split(' '))))
    }

    #[track_caller]
    pub(crate) fn await_health(&self) {
        until("the cluster is healthy", || self.run("status").code == 0);
    }

    pub(crate) fn client(&self) -> Node {
        Node::client(Tcp::connect(&self.addresses)).start().unwrap()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            (1..=self.addresses.len() as u64).for_each(|id| eprintln!("--- node {id}\n{}", self.log(id)));
        }
    }
}
