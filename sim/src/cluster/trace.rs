//! The trace of a run: every `tracing` event, with the simulated time and the node that it came from.

use std::cell::Cell;
use std::fmt;

use entente_core::NodeId;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::layer::SubscriberExt;

thread_local! {
    /// The node whose code is running.
    static NODE: Cell<Option<NodeId>> = const { Cell::new(None) };
}

/// Runs `work`, and shows its events as those of `node`.
pub(super) fn on_node<R>(node: Option<NodeId>, work: impl FnOnce() -> R) -> R {
    let outer = NODE.replace(node);
    let result = work();
    NODE.set(outer);
    result
}

/// Runs `work`, and prints its events if `ENTENTE_TRACE` is set.
pub(super) fn if_asked<R>(work: impl FnOnce() -> R) -> R {
    NODE.set(None);
    if std::env::var_os("ENTENTE_TRACE").is_none() {
        return work();
    }
    let prefix: fn(&mut Writer<'_>) -> fmt::Result = |line| {
        let node = NODE.get().map_or("test".to_owned(), |id| format!("node {id}"));
        write!(line, "{:>12.6} {node:<8}", super::now().as_secs_f64())
    };
    let printer = tracing_subscriber::fmt::layer().with_timer(prefix).with_target(false).with_ansi(false);
    let filter = Targets::new().with_default(Level::TRACE).with_target("openraft", Level::ERROR);
    let subscriber = tracing_subscriber::registry().with(printer.with_writer(std::io::stderr)).with(filter);
    tracing::subscriber::with_default(subscriber, work)
}
