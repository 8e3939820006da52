//! What each command prints, and how it fails.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use entente::{Node, Operations, Tcp};
use serde_json::json;

use crate::support::{Cluster, Ran, Running, entente, free_address, http, until};

/// A name that tries to pass for a row, to clear the screen, and to leave a label of Graphviz.
const FORGED: &str = "a\n\x1b[2J\u{9b}\t\"]; x -> y \\";

fn is_plain(text: &str) -> bool {
    !text.contains(|c: char| c.is_control() && c != '\n')
}

#[test]
fn status_tells_a_healthy_cluster_from_a_degraded_one_and_a_dead_one() {
    let mut cluster = Cluster::start(3, &[]);
    let worker = Tcp::listen(free_address()).peer(1, &cluster.addresses[0]);
    let worker = Node::builder(9).tcp(worker).join().process_name(FORGED).start().unwrap();
    until("the worker is listed", || cluster.run("status").out.contains("no vote  yes"));
    let table = cluster.run("status").out;
    assert!(is_plain(&table) && table.lines().count() == 7 && table.contains("leader"), "{table}");
    assert_eq!(cluster.run("members --json").json()["non_voters"], json!([9]));
    worker.shutdown();

    cluster.nodes.remove(&1);
    until("it is degraded", || cluster.run("status").code == 5);
    until("only node 1 is silent", || cluster.run("status --json").json()["silent"] == json!([1]));
    cluster.nodes.remove(&2);
    until("it is unavailable", || cluster.run("status").code == 3);
    assert!(cluster.run("status").out.contains("node 3 has no majority of nodes 1, 2, 3"));
    let unread = std::io::pipe().unwrap().1;
    assert_eq!(cluster.command(&["status"]).stdout(unread).status().unwrap().code(), Some(3));
    cluster.run("locks --timeout 500ms").fails(3, "no majority");
}

#[test]
fn locks_are_listed_drawn_and_revoked_and_their_names_stay_text() {
    let cluster = Cluster::start(1, &["--lease", "5s"]);
    let client = |name| Node::client(Tcp::connect(&cluster.addresses)).process_name(name).start().unwrap();
    let (first, second) = (client("first"), client(FORGED));
    let (import, report) = (first.owner().named("import"), second.owner().named(FORGED));
    let (stuck, _held) = (import.lock("jobs/a").unwrap(), report.lock(FORGED).unwrap());
    first.lock("jobs/cached").unwrap().release();
    let waiter = thread::spawn(move || report.lock("jobs/a").unwrap());
    let last = first.owner().named("mail");
    thread::spawn(move || drop(last.lock(FORGED)));
    until("both wait", || cluster.run("locks").out.matches("waits").count() == 2);

    let table = cluster.run("locks").ok();
    assert!(
        is_plain(&table) && table.lines().count() == 5 && table.contains(&stuck.token().to_string()),
        "{table}"
    );
    let listed = cluster.run("locks --json");
    assert!(is_plain(&listed.out) && listed.json()[0]["name"] == FORGED, "{listed:?}");
    let jobs = cluster.run("locks jobs/ --json").json();
    let [job] = &jobs.as_array().unwrap()[..] else { panic!("{jobs}") };
    let (holder, token) = (&job["holders"][0], stuck.token().to_string());
    assert!(
        holder["owner_name"] == "import" && holder["process"] == "first" && holder["token"] == token,
        "{job}"
    );

    let tree = cluster.run("locks --graph").ok();
    let starts = [
        "`import` in first",
        "  holds `jobs/a`",
        "    awaited for",
        "      holds `a\\n",
        "        awaited for",
    ];
    assert!(
        tree.lines().count() == 5 && tree.lines().zip(starts).all(|(line, it)| line.starts_with(it)),
        "{tree}"
    );
    let dot = cluster.run("locks --graph=DOT").ok();
    let bare = dot.replace("\\\\", "").replace("\\\"", "");
    assert!(is_plain(&dot) && bare.lines().all(|line| [0, 2].contains(&line.matches('"').count())), "{dot}");
    assert_eq!(bare.split('"').step_by(2).map(|it| it.matches("->").count()).sum::<usize>(), 4, "{dot}");

    cluster.run("revoke jobs/cached").fails(4, "nobody holds the lock `jobs/cached`");
    cluster.run(&format!("revoke jobs/a --token {}", stuck.token().get() + 1)).fails(4, "with token");
    assert!(stuck.is_valid());
    assert!(
        cluster.run("revoke jobs/a").ok().starts_with(&format!("revoked token {token} of `import` in first"))
    );
    assert!(!stuck.is_valid() && waiter.join().unwrap().token() > stuck.token());
}

