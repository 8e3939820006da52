//! A TCP proxy on loopback that can go silent: it still acknowledges what it is sent, and answers nothing.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use super::support::{address_at, port};

pub(super) struct Proxy {
    port: u16,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    target: u16,
    /// The two sockets of each connection, in the order in which they were accepted.
    connections: Vec<[TcpStream; 2]>,
    /// The connections with a lower number than this are silent.
    silent_below: usize,
    /// The text that silences all open connections, and whether the server is still sent it.
    trigger: Option<(&'static str, bool)>,
    closed: bool,
}

impl Proxy {
    pub(super) fn to(server: usize) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Arc::new(Mutex::new(State { target: port(server), ..State::default() }));
        let proxy = Self { port: listener.local_addr().unwrap().port(), state: state.clone() };
        thread::spawn(move || {
            for client in listener.incoming().map(Result::unwrap) {
                let mut locked = state.lock().unwrap();
                if locked.closed {
                    return;
                }
                let sockets = [client, TcpStream::connect(("127.0.0.1", locked.target)).unwrap()];
                for side in [0, 1] {
                    let [from, to] = [side, 1 - side].map(|at| sockets[at].try_clone().unwrap());
                    let (state, number) = (state.clone(), locked.connections.len());
                    thread::spawn(move || relay(&state, number, from, to));
                }
                locked.connections.push(sockets);
            }
        });
        proxy
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The connection string that leads through it to `server`.
    pub(super) fn address(&self, server: usize) -> String {
        address_at(server, self.port)
    }

    /// Once a client sends `text`, every connection that is open then goes silent for good.
    pub(super) fn go_silent_at(&self, text: &'static str, reaches_the_server: bool) {
        self.state().trigger = Some((text, reaches_the_server));
    }

    pub(super) fn has_gone_silent(&self) -> bool {
        self.state().trigger.is_none()
    }

    /// Silences all connections, new ones too, until it is [pointed](Self::point_to) at a server again.
    pub(super) fn black_out(&self) {
        self.state().silent_below = usize::MAX;
    }

    /// Sends new connections to this port. The others stay open, and silent.
    pub(super) fn point_to(&self, port: u16) {
        let mut state = self.state();
        (state.target, state.silent_below) = (port, state.connections.len());
    }

    /// Closes all connections that are open.
    pub(super) fn hang_up(&self) {
        self.state().connections.iter().flatten().for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }
}

fn relay(state: &Mutex<State>, number: usize, mut from: TcpStream, mut to: TcpStream) {
    let mut buffer = [0; 16 << 10];
    to.set_nodelay(true).unwrap();
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        let (bytes, mut state) = (&buffer[..length], state.lock().unwrap());
        let mut passes = number >= state.silent_below;
        let strikes = |(text, _): &mut (&str, bool)| passes && String::from_utf8_lossy(bytes).contains(*text);
        if let Some((_, reaches_the_server)) = state.trigger.take_if(strikes) {
            (passes, state.silent_below) = (reaches_the_server, state.connections.len());
        }
        drop(state);
        if passes && to.write_all(bytes).is_err() {
            break;
        }
    }
    if number >= state.lock().unwrap().silent_below {
        drop(to.shutdown(Shutdown::Both));
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.state().closed = true;
        self.hang_up();
        drop(TcpStream::connect(("127.0.0.1", self.port)));
    }
}
