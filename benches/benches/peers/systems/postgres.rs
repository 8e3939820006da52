//! PostgreSQL over TCP: advisory locks, a row that is read for update, and prepared transactions across two servers.

use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Signal, geteuid};

use super::{Name, Question, Session, Spec, System, Verdict};
use crate::deployment::{Deployment, Server};
use crate::process::{Process, connect, eventually, find, free_ports, scratch};
use crate::workloads::bank::{ACCOUNTS, OPENING};
use crate::workloads::hot_key::Counting;

pub(crate) const NAME: &str = "PostgreSQL";

/// The server refuses to run as root, and is then run as this user.
const NOBODY: u32 = 65534;
const DEADLOCK_DETECTED: &str = "40P01";

pub(crate) fn deploy(count: usize) -> Result<Deployment> {
    // Debian keeps the server off the PATH, in a directory for each version.
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let mut places: Vec<PathBuf> = versions.map(|version| version.path().join("bin")).collect();
    places.sort_by(|a, b| b.cmp(a));
    let (initdb, directory) = (find("initdb", "postgresql", &places)?.canonicalize()?, scratch()?);
    let user = geteuid().is_root().then_some(NOBODY);
    std::os::unix::fs::chown(&directory, user, user)?;
    let command = |program: &str| {
        let mut command = Command::new(initdb.with_file_name(program));
        user.into_iter().for_each(|user| _ = command.uid(user).gid(user));
        command.current_dir(&directory);
        command
    };
    let (ports, mut servers) = (free_ports(count)?, Vec::new());
    for &port in &ports {
        let data = port.to_string();
        let made =
            command("initdb").args(["-D", &data, "-U", "bench", "-A", "trust", "--no-locale"]).output()?;
        ensure!(made.status.success(), "initdb failed: {}", String::from_utf8_lossy(&made.stderr));
        let mut command = command("postgres");
        command.args([
            "-D",
            &data,
            "-p",
            &data,
            "-h",
            "127.0.0.1",
            "-k",
            "",
            "--max_prepared_transactions=100",
            "--max_connections=600",
        ]);
        // SIGQUIT, unlike SIGKILL, takes the backends and the shared memory with it.
        let process =
            Process::serve(&mut command, Signal::QUIT, &directory.path().join(format!("{port}.log")), port)?;
        eventually(|| Connection::open(port))?;
        servers.push(Server { process, port, command });
    }
    Deployment::new(NAME, directory, servers, vec![Spec::Postgres(ports); 3])
}

struct Connection {
    socket: BufReader<TcpStream>,
    messages: Vec<u8>,
    body: Vec<u8>,
    /// The first column of the last row.
    value: Vec<u8>,
}

impl Connection {
    fn open(port: u16) -> Result<Self> {
        let (messages, body, value) = Default::default();
        let mut connection = Self { socket: BufReader::new(connect(port)?), messages, body, value };
        connection.queue(b"", &[&[0, 3, 0, 0], b"user\0bench\0database\0postgres\0\0"]).flush()?;
        connection.finish()?;
        Ok(connection)
    }

    fn queue(&mut self, kind: &[u8], parts: &[&[u8]]) -> &mut Self {
        let length = 4 + parts.iter().map(|part| part.len() as u32).sum::<u32>();
        [kind, &length.to_be_bytes()].iter().chain(parts).for_each(|part| self.messages.extend(*part));
        self
    }

    fn prepare(&mut self, statement: &str, sql: &str) -> Result<()> {
        self.queue(b"P", &[statement.as_bytes(), b"\0", sql.as_bytes(), &[0; 3]]).sync()?;
        self.finish().map(drop)
    }

    /// Queues a run of a prepared statement, with binary arguments.
    fn execute(&mut self, statement: &str, arguments: &[i64]) -> &mut Self {
        let values = arguments.iter().flat_map(|it| 8_u32.to_be_bytes().into_iter().chain(it.to_be_bytes()));
        let (count, values) = ((arguments.len() as u16).to_be_bytes(), Vec::from_iter(values));
        self.queue(b"B", &[b"\0", statement.as_bytes(), &[0, 0, 1, 0, 1], &count, &values, &[0, 0]]);
        self.queue(b"E", &[&[0; 5]])
    }

    /// Sends what is queued, and then `sql`, as one exchange.
    fn query(&mut self, sql: &str) -> Result<()> {
        self.queue(b"Q", &[sql.as_bytes(), b"\0"]).flush()
    }

    fn sync(&mut self) -> Result<()> {
        self.queue(b"S", &[]).flush()
    }

    fn flush(&mut self) -> Result<()> {
        self.socket.get_mut().write_all(&self.messages)?;
        self.messages.clear();
        Ok(())
    }

