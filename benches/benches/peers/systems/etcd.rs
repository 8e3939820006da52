//! Three members of etcd with its default settings, through its gRPC API.

use std::process::Command;
use std::sync::mpsc::{self, RecvTimeoutError::Timeout};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::process::Signal;

use super::crowd::Tenant;
use super::grpc::{Channel, Message};
use super::{Name, Question, Session, Spec, System, Verdict};
use crate::deployment::{Deployment, Server};
use crate::load::now;
use crate::process::{Process, address, eventually, find, free_ports, scratch};
use crate::workloads::hot_key::Counting;

pub(crate) const NAME: &str = "etcd";
const COUNTER: &[u8] = b"counter";
const PATIENCE: Duration = Duration::from_secs(30);

/// A member passes a request to a dead leader and waits for seconds. A client does best to try again.
const ATTEMPT: Duration = Duration::from_millis(50);

/// The workers talk to the leader, which spares every request a hop.
pub(crate) fn deploy() -> Result<Deployment> {
    let (program, directory) = (find("etcd", "etcd-server", &[])?, scratch()?);
    let (clients, peers) = (free_ports(3)?, free_ports(3)?);
    let url = |port| format!("http://{}", address(port));
    let cluster = Vec::from_iter(peers.iter().enumerate().map(|(n, port)| format!("m{n}={}", url(*port))));
    let mut servers = Vec::new();
    for (n, (port, peer)) in clients.into_iter().zip(peers).enumerate() {
        let mut command = Command::new(&program);
        command
            .current_dir(&directory)
            .args(["--name", &format!("m{n}"), "--initial-cluster", &cluster.join(",")])
            .args(["--listen-client-urls", &url(port), "--advertise-client-urls", &url(port)])
            .args(["--listen-peer-urls", &url(peer), "--initial-advertise-peer-urls", &url(peer)]);
        let process =
            Process::serve(&mut command, Signal::KILL, &directory.path().join(format!("{n}.log")), port)?;
        servers.push(Server { process, port, command });
    }
    let leader = servers[leader(&servers)?].port;
    Deployment::new(NAME, directory, servers, [Spec::Etcd(leader), Spec::Etcd(leader), Spec::Etcd(leader)])
}

/// Which server leads, once all of them say so.
pub(crate) fn leader(servers: &[Server]) -> Result<usize> {
    let status = |server: &Server| {
        let status = Channel::open(server.port)?.call(
            "etcdserverpb.Maintenance/Status",
            Message::default(),
            PATIENCE,
        )?;
        Ok((status.message(1)?.number(2)?, status.number(4)?))
    };
    eventually(|| {
        let (members, leaders): (Vec<_>, Vec<_>) = servers.iter().map(status).collect::<Result<_>>()?;
        members.iter().position(|member| leaders.iter().all(|it| it == member)).context("etcd has no leader")
    })
}

pub(super) struct Etcd(Channel);

impl Etcd {
    pub(super) fn connect(port: u16) -> Result<Self> {
        Channel::open(port).map(Self)
    }
}

impl System for Etcd {
    /// The lease outlasts the run, so etcd is spared the renewals.
    fn session(&self) -> Result<Box<dyn Session>> {
        let grant = self.0.call(
            "etcdserverpb.Lease/LeaseGrant",
            Message::default().with_number(1, 3600),
            PATIENCE,
        )?;
        Ok(Box::new(Client {
            channel: self.0.clone(),
            lease: grant.number(2)?,
            held: Vec::new(),
            seen: Seen::default(),
        }))
    }

    fn answer(&self, question: Question) -> Result<i64> {
        let range = |request| self.0.call("etcdserverpb.KV/Range", request, PATIENCE);
        match question {
            Question::Keys => {
                // From the lowest key to the end, and only their count.
                let all = Message::default().with_bytes(1, &[0]).with_bytes(2, &[0]).with_number(9, 1);
                Ok(range(all)?.number(4)? as i64)
            }
            Question::Count(_) => {
                Ok(Seen::in_range(&range(Message::default().with_bytes(1, COUNTER))?)?.count)
            }
            _ => bail!("etcd can't answer {question:?}"),
        }
    }
}

/// The counter, as a client last knew it.
#[derive(Default)]
struct Seen {
    count: i64,
    revision: u64,
}

impl Seen {
    fn in_range(answer: &Message) -> Result<Self> {
        let row = answer.message(2)?;
        let count = row.bytes(5)?.try_into().map_or(0, i64::from_le_bytes);
        Ok(Self { count, revision: row.number(3)? })
    }
}

struct Client {
    channel: Channel,
    lease: u64,
    held: Vec<Vec<u8>>,
    seen: Seen,
}

impl Client {
    fn lock_within(&mut self, name: &str, timeout: Duration) -> Result<Verdict> {
        let request = Message::default().with_bytes(1, name.as_bytes()).with_number(2, self.lease);
        let grant = self.channel.call("v3lockpb.Lock/Lock", request, timeout)?;
        self.held.push(grant.bytes(2)?.into());
        Ok(Verdict::Granted(None))
    }
}

