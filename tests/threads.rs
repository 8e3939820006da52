//! A node's threads stay few. They are counted for the whole process, so this test has one to itself.

#![cfg(all(target_os = "linux", not(entente_loom)))]

use std::time::Duration;

use entente::{Node, Operations, block_on};

fn threads() -> usize {
    std::fs::read_dir("/proc/self/task").unwrap().count()
}

#[test]
fn commits_that_wait_for_a_store_with_no_majority_take_no_thread_each() {
    let directory = tempfile::tempdir().unwrap();
    let cluster = Node::local_cluster_with(5, move |builder| {
        let data = directory.path().join(builder.id().to_string());
        builder.data_dir(data).replica(|replica| replica.timeout(Duration::from_secs(2)))
    })
    .unwrap();
    let write = |key: u32| {
        let mut txn = cluster[0].begin();
        [1, 2].into_iter().for_each(|at| txn.on(at).put("t", key.to_be_bytes(), "v").unwrap());
        txn.commit_async()
    };
    while block_on(write(0)).is_err() {}
    (3..=5).for_each(|id| cluster.node(id).shutdown());

    let before = threads();
    let commits: Vec<_> = (1..=500).map(write).collect();
    let mut most = before;
    for commit in commits {
        assert!(block_on(commit).is_err());
        most = most.max(threads());
    }
    // Each of the two nodes may start its thread for tasks, its thread for timers and a few for its store.
    assert!(most <= before + 16, "{before} threads became {most}");
}
