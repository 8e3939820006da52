//! What probes and Prometheus ask over HTTP.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::fmt::Display;
use std::future::ready;
use std::thread;
use std::time::Duration;

use entente::Node;
use hyper::Response;
use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use crate::failure::{Done, Exit, Failure};

/// The upper bounds of the histograms' buckets, in seconds.
const BUCKETS: &[f64] = &[0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0];
/// How often the histograms' samples are counted into buckets, so that they don't pile up between scrapes.
const UPKEEP_EVERY: Duration = Duration::from_secs(5);
/// Past this many connections the oldest is closed, so that idle ones can't keep a probe out.
const MAX_CONNECTIONS: usize = 32;
/// The most bytes that are buffered of one request.
const MAX_REQUEST: usize = 16 << 10;
/// The pause after a connection could not be accepted, as for want of a file descriptor.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub(super) struct Endpoints {
    listener: std::net::TcpListener,
    metrics: PrometheusHandle,
}

impl Endpoints {
    /// Takes the port and installs the recorder, which must come before the node starts.
    pub(super) fn bind(address: &str) -> Done<Self> {
        let failure = |error: &dyn Display| {
            Failure::new(Exit::Failed, format!("could not serve HTTP on {address}: {error}"))
        };
        let listener = std::net::TcpListener::bind(address.trim()).map_err(|error| failure(&error))?;
        listener.set_nonblocking(true)?;
        let recorder =
            PrometheusBuilder::new().set_buckets(BUCKETS).and_then(PrometheusBuilder::install_recorder);
        Ok(Self { listener, metrics: recorder.map_err(|error| failure(&error))? })
    }

    pub(super) fn serve(self, node: Node) -> Done {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (listener, metrics) =
            (runtime.block_on(async { TcpListener::from_std(self.listener) })?, self.metrics);
        runtime.spawn(keep_up(metrics.clone()));
        thread::spawn(move || runtime.block_on(accept(listener, node, metrics)));
        Ok(())
    }
}

async fn keep_up(metrics: PrometheusHandle) {
    loop {
        sleep(UPKEEP_EVERY).await;
        metrics.run_upkeep();
    }
}

async fn accept(listener: TcpListener, node: Node, metrics: PrometheusHandle) {
    let mut connections = VecDeque::<JoinHandle<_>>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        connections.retain(|connection| !connection.is_finished());
        if connections.len() == MAX_CONNECTIONS {
            connections.pop_front().iter().for_each(JoinHandle::abort);
        }
        let (node, metrics) = (node.clone(), metrics.clone());
        let service = service_fn(move |request| {
            ready(Ok::<_, Infallible>(answer(request.uri().path(), &node, &metrics)))
        });
        let mut http = http1::Builder::new();
        let http = http.keep_alive(false).half_close(true).max_buf_size(MAX_REQUEST);
        connections.push_back(tokio::spawn(http.serve_connection(TokioIo::new(stream), service)));
    }
}

fn answer(path: &str, node: &Node, metrics: &PrometheusHandle) -> Response<String> {
    let (code, body) = match path {
        "/ready" => {
            node.readiness().map_or_else(|why| (503, format!("{why}\n")), |()| (200, "ready\n".into()))
        }
        "/live" => (200, "live\n".into()),
        "/metrics" => (200, metrics.render()),
        _ => (404, "there are /ready, /live and /metrics\n".into()),
    };
    let response =
        Response::builder().status(code).header(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8");
    response.body(body).expect("the codes and the header are well formed")
}
