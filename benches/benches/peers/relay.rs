//! A slow link, as a TCP relay that holds every byte back for a while.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::process::{address, connect};

/// Returns a port that leads to `port`, with `delay` in each direction. With no delay it is `port`.
pub(crate) fn delayed(port: u16, delay: Duration) -> Result<u16> {
    if delay.is_zero() {
        return Ok(port);
    }
    let listener = TcpListener::bind(address(0))?;
    let entrance = listener.local_addr()?.port();
    thread::spawn(move || {
        for near in listener.incoming().flatten() {
            // The server may not be up yet, and whoever dialled then dials again.
            let _ = connect(port).and_then(|far| {
                near.set_nodelay(true)?;
                carry(near.try_clone()?, far.try_clone()?, delay);
                carry(far, near, delay);
                Ok(())
            });
        }
    });
    Ok(entrance)
}

fn carry(mut from: TcpStream, mut to: TcpStream, delay: Duration) {
    let (sender, in_flight) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(count @ 1..) = from.read(&mut buffer)
            && sender.send((Instant::now() + delay, buffer[..count].to_vec())).is_ok()
        {}
    });
    thread::spawn(move || {
        let _ = in_flight.into_iter().try_for_each(|(due, bytes)| {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&bytes)
        });
        let _ = to.shutdown(Shutdown::Both);
    });
}
