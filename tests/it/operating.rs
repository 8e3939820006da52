//! Operating through the library alone. The command's own tests follow the manual's procedures.

use std::path::Path;
use std::time::Duration;

use entente::{Builder, Node, Operations};

use crate::support::{free_address, over_tcp, together};

/// Starts three nodes, each on its own directory within `data`.
fn start(data: &Path, addresses: &[String; 3], configure: impl Fn(Builder) -> Builder) -> [Node; 3] {
    let builder = |id: u64| over_tcp(id, addresses).data_dir(data.join(id.to_string()));
    let nodes = [1, 2, 3].map(|id| configure(builder(id)).start().unwrap());
    together(&nodes);
    nodes
}

#[test]
fn a_cluster_whose_majority_was_wiped_goes_on_above_the_token_floor() {
    let (data, addresses) = (tempfile::tempdir().unwrap(), [(); 3].map(|()| free_address()));
    let nodes = start(data.path(), &addresses, |it| it);
    // The survivor misses the newest view.
    nodes[0].shutdown();
    together(&nodes[1..]);
    let seen = nodes[1].lock("ledger").unwrap().token();
    nodes.iter().for_each(Node::shutdown);
    ["2", "3"].iter().for_each(|lost| std::fs::remove_dir_all(data.path().join(lost)).unwrap());

    let nodes = start(data.path(), &addresses, |it| it.token_floor(seen.get()));
    assert!(nodes[0].lock("ledger").unwrap().token() > seen);
}

#[test]
fn voters_that_have_lost_only_their_views_logs_found_a_cluster_with_the_stores_kept() {
    let (data, addresses) = (tempfile::tempdir().unwrap(), [(); 3].map(|()| free_address()));
    let nodes = start(data.path(), &addresses, |it| it);
    nodes[0].transact(|txn| (1..=2).try_for_each(|id| txn.on(id).put("kept", "key", "value"))).unwrap();
    let seen = nodes[1].lock("ledger").unwrap().token();
    nodes.iter().for_each(Node::shutdown);
    for file in data.path().read_dir().unwrap().flat_map(|node| node.unwrap().path().read_dir().unwrap()) {
        let file = file.unwrap();
        if file.file_name().to_string_lossy().starts_with("log-views.") {
            std::fs::remove_file(file.path()).unwrap();
        }
    }

    let nodes = start(data.path(), &addresses, |it| it.lease(Duration::from_secs(2)).token_floor(seen.get()));
    assert!(nodes[0].lock("ledger").unwrap().token() > seen);
    assert_eq!(nodes[0].transact(|txn| txn.on(2).get("kept", "key")).unwrap().unwrap(), b"value");
}

#[cfg(feature = "postgres")]
#[test]
fn the_example_service_starts_while_its_own_name_does_not_resolve() {
    use std::io::{BufRead, BufReader};
    use std::process::Stdio;

    let (data, port) = (tempfile::tempdir().unwrap(), free_address().replace("127.0.0.1", ""));
    let mut command = crate::processes::example("service");
    // The name is too long for DNS, so it fails with no query sent.
    command.arg("copy").env("ID", "1").env("COPIES", format!("{}.app{port}", "x".repeat(64)));
    command.env("DATA_DIR", data.path()).env("DATABASE", format!("host={}", data.path().display()));
    let mut copy = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let first = BufReader::new(copy.stderr.take().unwrap()).lines().next();
    copy.kill().and_then(|()| copy.wait()).unwrap();
    // It has won the job, and gives it up only since there is no database.
    let first = first.unwrap().unwrap();
    assert!(first.starts_with("resigning: "), "{first}");
}
