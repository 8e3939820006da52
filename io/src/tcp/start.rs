//! Checks the set-up of a [`Tcp`], binds its port and starts its threads.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use entente_core::{Inbox, NodeId, Transport, TransportError};
use mio::{Poll, Waker};

use super::address::{self, Address};
use super::connector::Connector;
use super::gate::Gate;
use super::hello::{self, Identity};
use super::listener::Listener;
use super::peers::Peers;
use super::reader::Reader;
use super::reading::Reading;
use super::spin::rapid_gap;
use super::{Listen, Running, Shared, Tcp, WAKER};

impl Tcp {
    pub(super) fn launch(&self, inbox: Inbox) -> Result<(), TransportError> {
        self.check_settings(&inbox).map_err(|cause| TransportError::new("start TCP", cause))?;
        self.advertised.iter().try_for_each(|address| self.check_address(address))?;
        let (peers, seeds, listener) = (self.parse_peers(inbox.id())?, self.parse_seeds()?, self.bind()?);
        let started = self.spawn(inbox, peers, seeds, listener);
        started.inspect_err(|_| self.stop()).map_err(|cause| TransportError::new("start TCP", cause))
    }

    fn check_settings(&self, inbox: &Inbox) -> Result<(), String> {
        match (&self.listen, inbox.id().is_client()) {
            (Listen::Nowhere(_), false) => {
                return Err(
                    "a member must listen: use Tcp::listen, or make it a client with Node::client".into()
                );
            }
            (Listen::Nowhere(seeds), true) if seeds.is_empty() && self.peers.is_empty() => {
                return Err("it has no address to connect to; give it that of at least one voter".into());
            }
            (Listen::At(_) | Listen::Bound(_), true) => {
                return Err("a client has no port: use Tcp::connect in place of Tcp::listen".into());
            }
            _ => {}
        }
        #[cfg(feature = "tls")]
        if let super::Security::Tls(tls) = &self.security {
            tls.assign(inbox.id())?;
        }
        Err(if self.running.get().is_some() {
            "it was started before".into()
        } else if inbox.cluster().len() > hello::MAX_TEXT {
            format!("the cluster's name is longer than {} bytes", hello::MAX_TEXT)
        } else if !(Duration::from_millis(80)..=Duration::from_secs(3600)).contains(&self.timeout) {
            format!("its timeout is {:?}, and must be from 80 ms to an hour", self.timeout)
        } else if self.spin > Duration::from_millis(10) {
            format!("its spin is {:?}, and may be 10 ms at most", self.spin)
        } else {
            return Ok(());
        })
    }

    fn parse_peers(&self, me: NodeId) -> Result<Peers, TransportError> {
        let (peers, mut seen) = (Peers::new(self.max_clients), BTreeSet::new());
        for (id, text) in &self.peers {
            let address = if *id == me {
                Err("that is this node's own id; list only the others".into())
            } else if id.is_client() {
                Err("that is a client's id, and clients are never dialled".into())
            } else if !seen.insert(id) {
                Err("its id was given twice".into())
            } else {
                address::parse_peer(text, self.security.beyond_loopback())
            };
            peers.set_address(
                *id,
                address.map_err(|cause| TransportError::new(format!("add peer {id}"), cause))?,
            );
        }
        Ok(peers)
    }

    fn parse_seeds(&self) -> Result<Vec<Address>, TransportError> {
        let Listen::Nowhere(seeds) = &self.listen else { return Ok(Vec::new()) };
        let parse = |text: &String| address::parse_peer(text, self.security.beyond_loopback());
        let parsed = seeds.iter().map(parse).collect::<Result<_, _>>();
        parsed.map_err(|cause| TransportError::new("use the address", cause))
    }

    fn bind(&self) -> Result<Option<TcpListener>, TransportError> {
        let permit =
            |address| address::permit(address, self.security.beyond_loopback()).map_err(io::Error::other);
        let bound = match &self.listen {
            Listen::Nowhere(_) => return Ok(None),
            Listen::At(text) => (address::parse(text).map_err(io::Error::other))
                .and_then(|address| {
                    address.resolve()?.into_iter().map(permit).collect::<io::Result<Vec<_>>>()
                })
                .and_then(|addresses| bind_first(&addresses))
                .map_err(|cause| TransportError::new(format!("listen on {}", text.trim()), cause)),
            Listen::Bound(listener) => {
                (listener.lock().take().ok_or_else(|| io::Error::other("it was used before")))
                    .and_then(|listener| permit(listener.local_addr()?).map(|_| listener))
                    .map_err(|cause| TransportError::new("use the listener", cause))
            }
        };
        bound.map(Some)
    }

    fn spawn(
        &self,
        inbox: Inbox,
        peers: Peers,
        seeds: Vec<Address>,
        listener: Option<TcpListener>,
    ) -> io::Result<()> {
        let address = listener.as_ref().map(TcpListener::local_addr).transpose()?;
        let (connector, reader) = (Poll::new()?, Poll::new()?);
        let listener = listener.map(|listener| Listener::new(listener, &connector)).transpose()?;
        let wakers = [Waker::new(connector.registry(), WAKER)?, Waker::new(reader.registry(), WAKER)?];
        let incarnation = RandomState::new().hash_one(());
        let identity = Identity { id: inbox.id(), incarnation, cluster: inbox.cluster().to_owned() };
        let shared = Arc::new(Shared::new(identity, peers, self.security.clone(), self.timeout, wakers));

        let sockets = Arc::new(reader.registry().try_clone()?);
        let gate = Gate::new(sockets.clone())?;
        let connector = Connector::new(shared.clone(), connector, listener, seeds, sockets);
        let (poll, reader) = (reader, Reader::new(shared.clone(), inbox, rapid_gap(self.spin)));
        let reading = Arc::new(Reading::new(shared.clone(), poll, reader, gate, self.spin));
        // The first delivery may call `send` or `stop` before this returns, so both must work by then.
        let mut threads = self.threads.lock();
        let running = Running { shared, address, reading: Arc::downgrade(&reading) };
        self.running.set(running).map_err(|_| io::Error::other("it was started before"))?;
        threads.push(thread::Builder::new().name("entente-connect".into()).spawn(|| connector.run())?);
        threads.push(thread::Builder::new().name("entente-tcp".into()).spawn(move || reading.run())?);
        Ok(())
    }
}

/// Binds the first of a name's addresses that this machine has. If that one is taken, another
/// process is probably this node already, and moving on to the next would hide it.
fn bind_first(addresses: &[SocketAddr]) -> io::Result<TcpListener> {
    let mut result = Err(io::ErrorKind::AddrNotAvailable.into());
    for address in addresses {
        result = TcpListener::bind(address);
        if !result.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::AddrInUse) {
            break;
        }
    }
    result
}