#[test]
fn keys_are_written_read_listed_and_watched() {
    let cluster = Cluster::start(1, &[]);
    cluster.run("put flags dark -1").ok();
    let revision = cluster.run("get flags dark --json").json()["revision"].take();
    let watch =
        ["watch", "flags", "--prefix", "d", "--after", revision.as_str().unwrap(), "--count", "3", "--json"];
    let mut watch = Running::start(cluster.command(&watch).stderr(Stdio::null()));

    Ran::fed(&mut cluster.command(&["put", "flags", "data"]), b"\xff\x1b\r\n").ok();
    assert_eq!(cluster.command(&["get", "flags", "data"]).output().unwrap().stdout, b"\xff\x1b\r\n");
    assert_eq!(cluster.run("get flags 64617461 --hex").ok(), "ff1b0d0a\n");
    assert_eq!(cluster.run("get flags").ok(), "KEY   VALUE\ndark  -1\ndata  \\xff\\u{1b}\\r\\n\n");
    assert_eq!(
        cluster.run("get flags --limit 1 --json").json()["rows"],
        json!([{ "key": "dark", "value": "-1" }])
    );
    cluster.run("put flags other x --ttl 1ms").ok();
    until("it expires", || cluster.run("get flags other").code == 4);
    cluster.run("delete flags dark").ok();
    cluster.run("get flags dark").fails(4, "`flags` has no key `dark`");
    cluster.run("put flags zz x --hex").fails(2, "not hexadecimal");
    Ran::fed(&mut cluster.command(&["put", "flags", "big"]), &vec![b'x'; 9 << 20]).fails(1, "too large");
    cluster.run("put flags dusk on").ok();

    let writes = [json!({ "hex": "ff1b0d0a" }), json!(null), json!("on")];
    for value in writes {
        assert_eq!(
            serde_json::from_str::<serde_json::Value>(&watch.line()).unwrap()["writes"][0]["value"],
            value
        );
    }
    assert_eq!(watch.code(), Some(0));
}

#[test]
fn settings_are_shown_changed_and_refused_with_the_reason() {
    let cluster = Cluster::start(1, &["--election", "Ring", "--lock-cache", "off", "--lease", "2 S"]);
    let shown = cluster.run("settings").ok();
    assert!(
        shown.contains("election         ring\n") && shown.ends_with("lock-cache       off\n"),
        "{shown}"
    );
    cluster.run("settings set").fails(2, "say what to set");
    cluster.run("settings set --lease 1ms").fails(1, "from 20 ms to an hour");
    assert_eq!(cluster.run("settings set --lease 3").code, 2);

    let client = cluster.client();
    let guard = client.lock("x").unwrap();
    cluster.run("settings set --mutex lamport").fails(1, "clients have sessions");
    client.shutdown();
    let changed = cluster
        .run("settings set --mutex Ricart_Agrawala --deadlock-victim LEAST-WORK --preempt on --json")
        .json();
    assert!(
        changed["mutex"] == "ricart-agrawala" && changed["preempt"] == true && !guard.is_valid(),
        "{changed}"
    );
    cluster.run("lock x -- true").fails(125, "unsupported by the ricart-agrawala algorithm");
    assert_eq!(cluster.run("locks --json").json(), json!([]));
    cluster.run(&format!("backup {}", cluster.path("backup").display())).ok();
    let _socket = std::os::unix::net::UnixListener::bind(cluster.path("socket")).unwrap();
    cluster.run(&format!("backup {}", cluster.path("socket").display())).fails(1, "not a regular file");
}

/// Passes connections on until the dialler has sent some word. After that it passes on nothing.
struct Relay {
    address: String,
}

impl Relay {
    fn to(target: &str, word: &'static [u8]) -> Self {
        let (listener, target) = (TcpListener::bind("127.0.0.1:0").unwrap(), target.to_owned());
        let (address, is_cut) =
            (listener.local_addr().unwrap().to_string(), Arc::new(AtomicBool::new(false)));
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let Ok(far) = TcpStream::connect(&target) else { return };
                for (mut from, mut to) in [(&near, &far), (&far, &near)]
                    .map(|(a, b)| (a.try_clone().unwrap(), b.try_clone().unwrap()))
                {
                    let (is_cut, mut buffer) = (is_cut.clone(), vec![0; 1 << 16]);
                    thread::spawn(move || {
                        while let Ok(count @ 1..) = from.read(&mut buffer) {
                            let has_word = buffer[..count].windows(word.len()).any(|it| it == word);
                            if !is_cut.fetch_or(has_word, Ordering::SeqCst) {
                                drop(to.write_all(&buffer[..count]));
                            }
                        }
                    });
                }
            }
        });
        Self { address }
    }
}

