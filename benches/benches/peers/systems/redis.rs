//! Redis with no persistence, and three ways to make a lock of it.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};

use super::{Name, Session, Spec, System, Verdict};
use crate::deployment::{Deployment, Server};
use crate::load::{self, Plan, Tally};
use crate::process::{Process, connect, find, free_ports, scratch};
use crate::relay;

const RELEASE: &str = "return redis.call('get', KEYS[1]) == ARGV[1] and redis.call('del', KEYS[1]) or 0";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Recipe {
    /// The one in Redis's manual: `SET NX PX` until it succeeds, and a script that deletes only our own.
    Single,
    /// The same on three servers at once, of which two must agree.
    Redlock,
    /// A token in a list, taken with `BLPOP`. Waiters queue and don't poll, but it dies with its holder.
    List,
}

impl Recipe {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Single => "Redis",
            Self::Redlock => "Redlock",
            Self::List => "Redis list",
        }
    }
}

pub(crate) fn deploy(recipe: Recipe, delay: Duration) -> Result<Deployment> {
    let (program, directory) = (find("redis-server", "redis-server", &[])?, scratch()?);
    let count = if recipe == Recipe::Redlock { 3 } else { 1 };
    let (mut servers, mut ports) = (Vec::new(), Vec::new());
    for port in free_ports(count)? {
        let mut command = Command::new(&program);
        command.current_dir(&directory).args([
            "--bind",
            "127.0.0.1",
            "--port",
            &port.to_string(),
            "--save",
            "",
        ]);
        let process =
            Process::serve(&mut command, Signal::KILL, &directory.path().join(format!("{port}.log")), port)?;
        servers.push(Server { process, port, command });
        ports.push(relay::delayed(port, delay)?);
    }
    Deployment::new(recipe.name(), directory, servers, vec![Spec::Redis(recipe, ports); 3])
}

struct Connection {
    socket: BufReader<TcpStream>,
    commands: Vec<u8>,
    line: String,
    /// The digest of [`RELEASE`].
    script: String,
}

impl Connection {
    fn open(port: u16) -> Result<Self> {
        let (commands, line, script) = Default::default();
        let mut connection = Self { socket: BufReader::new(connect(port)?), commands, line, script };
        connection.queue(&["SCRIPT", "LOAD", RELEASE]).flush()?;
        connection.script = connection.reply()?.unwrap_or_default().into();
        Ok(connection)
    }

    fn queue(&mut self, words: &[&str]) -> &mut Self {
        let _ = write!(self.commands, "*{}\r\n", words.len());
        words.iter().for_each(|word| _ = write!(self.commands, "${}\r\n{word}\r\n", word.len()));
        self
    }

    fn queue_lock(&mut self, name: &str, owner: &str) -> &mut Self {
        self.queue(&["SET", name, owner, "NX", "PX", "30000"])
    }

    fn queue_unlock(&mut self, name: &str, owner: &str) -> &mut Self {
        let script = std::mem::take(&mut self.script);
        self.queue(&["EVALSHA", &script, "1", name, owner]);
        self.script = script;
        self
    }

    fn flush(&mut self) -> Result<()> {
        self.socket.get_mut().write_all(&self.commands)?;
        self.commands.clear();
        Ok(())
    }

    fn read_line(&mut self) -> Result<&str> {
        self.line.clear();
        ensure!(self.socket.read_line(&mut self.line)? > 0, "Redis hung up");
        Ok(self.line.trim_end())
    }

    /// The next reply, or `None` if it is nil. Of a pair, it is the second.
    fn reply(&mut self) -> Result<Option<&str>> {
        match self.read_line()?.as_bytes() {
            b"$-1" => Ok(None),
            b"*2" => self.reply().map(drop).and_then(|()| self.reply()),
            [b'$', ..] => self.read_line().map(Some),
            [b'+' | b':', ..] => Ok(Some(self.line[1..].trim_end())),
            _ => bail!("Redis said {}", self.line),
        }
    }
}

pub(super) struct Redis(pub(super) Recipe, pub(super) Vec<u16>);

impl System for Redis {
    fn session(&self) -> Result<Box<dyn Session>> {
        let mut servers = self.1.iter().map(|port| Connection::open(*port)).collect::<Result<Vec<_>>>()?;
        Ok(match self.0 {
            Recipe::List => Box::new(Queued { server: servers.remove(0), name: String::new() }),
            _ => Box::new(Polling { servers, owner: Name::new().next().into(), name: String::new() }),
        })
    }

    /// One pipeline takes a lock for every client, and a second releases them.
    fn multiplex(&self, clients: usize, plan: Plan, gate: &dyn Fn() -> u64) -> Result<Tally> {
        let (mut server, mut name) = (Connection::open(self.1[0])?, Name::new());
        let step = move || {
            let names = Vec::from_iter((0..clients).map(|_| name.next().to_owned()));
            names.iter().fold(&mut server, |server, name| server.queue_lock(name, "me")).flush()?;
            for _ in &names {
                ensure!(server.reply()? == Some("OK"), "a new name was taken");
            }
            names.iter().fold(&mut server, |server, name| server.queue_unlock(name, "me")).flush()?;
            for _ in &names {
                ensure!(server.reply()? == Some("1"), "a lock was lost");
            }
            Ok(clients as u64)
        };
        load::run(&mut [Box::new(step)], plan, gate)
    }
}

struct Polling {
    servers: Vec<Connection>,
    owner: String,
    name: String,
}

impl Polling {
    /// Sends a command to all servers at once, and says whether most gave the reply that is `hoped` for.
    fn poll(
        &mut self,
        command: for<'a> fn(&'a mut Connection, &str, &str) -> &'a mut Connection,
        hoped: &str,
    ) -> Result<bool> {
        self.servers.iter_mut().try_for_each(|server| command(server, &self.name, &self.owner).flush())?;
        let mut votes = 0;
        for server in &mut self.servers {
            votes += usize::from(server.reply()? == Some(hoped));
        }
        Ok(2 * votes > self.servers.len())
    }
}

impl Session for Polling {
    fn lock(&mut self, name: &str) -> Result<Verdict> {
        name.clone_into(&mut self.name);
        while !self.poll(Connection::queue_lock, "OK")? {
            if self.servers.len() > 1 {
                self.poll(Connection::queue_unlock, "1")?;
            }
        }
        Ok(Verdict::Granted(None))
    }

    fn unlock(&mut self) -> Result<()> {
        ensure!(self.poll(Connection::queue_unlock, "1")?, "a lock was lost");
        Ok(())
    }
}

struct Queued {
    server: Connection,
    name: String,
}

impl Session for Queued {
    fn lock(&mut self, name: &str) -> Result<Verdict> {
        // The first to come to a name makes its token, and so holds it.
        if self.name != name {
            name.clone_into(&mut self.name);
            self.server.queue(&["SETNX", &format!("{name} exists"), "1"]).flush()?;
            if self.server.reply()? == Some("1") {
                return Ok(Verdict::Granted(None));
            }
        }
        self.server.queue(&["BLPOP", name, "0"]).flush()?;
        self.server.reply().map(|_| Verdict::Granted(None))
    }

    fn unlock(&mut self) -> Result<()> {
        self.server.queue(&["RPUSH", &self.name, "token"]).flush()?;
        ensure!(self.server.reply()? == Some("1"), "there are two tokens");
        Ok(())
    }
}
