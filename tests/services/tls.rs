//! A service that runs two nodes under TLS, and may use rustls for its own purposes too.
//!
//! Cargo builds rustls once, with the features of every crate that depends on it, so only a real build
//! shows whether Entente's choice disturbs the service's. `.ci/package` builds this with no rustls, with
//! the feature `aws-lc` for rustls's defaults, and with `ring`. The arguments are the steps to take.

#![allow(deprecated, reason = "rustls deprecates calls that services still make")]

use std::error::Error;
use std::net::TcpListener;
use std::time::Duration;

use entente::io::MemoryStorage;
use entente::{Node, Tcp, Tls};
#[cfg(feature = "aws-lc")]
use rustls::crypto::aws_lc_rs as provider;
#[cfg(feature = "ring")]
use rustls::crypto::ring as provider;

fn main() -> Result<(), Box<dyn Error>> {
    for step in std::env::args().skip(1) {
        match step.as_str() {
            "nodes" => take_a_lock()?,
            #[cfg(any(feature = "aws-lc", feature = "ring"))]
            "builder" => drop(rustls::ClientConfig::builder()),
            #[cfg(any(feature = "aws-lc", feature = "ring"))]
            "install" => provider::default_provider().install_default().map_err(|_| "one was installed")?,
            _ => return Err(format!("there is no step `{step}`").into()),
        }
    }
    Ok(())
}

/// The certificates are in the working directory.
fn take_a_lock() -> Result<(), Box<dyn Error>> {
    let listeners = [TcpListener::bind("127.0.0.1:0")?, TcpListener::bind("127.0.0.1:0")?];
    let peers = [(2, listeners[1].local_addr()?), (1, listeners[0].local_addr()?)];
    let mut nodes = Vec::new();
    for ((id, listener), (peer, address)) in (1..).zip(listeners).zip(peers) {
        let tls = Tls::from_files("ca.crt", format!("node-{id}.crt"), format!("node-{id}.key"))?;
        let tcp = Tcp::from_listener(listener).peer(peer, address).tls(tls);
        nodes.push(Node::builder(id).tcp(tcp).storage(MemoryStorage::new()).start()?);
    }
    drop(nodes[0].lock_timeout("ledger", Duration::from_secs(30))?);
    Ok(())
}