impl Session for Client {
    fn lock(&mut self, name: &str) -> Result<Verdict> {
        self.lock_within(name, PATIENCE)
    }

    fn unlock(&mut self) -> Result<()> {
        self.held.drain(..).try_for_each(|key| {
            self.channel
                .call("v3lockpb.Lock/Unlock", Message::default().with_bytes(1, &key), PATIENCE)
                .map(drop)
        })
    }

    fn probe(&mut self) -> Result<u64> {
        let (mut name, deadline) = (Name::new(), now() + PATIENCE.as_nanos() as u64);
        while let Err(error) = self.lock_within(name.next(), ATTEMPT) {
            ensure!(now() < deadline, error);
        }
        let granted = now();
        self.unlock().map(|()| granted)
    }

    fn put(&mut self, key: &str, value: &[u8]) -> Result<()> {
        let request = Message::default().with_bytes(1, key.as_bytes()).with_bytes(2, value);
        self.channel.call("etcdserverpb.KV/Put", request, PATIENCE).map(drop)
    }

    /// A compare-and-swap loop with one request for each try, since a swap that fails also reads the counter.
    fn count(&mut self, _: Counting) -> Result<u64> {
        let (key, mut tries) = (|field| Message::default().with_bytes(field, COUNTER), 0);
        loop {
            tries += 1;
            let count = self.seen.count + 1;
            let is_unchanged = key(3).with_number(2, 2).with_number(6, self.seen.revision);
            let put = Message::default().with_message(2, key(1).with_bytes(2, &count.to_le_bytes()));
            let read = Message::default().with_message(1, key(1));
            let swap =
                Message::default().with_message(1, is_unchanged).with_message(2, put).with_message(3, read);
            let answer = self.channel.call("etcdserverpb.KV/Txn", swap, PATIENCE)?;
            if answer.number(2)? == 1 {
                self.seen = Seen { count, revision: answer.message(1)?.number(3)? };
                return Ok(tries);
            }
            self.seen = Seen::in_range(&answer.message(3)?.message(1)?)?;
        }
    }
}

/// The shortest lease that etcd grants with its default election timeout.
const TTL: Duration = Duration::from_secs(2);

/// A client of a crowd, with a connection and a lease of its own.
pub(super) struct Holder {
    ports: Vec<u16>,
    /// Which of them it was connected to first.
    first: usize,
    channel: Channel,
    key: Vec<u8>,
    /// The renewals end when this is dropped.
    alive: Option<mpsc::Sender<()>>,
}

impl Tenant for Holder {
    /// The clients are spread over the members, as a balancer spreads them.
    fn connect(ports: &[u16], number: usize) -> Result<Self> {
        let first = number % ports.len();
        let channel = Channel::open(ports[first])?;
        channel.call("etcdserverpb.Maintenance/Status", Message::default(), PATIENCE)?;
        Ok(Self { ports: ports.into(), first, channel, key: Vec::new(), alive: None })
    }

    fn hold(&mut self, name: &str) -> Result<()> {
        let request = Message::default().with_number(1, TTL.as_secs());
        let lease = self.channel.call("etcdserverpb.Lease/LeaseGrant", request, PATIENCE)?.number(2)?;
        let ((alive, dropped), ports) = (mpsc::channel(), self.ports.clone());
        let (mut at, mut channel) = (self.first, Ok(self.channel.clone()));
        self.alive = Some(alive);
        thread::spawn(move || {
            // When a member fails it goes on at the next.
            while channel.and_then(|channel| renew(&channel, lease, &dropped)).is_err()
                && dropped.recv_timeout(ATTEMPT) == Err(Timeout)
            {
                at += 1;
                channel = Channel::open(ports[at % ports.len()]);
            }
        });
        let request = Message::default().with_bytes(1, name.as_bytes()).with_number(2, lease);
        self.key = self.channel.call("v3lockpb.Lock/Lock", request, PATIENCE)?.bytes(2)?.into();
        Ok(())
    }

    /// It asks whether the lock's key is still there. The first member is never the one that is killed.
    fn still_holds(&self) -> Result<bool> {
        let request = || Message::default().with_bytes(1, &self.key).with_number(9, 1);
        let count = |channel: &Channel| channel.call("etcdserverpb.KV/Range", request(), PATIENCE)?.number(4);
        Ok(count(&self.channel).or_else(|_| count(&Channel::open(self.ports[0])?))? == 1)
    }

    /// Dropping it closes the connection, and revokes nothing.
    fn die(self) {}
}

/// Renews a lease on one stream, three times in its life as etcd's own library does, until the client is dropped.
fn renew(channel: &Channel, lease: u64, dropped: &mpsc::Receiver<()>) -> Result<()> {
    let request = Message::default().with_number(1, lease);
    let mut stream = channel.stream("etcdserverpb.Lease/LeaseKeepAlive", &request, TTL)?;
    loop {
        stream.await_answer(TTL)?;
        if dropped.recv_timeout(TTL / 3) != Err(Timeout) {
            return Ok(());
        }
        stream.send(&request)?;
    }
}