    /// Reads until the server is ready again, and returns the last value.
    fn finish(&mut self) -> Result<&str> {
        let mut failure = None;
        loop {
            let mut head = [0; 5];
            self.socket.read_exact(&mut head).with_context(|| format!("PostgreSQL hung up: {failure:?}"))?;
            let [kind, length @ ..] = head;
            self.body.resize(u32::from_be_bytes(length) as usize - 4, 0);
            self.socket.read_exact(&mut self.body)?;
            match (kind, &failure) {
                (b'D', _) => self.body[6..].clone_into(&mut self.value),
                (b'E', _) => failure = Some(String::from_utf8_lossy(&self.body).replace('\0', " ")),
                (b'Z', Some(failure)) => bail!("PostgreSQL said {failure}"),
                (b'Z', None) => return Ok(str::from_utf8(&self.value)?),
                _ => {}
            }
        }
    }
}

pub(super) struct Postgres(pub(super) Vec<u16>);

impl Postgres {
    fn connect(&self) -> Result<Vec<Connection>> {
        self.0.iter().map(|port| Connection::open(*port)).collect()
    }
}

impl System for Postgres {
    fn session(&self) -> Result<Box<dyn Session>> {
        let mut servers = self.connect()?;
        if let [server] = &mut servers[..] {
            server.prepare("lock", "SELECT pg_advisory_lock($1::int8)")?;
            server.prepare("unlock", "SELECT pg_advisory_unlock($1::int8)")?;
        } else {
            for server in &mut servers {
                server.prepare("begin", "BEGIN")?;
                server
                    .prepare("add", "UPDATE accounts SET balance = balance + $2::int8 WHERE id = $1::int8")?;
            }
        }
        Ok(Box::new(Client { servers, held: Vec::new(), name: Name::new(), has_counted: false }))
    }

    fn answer(&self, question: Question) -> Result<i64> {
        let sql = match question {
            Question::OpenAccounts => &format!(
                "CREATE TABLE accounts (id int8 PRIMARY KEY, balance int8) WITH (fillfactor = 70);
                 INSERT INTO accounts SELECT generate_series(0, {ACCOUNTS} - 1), {OPENING};
                 ANALYZE accounts; SELECT 0"
            ),
            Question::Money => "SELECT sum(balance) FROM accounts",
            Question::Count(_) => &format!("SELECT balance - {OPENING} FROM accounts WHERE id = 0"),
            _ => bail!("PostgreSQL can't answer {question:?}"),
        };
        let ask = |mut server: Connection| {
            server.query(sql)?;
            Ok(server.finish()?.parse::<i64>()?)
        };
        self.connect()?.into_iter().map(ask).sum()
    }
}

struct Client {
    servers: Vec<Connection>,
    held: Vec<i64>,
    name: Name,
    has_counted: bool,
}

impl Session for Client {
    fn lock(&mut self, name: &str) -> Result<Verdict> {
        let key = BuildHasherDefault::<DefaultHasher>::new().hash_one(name) as i64;
        self.servers[0].execute("lock", &[key]).sync()?;
        match self.servers[0].finish() {
            Err(error) if error.to_string().contains(DEADLOCK_DETECTED) => return Ok(Verdict::Deadlock),
            granted => granted?,
        };
        self.held.push(key);
        Ok(Verdict::Granted(None))
    }

    fn unlock(&mut self) -> Result<()> {
        for key in self.held.drain(..) {
            self.servers[0].execute("unlock", &[key]).sync()?;
            ensure!(self.servers[0].finish()? == "t", "a lock was lost");
        }
        Ok(())
    }

    /// Two exchanges, each with both servers at once. A real coordinator would also sync its decision.
    fn transfer(&mut self, accounts: [u32; 2], amount: i64) -> Result<()> {
        let id = self.name.next();
        let (prepare, commit) = (format!("PREPARE TRANSACTION '{id}'"), format!("COMMIT PREPARED '{id}'"));
        for ((server, account), change) in self.servers.iter_mut().zip(accounts).zip([-amount, amount]) {
            server.execute("begin", &[]).execute("add", &[account.into(), change]).query(&prepare)?;
        }
        self.servers.iter_mut().try_for_each(|server| server.finish().map(drop))?;
        self.servers.iter_mut().try_for_each(|server| server.query(&commit))?;
        self.servers.iter_mut().try_for_each(|server| server.finish().map(drop))
    }

    /// The counter is the first account. It takes two exchanges, as ours does.
    fn count(&mut self, _: Counting) -> Result<u64> {
        let server = &mut self.servers[0];
        if !std::mem::replace(&mut self.has_counted, true) {
            server.prepare("begin", "BEGIN")?;
            server.prepare("read", "SELECT balance FROM accounts WHERE id = 0 FOR UPDATE")?;
            server.prepare("write", "UPDATE accounts SET balance = $1::int8 WHERE id = 0")?;
            server.prepare("commit", "COMMIT")?;
        }
        server.execute("begin", &[]).execute("read", &[]).sync()?;
        let count: i64 = server.finish()?.parse()?;
        server.execute("write", &[count + 1]).execute("commit", &[]).sync()?;
        server.finish().map(|_| 1)
    }
}