/// A worker with a disk and no copy logs its own decisions, so its branch waits for it while it is out of reach.
#[test]
fn a_transaction_in_doubt_is_listed_and_can_be_forced() {
    let cluster = Cluster::start(1, &[]);
    assert_eq!(cluster.run("transactions --json").json(), json!([]));
    // The worker is cut off just as the voter's vote is on its way to it.
    let relay = Relay::to(&cluster.addresses[0], b"doubtful");
    let tcp = Tcp::listen("127.0.0.1:0").advertise(free_address()).peer(1, &relay.address);
    let worker = Node::builder(9).tcp(tcp).join().data_dir(cluster.path(9)).start().unwrap();
    until("the worker has joined", || worker.is_ready());
    worker.transact(|txn| txn.on(1).put("t", "warm", "")).unwrap();
    let mut txn = worker.begin();
    txn.on(9).put("t", "k", "v").and(txn.on(1).put("t", "doubtful", "v")).unwrap();
    let id = txn.id().to_string();
    assert!(txn.commit().is_err());

    until("it is in doubt", || cluster.run("transactions").out.contains("doesn't answer"));
    let listed = cluster.run("transactions --json");
    assert!(listed.code == 5 && listed.json()[0]["id"] == id && listed.json()[0]["node"] == 1, "{listed:?}");
    assert_eq!(cluster.run("status").code, 5);
    cluster.run(&format!("transactions forget 1 {id}")).fails(1, &id);
    cluster.run(&format!("transactions force 1 {id} abort")).ok();
    until("none is in doubt", || cluster.run("transactions").code == 0);
}

#[test]
fn a_voter_has_its_endpoints_from_the_start_even_if_its_own_name_does_not_resolve() {
    let (mut cluster, port) = (Cluster::new(2, &[]), free_address());
    let mut first = entente(&["serve", "--listen", &cluster.addresses[0], "--http", &port]);
    // The name is too long for DNS, so it fails with no query sent.
    let peers = format!("1={}.voters:7001,2={}", "x".repeat(64), cluster.addresses[1]);
    first.env("ENTENTE_PEERS", peers).env("ENTENTE_DATA", cluster.path(1)).stderr(Stdio::null());
    cluster.nodes.insert(1, Running::start(&mut first));
    until("it is live", || http(&port, "/live").is_some_and(|(code, _)| code == 200));
    assert!(http(&port, "/ready").is_some_and(|(code, why)| code == 503 && why.contains("no majority")));
    let (_, metrics) = http(&port, "/metrics").unwrap();
    for line in
        ["# HELP entente_leased ", "\nentente_leased 0\n", "\nentente_sessions 0\n", "seconds_count 0\n"]
    {
        assert!(metrics.contains(line), "{line:?} is not in {metrics}");
    }

    cluster.serve(2);
    until("it is ready", || http(&port, "/ready").is_some_and(|(code, _)| code == 200));
    assert!(http(&port, "/metrics").unwrap().1.contains("\nentente_leased 1\n"));
    assert_eq!(http(&port, "/other").unwrap().0, 404);

    // Neither a request of any length nor idle connections keep a probe from its answer.
    let connect = || TcpStream::connect(&port).unwrap();
    drop(connect().write_all(b"GET /live HTTP/1.1\r\nContent-Length: 9000000000000000\r\n\r\n"));
    assert!(connect().write_all(&vec![b'A'; 64 << 20]).is_err());
    let _idle = Vec::from_iter((0..100).map(|_| connect()));
    assert_eq!(http(&port, "/live").unwrap().0, 200);
    cluster.stop(1);
}

#[test]
fn a_cluster_that_is_not_there_gets_one_line() {
    let at = |address: &str, more: &[&str]| {
        Ran::of(entente(&["locks", "--timeout", "1s", "-c", address]).args(more))
    };
    let nobody = free_address();
    at(&nobody, &[]).fails(3, &format!("can't reach the cluster: at {nobody}"));
    at("127.0.0.1", &[]).fails(1, "write HOST:PORT");
    at("127.0.0.1:70001", &[]).fails(1, "write HOST:PORT");
    at(&nobody, &["--tls-ca", "ca.crt"]).fails(2, "TLS needs all of");
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    at(&mute.local_addr().unwrap().to_string(), &[]).fails(3, "can't reach the cluster");

    let cluster = Cluster::start(1, &[]);
    at(&cluster.addresses[0], &["--cluster", "other"]).fails(3, "is in cluster \"other\"");
    Ran::of(
        cluster.command(&["locks"]).env("ENTENTE_CONNECT", format!(" {nobody}, {} ,", cluster.addresses[0])),
    )
    .ok();
    let mut second = entente(&["serve", "--listen", &cluster.addresses[0], "--data"]);
    Ran::of(second.arg(cluster.path("second"))).fails(1, "could not listen on");
    for command in ["inspect", "recover"] {
        Ran::of(entente(&[command]).arg(cluster.path("mistyped"))).fails(1, "mistyped");
        Ran::of(entente(&[command]).arg(cluster.directory.path()))
            .fails(1, "no node has stored anything there");
    }
    assert!(!cluster.path("mistyped").exists());
}
