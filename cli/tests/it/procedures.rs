//! Each procedure of `docs/operating.md`, under load.

use std::fs;

use serde_json::json;

use crate::load::{Load, Told};
use crate::support::{Cluster, Ran, Running, entente, free_address, until};

/// No hiccup of a busy machine outlasts it.
const STEADY: &[&str] = &["--lease", "3s"];

fn offline(command: &str, paths: &[&std::path::Path]) -> std::process::Command {
    let mut command = entente(&[command]);
    command.args(paths);
    command
}

/// Starts two nodes on empty directories beside the only voter, and gives them votes.
fn grow_to_three(cluster: &mut Cluster, others: [u64; 2]) {
    for id in others {
        cluster.serve(id);
        cluster.run(&format!("members add {id}")).ok();
    }
    cluster.await_health();
    assert_eq!(cluster.run("members --json").json()["voters"], json!([1, 2, 3]));
}

/// The others must have all that they need to go on without this voter.
fn go_on_without(cluster: &mut Cluster, id: u64, load: Load) -> Told {
    cluster.nodes.remove(&id);
    load.await_progress();
    let told = load.stop();
    told.check(cluster);
    told
}

#[test]
fn changing_the_lease_both_ways() {
    let mut cluster = Cluster::start(3, STEADY);
    let load = Load::start(&cluster, Told::default());
    let kept = cluster.client().lock("kept").unwrap();
    for (lease, seconds) in [("5s", 5.0), ("2500ms", 2.5)] {
        let settings = cluster.run(&format!("settings set --lease {lease} --json")).json();
        assert_eq!((&settings["lease_seconds"], &settings["changing"]), (&json!(seconds), &json!(false)));
        load.await_progress();
        assert!(kept.is_valid() && kept.remaining().as_secs_f64() <= seconds);
    }
    assert_eq!(load.told().mishaps, 0);

    // The voters' own flags still say three seconds.
    cluster.stop(2);
    cluster.serve(2);
    cluster.await_health();
    assert!(cluster.log(2).contains("the cluster's lease is `2.5s`, in place of this node's `3s`"));
    go_on_without(&mut cluster, 1, load);
}

#[test]
fn three_voters_to_one_and_back_to_three() {
    let mut cluster = Cluster::start(3, &[]);
    let (load, mut old) = (Load::start(&cluster, Told::default()), None);
    for id in [3, 2] {
        cluster.run(&format!("members remove {id}")).ok();
        assert_eq!(cluster.nodes.get_mut(&id).unwrap().code(), Some(1));
        old = Some(cluster.replace_disk(id));
        load.await_progress();
    }
    assert_eq!(
        cluster.run("members").ok(),
        "voters          1\nwithout a vote  none\nremoved         2, 3\n"
    );
    cluster.run("members add 2").fails(1, "readmit it");

    [2, 3].into_iter().for_each(|id| drop(cluster.run(&format!("members readmit {id}")).ok()));
    let mut on_its_old_disk = entente(&["serve", "--id", "2", "--join", "--listen", &cluster.addresses[1]]);
    on_its_old_disk.args(["--peer", &format!("1={}", cluster.addresses[0]), "--data"]).arg(old.unwrap());
    Ran::of(&mut on_its_old_disk).fails(1, "has been removed");
    grow_to_three(&mut cluster, [2, 3]);
    go_on_without(&mut cluster, 1, load);
}

#[test]
fn replacing_a_voter_and_moving_another() {
    let mut cluster = Cluster::start(3, &[]);
    let load = Load::start(&cluster, Told::default());
    cluster.nodes.remove(&1);
    cluster.addresses.push(free_address());
    cluster.nodes.insert(4, Running::start(cluster.serve_command(4).arg("--join")));
    until("node 4 takes the place of node 1", || cluster.run("members replace 1 4").code == 0);

    cluster.stop(2);
    cluster.addresses[1] = free_address();
    cluster.serve(2);
    until("its address is set", || {
        cluster.run(&format!("members address 2 {}", cluster.addresses[1])).code == 0
    });
    cluster.await_health();
    go_on_without(&mut cluster, 3, load);
}

#[test]
fn all_addresses_change_at_once() {
    let mut cluster = Cluster::start(3, &[]);
    let load = Load::start(&cluster, Told::default());
    for (id, address) in (1..).zip(&cluster.addresses) {
        cluster.run(&format!("members address {id} {address}")).ok();
    }
    load.await_progress();
    cluster.nodes.clear();
    let told = load.stop();

    cluster.addresses.fill_with(free_address);
    (1..=3).for_each(|id| cluster.serve(id));
    cluster.await_health();
    // A client that is given one voter must find the others too, though the stored addresses are all wrong.
    let one = ["status", "--connect", &cluster.addresses[0]];
    until("a client finds every voter", || Ran::of(&mut entente(&one)).code == 0);
    let load = Load::start(&cluster, told);
    go_on_without(&mut cluster, 1, load);
}

