//! Reaching a cluster.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use entente::{Builder, Node, NodeId, Tcp, Tls};

use crate::failure::{Done, Exit, Failure};

/// Where `serve` listens and the other commands connect, unless they are told otherwise.
pub(crate) const DEFAULT_ADDRESS: &str = "127.0.0.1:7001";

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub(crate) struct Connection {
    /// The addresses of voters, with commas between them. One that answers is enough
    #[arg(short, long, global = true, env = "ENTENTE_CONNECT", value_name = "HOST:PORT")]
    #[arg(value_delimiter = ',', default_value = DEFAULT_ADDRESS)]
    connect: Vec<String>,
    /// The cluster's name
    #[arg(long, global = true, env = "ENTENTE_CLUSTER", value_name = "NAME", default_value = "entente")]
    pub(crate) cluster: String,
    /// How long to try to reach the cluster
    #[arg(long, global = true, env = "ENTENTE_TIMEOUT", value_name = "TIME", default_value = "4s")]
    #[arg(value_parser = parse_time)]
    pub(crate) timeout: Duration,
    /// Use mutual TLS, and trust the authorities in this PEM file
    #[arg(long, global = true, env = "ENTENTE_TLS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// The certificate to show: an operator's or a client's, or for `serve` the node's
    #[arg(long, global = true, env = "ENTENTE_TLS_CERT", value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// That certificate's key
    #[arg(long, global = true, env = "ENTENTE_TLS_KEY", value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// Allow plain TCP beyond loopback. Whoever reaches a voter can then do anything
    #[arg(long, global = true, env = "ENTENTE_ALLOW_PLAINTEXT")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    allow_plaintext: bool,
}

/// Reads a span such as `500ms`, `3s` or `1m 30s`. Only minutes and months differ by their case, and nobody means
/// months.
pub(crate) fn parse_time(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(&text.trim().to_lowercase())
        .map_err(|_| "write it as in 500ms, 3s or 2m".into())
}

impl Connection {
    /// The files of the authorities, the certificate and the key, if TLS is to be used.
    pub(crate) fn tls_files(&self) -> Done<Option<[&PathBuf; 3]>> {
        match (&self.tls_ca, &self.tls_cert, &self.tls_key) {
            (Some(authorities), Some(certificate), Some(key)) => Ok(Some([authorities, certificate, key])),
            (None, None, None) => Ok(None),
            _ => Err(Failure::new(Exit::Usage, "TLS needs all of --tls-ca, --tls-cert and --tls-key")),
        }
    }

    pub(crate) fn tls(&self) -> Done<Option<Tls>> {
        Ok(self
            .tls_files()?
            .map(|[ca, certificate, key]| Tls::from_files(ca, certificate, key))
            .transpose()?)
    }

    pub(crate) fn secure(&self, tcp: Tcp, tls: Option<Tls>) -> Tcp {
        let tcp = tls.into_iter().fold(tcp, Tcp::tls);
        if self.allow_plaintext { tcp.allow_plaintext() } else { tcp }
    }

    /// Sets up an operator, unless the certificate is good only for a client.
    pub(crate) fn builder(&self) -> Done<Builder> {
        let tls = self.tls()?;
        let role = if tls.as_ref().is_none_or(Tls::is_operator) { Node::operator } else { Node::client };
        let addresses = self.connect.iter().filter(|address| !address.trim().is_empty());
        Ok(role(self.secure(Tcp::connect(addresses), tls)).cluster_name(&self.cluster))
    }

    /// Connects to a cluster that has a majority and a leader.
    pub(crate) fn connect(&self) -> Done<Node> {
        let node = self.builder()?.start()?;
        if self.wait_for(|| node.is_ready()) { Ok(node) } else { Err(unreachable(&node)) }
    }

    /// Waits until something is so or the timeout has passed, and says which.
    pub(crate) fn wait_for(&self, is_so: impl Fn() -> bool) -> bool {
        wait_for(self.timeout, is_so)
    }
}

pub(crate) fn wait_for(timeout: Duration, is_so: impl Fn() -> bool) -> bool {
    let began = Instant::now();
    while !is_so() {
        if began.elapsed() >= timeout {
            return false;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    true
}

/// Why a client can't work.
pub(crate) fn unreachable(node: &Node) -> Failure {
    let status = node.status();
    let why = match status.refused.get(&NodeId::UNKNOWN).or(status.refused.values().next()) {
        Some(why) if status.voters.is_empty() => format!("can't reach the cluster: {why}"),
        None if status.voters.is_empty() => {
            "can't reach the cluster: nothing answers at its addresses".into()
        }
        _ => status.summary.replacen(&format!("client {}", node.id()), "this client", 1),
    };
    Failure::new(Exit::Unavailable, why)
}
