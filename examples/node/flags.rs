//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use entente::election::AnyElection;
use entente::mutex_algos::algorithms::AnyAlgorithm;
use entente::{Concurrency, Error, Node, Tcp};
use tracing_subscriber::filter::LevelFilter;

/// One member or client of an Entente cluster, with a prompt.
#[derive(clap::Parser)]
#[command(name = "node")]
pub(crate) struct Flags {
    /// Be a client of the peers, with no id, port or directory. It takes the cluster's settings
    #[arg(long, requires = "peer", conflicts_with_all = ["id", "listen", "data", "join", "bootstrap", "advertise"])]
    client: bool,
    /// With --client: be an operator, who may also change the cluster and revoke locks
    #[arg(long, requires = "client")]
    operator: bool,
    /// This node's id
    #[arg(long, required_unless_present = "client")]
    id: Option<u64>,
    /// The address to listen on
    #[arg(long, value_name = "HOST:PORT", required_unless_present = "client")]
    listen: Option<String>,
    /// Another node; give one for each
    #[arg(long, value_name = "ID=HOST:PORT", value_parser = parse_peer)]
    peer: Vec<(u64, String)>,
    /// The directory for this node's state
    #[arg(long, value_name = "DIR", required_unless_present = "client")]
    data: Option<PathBuf>,
    /// centralized, lamport, ricart-agrawala, token-ring, suzuki-kasami, naimi-trehel or maekawa
    #[arg(long, default_value = "centralized")]
    mutex: AnyAlgorithm,
    /// bully, ring or race
    #[arg(long, default_value = "bully")]
    election: AnyElection,
    /// locking, optimistic or timestamp
    #[arg(long, default_value = "locking")]
    concurrency: Concurrency,
    /// Also serve the replicated store, whose PLACE is `*`
    #[cfg(feature = "replica")]
    #[arg(long)]
    replicated: bool,
    /// Begin a new cluster with the data of this backup
    #[cfg(feature = "replica")]
    #[arg(long, value_name = "FILE")]
    restore: Option<PathBuf>,
    /// How long a silent node keeps its locks
    #[arg(long, default_value_t = 1000)]
    lease_ms: u64,
    /// The cluster's name
    #[arg(long, default_value = "entente")]
    cluster: String,
    /// Found the cluster with a majority of its nodes, for this one start
    #[arg(long)]
    bootstrap: bool,
    /// Join a running cluster through the peers, with no vote until `add` gives one
    #[arg(long)]
    join: bool,
    /// Where others can dial this node, if not at the address that it listens on
    #[arg(long, value_name = "HOST:PORT")]
    advertise: Option<String>,
    /// Allow unencrypted TCP on addresses other than loopback
    #[arg(long)]
    allow_plaintext: bool,
    /// Use mutual TLS: the PEM files of the authorities, of this node's certificate and of its key
    #[cfg(feature = "tls")]
    #[arg(long, num_args = 3, value_names = ["CA", "CERT", "KEY"], action = clap::ArgAction::Set)]
    tls: Vec<PathBuf>,
    /// What to log on standard error: off, error, warn, info or debug
    #[arg(long, default_value = "info")]
    pub(crate) log: LevelFilter,
}

fn parse_peer(text: &str) -> Result<(u64, String), String> {
    let (id, address) = text.split_once('=').ok_or("write it as ID=HOST:PORT")?;
    Ok((id.trim().parse().map_err(|_| format!("`{id}` is not a node id"))?, address.trim().into()))
}

impl Flags {
    pub(crate) fn start(self) -> Result<Node, Error> {
        let tcp = self.listen.as_ref().map_or_else(Tcp::client, Tcp::listen);
        let tcp = self.peer.iter().fold(tcp, |tcp, (id, address)| tcp.peer(*id, address));
        #[cfg(feature = "tls")]
        let tcp = match &self.tls[..] {
            [authorities, certificate, key] => {
                tcp.tls(entente::Tls::from_files(authorities, certificate, key)?)
            }
            _ => tcp,
        };
        let tcp = self.advertise.iter().fold(tcp, Tcp::advertise);
        let tcp = if self.allow_plaintext { tcp.allow_plaintext() } else { tcp };
        let Some((id, data)) = self.id.zip(self.data) else {
            let role = if self.operator { Node::operator } else { Node::client };
            return role(tcp).cluster_name(&self.cluster).start();
        };
        let builder = Node::builder(id);
        #[cfg(feature = "replica")]
        let builder = match &self.restore {
            Some(path) => builder.restore(entente::Backup::open(path)?),
            None => builder,
        };
        #[cfg(feature = "replica")]
        let builder = match self.replicated || self.restore.is_some() {
            true => builder.replica(|replica| replica.timeout(crate::transactions::TIMEOUT)),
            false => builder,
        };
        (if self.join { builder.join() } else { builder })
            .tcp(tcp)
            .data_dir(data)
            .cluster_name(&self.cluster)
            .mutex(self.mutex)
            .election(self.election)
            .concurrency(self.concurrency)
            .lease(Duration::from_millis(self.lease_ms))
            .bootstrap(self.bootstrap)
            .start()
    }
}
