//! A worker process, as its director sees it.

use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::path::Path;
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};

use crate::Fallible;

pub(crate) struct Process {
    pub(crate) name: String,
    child: Child,
    commands: ChildStdin,
    replies: BufReader<ChildStdout>,
}

impl Process {
    pub(crate) fn start(
        id: usize,
        data: &Path,
        resource: SocketAddr,
        nodes: &[SocketAddr],
    ) -> Fallible<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["worker", &id.to_string()]).arg(data.join(id.to_string()));
        Self::spawn(
            format!("node {id}"),
            command.args([resource].iter().chain(nodes).map(SocketAddr::to_string)),
        )
    }

    pub(crate) fn start_client(name: &str, resource: SocketAddr, voter: SocketAddr) -> Fallible<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        Self::spawn(
            format!("client {name}"),
            command.args(["client", &resource.to_string(), &voter.to_string()]),
        )
    }

    fn spawn(name: String, command: &mut Command) -> Fallible<Self> {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (commands, replies) = child.stdin.take().zip(child.stdout.take()).ok_or("no pipes")?;
        Ok(Self { name, child, commands, replies: BufReader::new(replies) })
    }

    pub(crate) fn ask(&mut self, command: &str) -> Fallible<String> {
        writeln!(self.commands, "{command}")?;
        let reply = (&mut self.replies).lines().next();
        Ok(reply.ok_or_else(|| format!("{} ended without answering `{command}`", self.name))??)
    }

    pub(crate) fn kill(&mut self) -> Fallible {
        self.child.kill()?;
        Ok(self.child.wait().map(drop)?)
    }
}

#[cfg(unix)]
impl Process {
    pub(crate) fn pause(&self) -> Fallible {
        self.signal(rustix::process::Signal::STOP)
    }

    pub(crate) fn resume(&self) -> Fallible {
        self.signal(rustix::process::Signal::CONT)
    }

    fn signal(&self, signal: rustix::process::Signal) -> Fallible {
        Ok(rustix::process::kill_process(rustix::process::Pid::from_child(&self.child), signal)?)
    }
}

#[cfg(not(unix))]
impl Process {
    pub(crate) fn pause(&self) -> Fallible {
        Err("the rest of the story pauses a process, which needs Unix signals".into())
    }

    pub(crate) fn resume(&self) -> Fallible {
        self.pause()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _already_gone = self.kill();
    }
}
