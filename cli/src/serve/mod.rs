//! `serve`: a voter with nothing else to do.

mod endpoints;

use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{fs, thread};

use entente::{Error, Node, Tcp, Tls, block_on};
use nix::sys::signal::{SigSet, Signal};

use self::endpoints::Endpoints;
use crate::connection::{Connection, DEFAULT_ADDRESS};
use crate::failure::Done;
use crate::settings::Values;

/// How often the files of the certificates are read again.
const RELOAD_EVERY: Duration = Duration::from_secs(60);
const DEFAULT_HTTP: &str = "127.0.0.1:7080";

#[derive(clap::Args)]
pub(crate) struct Serve {
    /// This node's id
    #[arg(long, env = "ENTENTE_ID", default_value_t = 1)]
    id: u64,
    /// The address to listen on [default: 127.0.0.1:7001]
    #[arg(long, env = "ENTENTE_LISTEN", value_name = "HOST:PORT")]
    listen: Option<String>,
    /// The voters, with commas between them. This node may be among them, and then advertises that address
    #[arg(long, alias = "peers", env = "ENTENTE_PEERS", value_name = "ID=HOST:PORT")]
    #[arg(value_delimiter = ',', value_parser = parse_peer)]
    peer: Vec<(u64, String)>,
    /// Where others can dial this node, if not at the address that it listens on
    #[arg(long, env = "ENTENTE_ADVERTISE", value_name = "HOST:PORT")]
    advertise: Option<String>,
    /// The directory for this node's state
    #[arg(long, env = "ENTENTE_DATA", value_name = "DIR", default_value = "entente-data")]
    data: PathBuf,
    /// Join a running cluster through the peers, with no vote until `entente members add` gives one
    #[arg(long)]
    join: bool,
    /// Found the cluster with a majority of its voters. Pass it to one node, for its first start only
    #[arg(long, conflicts_with = "join")]
    bootstrap: bool,
    /// Where to serve /ready, /live and /metrics over HTTP [default: 127.0.0.1:7080, or nowhere if --listen is given]
    #[arg(long, env = "ENTENTE_HTTP", value_name = "HOST:PORT")]
    http: Option<String>,
    #[command(flatten)]
    settings: Values,
}

fn parse_peer(text: &str) -> Result<(u64, String), String> {
    let (id, address) = text.split_once('=').ok_or("write it as ID=HOST:PORT")?;
    Ok((id.trim().parse().map_err(|_| format!("{id:?} is not a node id"))?, address.trim().into()))
}

enum Event {
    Signal(Signal),
    Stopped(Error),
}

impl Serve {
    pub(crate) fn run(self, connection: &Connection) -> Done {
        // Before any thread starts, so that all of them leave these to the one that waits for them.
        let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
        signals.thread_block()?;
        let http = self.http.as_deref().or(self.listen.is_none().then_some(DEFAULT_HTTP));
        let endpoints = http.map(Endpoints::bind).transpose()?;
        let (tls, mut pem) = (connection.tls()?, read_tls_files(connection));
        let node = self.start(connection, tls.clone())?;
        endpoints.into_iter().try_for_each(|endpoints| endpoints.serve(node.weak_clone()))?;

        let (sender, events) = mpsc::channel();
        let (stopped, on_stop) = (node.stopped(), sender.clone());
        thread::spawn(move || on_stop.send(Event::Stopped(block_on(stopped))));
        thread::spawn(move || while signals.wait().is_ok_and(|it| sender.send(Event::Signal(it)).is_ok()) {});
        loop {
            match events.recv_timeout(RELOAD_EVERY) {
                Ok(Event::Stopped(why)) => return Err(why.into()),
                Ok(Event::Signal(Signal::SIGHUP)) | Err(RecvTimeoutError::Timeout) => {
                    tls.iter().for_each(|tls| reload(tls, &mut pem, connection));
                }
                Ok(Event::Signal(_)) | Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        node.shutdown();
        Ok(())
    }

    fn start(self, connection: &Connection, tls: Option<Tls>) -> Done<Node> {
        let (own, peers): (Vec<_>, Vec<_>) = self.peer.into_iter().partition(|(id, _)| *id == self.id);
        let listen = self.listen.as_deref().unwrap_or(DEFAULT_ADDRESS);
        let tcp = peers.into_iter().fold(Tcp::listen(listen), |tcp, (id, address)| tcp.peer(id, address));
        let tcp = own.into_iter().map(|(_, address)| address).chain(self.advertise).fold(tcp, Tcp::advertise);
        let builder =
            Node::builder(self.id).tcp(connection.secure(tcp, tls)).data_dir(&self.data).replicated();
        let builder =
            self.settings.found(builder.cluster_name(&connection.cluster).bootstrap(self.bootstrap));
        let node = if self.join { builder.join() } else { builder }.start()?;
        tracing::info!(node = self.id, listen, data = ?self.data, "serving");
        Ok(node)
    }
}

type Pem = Option<[Vec<u8>; 3]>;

fn read_tls_files(connection: &Connection) -> Pem {
    Some(connection.tls_files().ok()??.map(|file| fs::read(file).unwrap_or_default()))
}

/// Takes up the certificates if their files have changed. Ones that can't be used leave the old in use.
fn reload(tls: &Tls, in_use: &mut Pem, connection: &Connection) {
    let pem = read_tls_files(connection);
    let Some([authorities, certificate, key]) = pem.as_ref().filter(|_| pem != *in_use) else { return };
    match Tls::from_pem(authorities, certificate, key).and_then(|new| tls.replace(&new)) {
        Ok(()) => {
            tracing::info!("took up the new certificates");
            *in_use = pem;
        }
        Err(error) => tracing::warn!(%error, "the certificates have changed, and the new ones can't be used"),
    }
}
