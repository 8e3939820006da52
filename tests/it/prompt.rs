//! What people type into the `node` example.

use crate::processes::{Process, Processes, node_command};
use crate::support::free_address;

#[test]
fn case_spaces_line_ends_and_blank_lines_make_no_difference() {
    let cluster = Processes::start(1, &[]);
    assert!(cluster[1].ask("\n\r\n  LoCk \t a  \r").starts_with("ok "));
    assert_eq!(cluster[1].ask("Check a\r"), "held");
    assert_eq!(cluster[1].ask("@other   lock a 0"), "@other timeout");
    assert_eq!(cluster[1].ask("UNLOCK a"), "ok");
}

#[test]
fn a_mistake_is_explained_and_the_node_goes_on() {
    let cluster = Processes::start(1, &[]);
    cluster[1].lock("a");
    let long = format!("lock {}", "n".repeat(2000));
    for (line, why) in [
        ("unlock b", "doesn't hold `b`"),
        ("lock a", "already holds `a`"),
        ("lock", "lock NAME [TIMEOUT_MS]"),
        ("lock b soon", "`soon` is not a whole number"),
        ("lock b -1", "`-1` is not a whole number"),
        ("dance", "no command `dance`"),
        (&long, "1024"),
    ] {
        let reply = cluster[1].ask(line);
        assert!(reply.starts_with("error ") && reply.contains(why), "{line}: {reply}");
    }
    assert!(cluster[1].ask(&format!("lock b {}", u64::MAX)).starts_with("ok "));
    assert_eq!(cluster[1].ask("check a"), "held");
}

#[test]
fn the_end_of_input_ends_a_wait_that_has_no_timeout() {
    let data = tempfile::tempdir().unwrap();
    let mut command = node_command();
    command.args(["--id", "1", "--listen", &free_address(), "--log", "off", "--data"]).arg(data.path());
    let mut node = Process::start(&mut command);
    node.lock("a");
    node.tell("@late lock a");
    assert!(node.finish().success());
    assert!(node.reply().starts_with("@late error "));
}

#[test]
fn a_node_that_cannot_start_says_why() {
    let data = tempfile::tempdir().unwrap();
    let flags = ["--id", "1", "--listen", &free_address(), "--peer", "1=127.0.0.1:1", "--data"];
    let output = node_command().args(flags).arg(data.path()).output().unwrap();
    assert!(!output.status.success() && output.stdout.is_empty());
    assert!(String::from_utf8_lossy(&output.stderr).contains("id 1 is used twice"));
}

#[test]
fn a_lock_is_found_and_revoked_the_lease_is_set_and_an_id_is_readmitted() {
    let cluster = Processes::start(2, &["--lease-ms", "3000"]);
    assert_eq!(cluster[2].ask("holder a"), "free");
    let token = cluster[1].ask("@import lock a").rsplit(' ').next().unwrap().to_owned();
    let holder = cluster[2].ask("holder a");
    assert!(
        holder.starts_with(&format!("held {token} `@import` in ")) && holder.ends_with("(node 1)"),
        "{holder}"
    );
    assert_eq!(["revoke a", "holder a", "lease 4000"].map(|line| cluster[2].ask(line)), ["ok", "free", "ok"]);
    assert_eq!(cluster[1].ask("@import check a"), "@import lost");
    assert!(cluster[1].ask("status").contains("the cluster's lease is `4s`"));
    assert!(cluster[1].ask("lease 1").contains("from 20 ms to an hour"));

    assert_eq!(cluster[1].ask("remove 2"), "ok");
    assert!(cluster[1].ask("add 2").contains("readmit it"));
    assert_eq!(cluster[1].ask("readmit 2"), "ok");
    assert!(!cluster[1].ask("add 2").contains("readmit it"));
}

#[test]
fn transactions_span_processes_and_their_mistakes_are_explained() {
    let cluster = Processes::start(2, &["--concurrency", "Optimistic"]);
    for (line, why) in
        [("commit", "no transaction"), ("get 1 a", "no transaction"), ("outcome 7", "not a transaction id")]
    {
        let reply = cluster[1].ask(line);
        assert!(reply.starts_with("error ") && reply.contains(why), "{line}: {reply}");
    }
    crate::support::until("it commits", || {
        assert_eq!(["abort", "BEGIN", "put 1 a 1", "put 2 b 2"].map(|line| cluster[1].ask(line)), ["ok"; 4]);
        assert!(
            ["begin", "put 9 a 1", "put 1 a"].iter().all(|line| cluster[1].ask(line).starts_with("error "))
        );
        cluster[1].ask("commit") == "committed"
    });
    let read = || ["begin", "get 1 a", "get 2 b", "get 2 a", "commit"].map(|line| cluster[2].ask(line));
    crate::support::until("the other node reads it", || {
        read() == ["ok", "ok 1", "ok 2", "none", "committed"]
    });
}

#[test]
fn groups_and_shards_span_processes_and_their_mistakes_are_explained() {
    let cluster = Processes::start(2, &["--lease-ms", "2000"]);
    assert_eq!([cluster[1].ask("enter web b"), cluster[2].ask("@x ENTER web c")], ["ok", "@x ok"]);
    assert_eq!([cluster[2].ask("enter web a"), cluster[1].ask("group web")], ["ok", "ok a b"]);
    assert_eq!(
        [cluster[1].ask("leave web"), cluster[2].ask("group web"), cluster[2].ask("group none")],
        ["ok", "ok a", "ok"]
    );

    assert_eq!(["shards part 3", "shards part 3"].map(|line| cluster[1].ask(line)), ["ok"; 2]);
    crate::support::until("it has them all", || cluster[1].ask("owned part").split(' ').count() == 4);
    assert!(cluster[1].ask("owned part").starts_with("ok 0:"));
    assert_eq!(cluster[2].ask("shards part 4"), "ok");
    crate::support::until("it is told", || {
        cluster[2].ask("owned part").contains("3 shards on node 1, and 4 here")
    });
    for (line, why) in [
        ("leave web", "not in `web`"),
        ("owned other", "no part in `other`"),
        ("shards other 0", "from 1 to 8192"),
        ("shards other many", "not a number"),
        ("shards part 4", "has 3 shards"),
        ("enter web", "enter GROUP VALUE"),
    ] {
        let reply = cluster[1].ask(line);
        assert!(reply.starts_with("error ") && reply.contains(why), "{line}: {reply}");
    }
}