#[test]
fn a_majority_loses_its_disks() {
    let mut cluster = Cluster::start(3, &[]);
    let load = Load::start(&cluster, Told::default());
    // The survivor misses the newest views, tokens and commits.
    let survives = load.told().written;
    until("node 2 has those", || {
        let revision = Ran::of(offline("inspect", &[&cluster.path(2)]).arg("--json"));
        revision.code == 0 && revision.json()["replica"]["rows"].as_u64() > Some(survives.len() as u64)
    });
    cluster.nodes.remove(&2);
    for _ in 0..2 {
        load.await_progress();
        cluster.stop(3);
        cluster.serve(3);
    }
    load.await_progress();
    let lost_disk = [1, 3].map(|id| cluster.replace_disk(id));
    let told = Told { written: survives, ..load.stop() };

    cluster.serve(2);
    let status = cluster.run("status");
    assert!(status.code == 3 && status.out.contains("node 2 has no majority"), "{status:?}");
    let recover = || offline("recover", &[&cluster.path(2)]);
    Ran::fed(&mut recover(), b"yes\n").fails(1, "in use");
    cluster.stop(2);
    let (recover, inspect) =
        (|| offline("recover", &[&cluster.path(2)]), || offline("inspect", &[&cluster.path(2)]));
    let before = Ran::of(&mut inspect()).ok();
    let declined = Ran::fed(&mut recover(), b"no\n");
    declined.fails(1, "nothing was changed");
    assert!(declined.err.contains("These are lost:\n- any commit after revision"), "{declined:?}");
    assert_eq!(Ran::of(&mut inspect()).ok(), before);
    Ran::fed(&mut recover(), b"YES\r\n").ok();

    cluster.serve(2);
    cluster.await_health();
    told.check(&cluster);
    let load = Load::start(&cluster, told);

    // A disk that was given up for lost turns up again.
    fs::rename(&lost_disk[0], cluster.path(1)).unwrap();
    cluster.serve(1);
    until("it is refused", || cluster.log(2).contains("but the storage of node 1 to cluster"));
    cluster.replace_disk(1);
    grow_to_three(&mut cluster, [1, 3]);
    go_on_without(&mut cluster, 2, load);
}

#[test]
fn a_backup_is_restored() {
    let mut cluster = Cluster::start(3, &[]);
    let (load, file) = (Load::start(&cluster, Told::default()), cluster.path("backup"));
    let backed_up = load.told().written;
    let saved = cluster.run(&format!("backup {} --json", file.display())).json();
    assert_eq!(Ran::of(offline("inspect", &[&file]).arg("--json")).json(), saved);
    cluster.stop(3);
    load.await_progress();
    Ran::of(&mut offline("restore", &[&file, &cluster.path(3)])).fails(1, "restore into an empty directory");
    (1..=3).for_each(|id| drop(cluster.replace_disk(id)));
    let told = Told { written: backed_up, ..load.stop() };

    let (bytes, cut) = (fs::read(&file).unwrap(), cluster.path("cut"));
    fs::write(&cut, &bytes[..bytes.len() - 1]).unwrap();
    Ran::of(&mut offline("restore", &[&cut, &cluster.path(1)])).fails(1, "cut short");
    Ran::of(&mut offline("restore", &[&file, &cluster.path(1)])).ok();
    cluster.flags = vec!["--lease=1500ms".into()];
    cluster.serve(1);
    cluster.await_health();
    assert_eq!(cluster.run("settings --json").json()["lease_seconds"], 1.5);
    told.check(&cluster);
    let load = Load::start(&cluster, told);
    grow_to_three(&mut cluster, [2, 3]);
    go_on_without(&mut cluster, 1, load);
}

#[test]
fn a_voter_loses_its_disk_and_all_are_restarted_in_turn() {
    let mut cluster = Cluster::start(3, &[]);
    let load = Load::start(&cluster, Told::default());
    cluster.replace_disk(1);
    cluster.serve(1);
    for id in [2, 3] {
        cluster.await_health();
        cluster.stop(id);
        cluster.serve(id);
    }
    cluster.await_health();
    go_on_without(&mut cluster, 2, load);
}
