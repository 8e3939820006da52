//! What the machine itself takes for a round trip and for a sync.

use std::fs::File;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::os::unix::fs::FileExt;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::contest::{Contender, Role, Score};
use crate::load::{self, Client, Plan, Until};
use crate::process::{Placement, address, connect, free_port, scratch};
use crate::systems::{Spec, System};
use crate::worker::Worker;

pub(crate) const ROUND_TRIP: &str = "bare TCP round trip";
const MESSAGE: usize = 64;

/// Sends back what it gets, with blocking calls.
pub(crate) struct Echo;

impl Echo {
    pub(crate) fn start(port: u16) -> Result<Self> {
        let listener = TcpListener::bind(address(port))?;
        thread::spawn(move || -> std::io::Result<()> {
            let (mut socket, mut message) = (listener.accept()?.0, [0; MESSAGE]);
            socket.set_nodelay(true)?;
            loop {
                socket.read_exact(&mut message)?;
                socket.write_all(&message)?;
            }
        });
        Ok(Self)
    }
}

impl System for Echo {}

/// A client whose step is one round trip to another process.
fn round_trips() -> Result<Client<'static>> {
    let port = free_port()?;
    let (echo, mut socket, mut message) = (Worker::start(Spec::Echo(port))?, connect(port)?, [0; MESSAGE]);
    Ok(Box::new(move || {
        let _running = &echo;
        socket.write_all(&message)?;
        socket.read_exact(&mut message)?;
        Ok(1)
    }))
}

pub(crate) fn contender() -> Result<Contender<'static>> {
    let mut clients = [round_trips()?];
    Ok(Contender::new(ROUND_TRIP, Role::Aside, move |plan| load::run(&mut clients, plan, || ())))
}

pub(crate) fn measure() -> Result<Vec<Score>> {
    let mut scores = Vec::new();
    for (placement, name) in Placement::BOTH.into_iter().zip(["TCP round trip", "TCP round trip, pinned"]) {
        let plan = Plan { until: Until::Time(Duration::from_millis(300)), stride: 1 };
        let tally = placement.within(|| load::run(&mut [round_trips()?], plan, || ()))?;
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
