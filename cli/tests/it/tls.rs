//! Who may do what under TLS.

use std::fs;
use std::path::Path;
use std::process::Command;

use nix::sys::signal::Signal;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, ExtendedKeyUsagePurpose, IsCa, KeyPair};

use crate::support::{Cluster, Ran, Running, until};

/// Makes an authority in `directory`, and the certificates of node 1, a client and an operator.
fn issue(directory: &Path) {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(rcgen::DnType::CommonName, directory.display().to_string());
    let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    fs::create_dir_all(directory)
        .and_then(|()| fs::write(directory.join("ca.crt"), authority.pem()))
        .unwrap();
    for name in ["node-1", "client", "operator"] {
        let (mut params, key) =
            (CertificateParams::new([format!("{name}.entente")]).unwrap(), KeyPair::generate().unwrap());
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        params.extended_key_usages.extend((name == "node-1").then_some(ExtendedKeyUsagePurpose::ServerAuth));
        fs::write(directory.join(format!("{name}.crt")), params.signed_by(&key, &authority).unwrap().pem())
            .unwrap();
        fs::write(directory.join(format!("{name}.key")), key.serialize_pem()).unwrap();
    }
}

fn showing<'a>(command: &'a mut Command, directory: &Path, name: &str) -> &'a mut Command {
    let files = [("CA", "ca.crt".into()), ("CERT", format!("{name}.crt")), ("KEY", format!("{name}.key"))];
    command.envs(files.map(|(variable, file)| (format!("ENTENTE_TLS_{variable}"), directory.join(file))))
}

#[test]
fn an_operator_may_do_all_a_client_may_look_and_a_stranger_gets_one_line() {
    let mut cluster = Cluster::new(1, &[]);
    let (ours, theirs, backup) = (cluster.path("ours"), cluster.path("theirs"), cluster.path("backup"));
    [&ours, &theirs].into_iter().for_each(|directory| issue(directory));
    cluster.nodes.insert(1, Running::start(showing(&mut cluster.serve_command(1), &ours, "node-1")));
    let run = |directory: &Path, name: &str, arguments: &str| {
        Ran::of(showing(&mut cluster.command(&Vec::from_iter(arguments.split(' '))), directory, name))
    };
    until("it is healthy", || run(&ours, "operator", "status").code == 0);

    for (name, may_operate) in [("client", false), ("operator", true)] {
        for allowed in ["status", "locks", "settings", "put t k v", "lock x -- true", "transactions"] {
            run(&ours, name, allowed).ok();
        }
        let backup = format!("backup {}", backup.display());
        for (reserved, code) in
            [("settings set --lease 2s", 0), ("members readmit 7", 0), (&backup, 0), ("revoke x", 4)]
        {
            let ran = run(&ours, name, reserved);
            if may_operate {
                assert_eq!(ran.code, code, "{ran:?}")
            } else {
                ran.fails(1, "only a member or an operator")
            }
        }
    }
    run(&theirs, "operator", "status --timeout 1s").fails(3, "UnknownIssuer");
    run(&ours, "node-1", "status").fails(1, "the certificate is not that of a client");
    run(&ours, "absent", "status").fails(1, "absent.crt");
    cluster.run("status --timeout 1s").fails(3, "TLS");

    // The voter takes up a new authority with no restart.
    issue(&ours);
    cluster.nodes[&1].signal(Signal::SIGHUP);
    until("the new certificates work", || run(&ours, "operator", "status").code == 0);
}
