//! What the machine itself takes for a round trip and for a sync.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::FileExt;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::contest::{Contender, Role, Score};
use crate::load::{self, Client, Plan, Until};
use crate::process::{Placement, address, connect, free_port, scratch};
use crate::systems::{Spec, System};
use crate::worker::Worker;

const ROUND_TRIP: &str = "bare TCP round trip";
const MESSAGE: usize = 64;

/// Reads one message. A socket that doesn't block is polled until that has come.
fn receive(socket: &mut TcpStream, message: &mut [u8]) -> io::Result<()> {
    loop {
        match socket.read_exact(message) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            result => return result,
        }
    }
}

/// Sends back what it gets.
pub(crate) struct Echo;

impl Echo {
    pub(crate) fn start(port: u16, polls: bool) -> Result<Self> {
        let listener = TcpListener::bind(address(port))?;
        thread::spawn(move || -> io::Result<()> {
            let (mut socket, mut message) = (listener.accept()?.0, [0; MESSAGE]);
            socket.set_nodelay(true)?;
            socket.set_nonblocking(polls)?;
            loop {
                receive(&mut socket, &mut message)?;
                socket.write_all(&message)?;
            }
        });
        Ok(Self)
    }
}

impl System for Echo {}

/// A client whose step is one round trip to another process.
fn round_trips(polls: bool) -> Result<Client<'static>> {
    let port = free_port()?;
    let (echo, mut socket, mut message) =
        (Worker::start(Spec::Echo(port, polls))?, connect(port)?, [0; MESSAGE]);
    socket.set_nonblocking(polls)?;
    Ok(Box::new(move || {
        let _running = &echo;
        socket.write_all(&message)?;
        receive(&mut socket, &mut message)?;
        Ok(1)
    }))
}

pub(crate) fn contender() -> Result<Contender<'static>> {
    let mut clients = [round_trips(false)?];
    Ok(Contender::new(ROUND_TRIP, Role::Aside, move |plan| load::run(&mut clients, plan, load::now)))
}

pub(crate) fn measure() -> Result<Vec<Score>> {
    let mut scores = Vec::new();
    for (name, placement, polls) in [
        ("TCP round trip", Placement::Unpinned, false),
        ("TCP round trip, polling", Placement::Unpinned, true),
        ("TCP round trip, pinned", Placement::Pinned, false),
    ] {
        let plan = Plan { until: Until::Time(Duration::from_millis(300)), stride: 1 };
        let tally = placement.within(|| load::run(&mut [round_trips(polls)?], plan, load::now))?;
        scores.push(Score::of_latencies(name, Role::Aside, tally.latencies));
    }
    let directory = scratch()?;
    let file = File::create(directory.path().join("log"))?;
    // The second pass writes over what the first appended.
    for name in ["fdatasync after an append", "fdatasync after an overwrite"] {
        let sync = |at: u64| {
            let began = Instant::now();
            file.write_all_at(&[1; 128], 128 * at)?;
            file.sync_data()?;
            Ok(began.elapsed())
        };
        scores.push(Score::of_latencies(name, Role::Aside, (0..500).map(sync).collect::<Result<_>>()?));
    }
    Ok(scores)
}
