//! Three members of ZooKeeper with its default settings, and Curator's `InterProcessMutex`.
//!
//! Curator runs in a JVM of its own, `Gateway.java`, which each call reaches over loopback. That adds a bare round trip
//! to calls that take a synced write on a majority.

use std::fmt::Write as _;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use rustix::process::Signal;

use super::{Session, Spec, System, Verdict};
use crate::contest::Pace;
use crate::deployment::{Deployment, Server};
use crate::load::{Plan, Until};
use crate::process::{Missing, Process, connect, find, free_ports, scratch};
use crate::worker::Task;

pub(crate) const NAME: &str = "ZooKeeper";

/// The class path, as Debian lays it out.
fn class_path() -> Result<String> {
    let jars = [("zookeeper", "zookeeper"), ("slf4j-nop", "libslf4j-java"), ("guava", "libguava-java")];
    let curator =
        ["curator-client", "curator-framework", "curator-recipes"].map(|it| (it, "libcurator-recipes-java"));
    let jar = |(what, package)| {
        let path = format!("/usr/share/java/{what}.jar");
        if Path::new(&path).is_file() { Ok(path) } else { Err(Missing::package(what, package)) }
    };
    Ok(jars.into_iter().chain(curator).map(jar).collect::<Result<Vec<_>, _>>()?.join(":"))
}

pub(crate) fn deploy(pace: &Pace) -> Result<Deployment> {
    let (java, class_path) =
        (find("javac", "default-jdk-headless", &[])?.with_file_name("java"), class_path()?);
    let (directory, ports, mut servers) = (scratch()?, free_ports(12)?, Vec::new());
    let [clients, quorum, election, gateways] = ports.as_chunks::<3>().0 else {
        unreachable!("there are twelve")
    };
    let mut start = |arguments: &[&str], port: u16| {
        let mut command = Command::new(&java);
        command.current_dir(&directory).args(["-cp", &class_path]).args(arguments);
        let process =
            Process::serve(&mut command, Signal::KILL, &directory.path().join(format!("{port}.log")), port)?;
        servers.push(Server { process, port, command });
        anyhow::Ok(())
    };
    for (id, port) in (1..).zip(clients) {
        // The first three are the settings of the sample configuration.
        let mut settings = format!(
            "tickTime=2000\ninitLimit=10\nsyncLimit=5\ndataDir=./{id}\nclientPort={port}\n\
             clientPortAddress=127.0.0.1\nadmin.enableServer=false\n"
        );
        for (other, (quorum, election)) in (1..).zip(quorum.iter().zip(election)) {
            writeln!(settings, "server.{other}=127.0.0.1:{quorum}:{election}")?;
        }
        let data = directory.path().join(format!("{id}"));
        fs::create_dir(&data)?;
        fs::write(data.join("myid"), format!("{id}"))?;
        fs::write(data.join("zoo.cfg"), settings)?;
        start(&["org.apache.zookeeper.server.quorum.QuorumPeerMain", &format!("./{id}/zoo.cfg")], *port)?;
    }
    fs::write(directory.path().join("Gateway.java"), include_str!("Gateway.java"))?;
    let routes = Vec::from_iter(gateways.iter().zip(clients).map(|(from, to)| format!("{from}:{to}")));
    start(&["Gateway.java", &routes.join(",")], gateways[2])?;

    let deployment = Deployment::new(NAME, directory, servers, gateways.map(Spec::ZooKeeper))?;
    // The JVMs need some ten thousand calls to compile what is hot.
    let warm_up = Plan { until: Until::Time(25 * pace.slice), stride: 1 };
    deployment.run(&Task::NewNames, &[16, 16, 16], warm_up).map(|_| deployment)
}

pub(super) struct Curator(pub(super) u16);

impl System for Curator {
    fn session(&self) -> Result<Box<dyn Session>> {
        Ok(Box::new(Client(BufReader::new(connect(self.0)?))))
    }
}

struct Client(BufReader<TcpStream>);

impl Client {
    fn call(&mut self, line: &str) -> Result<()> {
        self.0.get_mut().write_all(format!("{line}\n").as_bytes())?;
        let mut answer = String::new();
        self.0.read_line(&mut answer)?;
        ensure!(answer == "ok\n", "Curator said {answer:?}");
        Ok(())
    }
}

impl Session for Client {
    fn lock(&mut self, name: &str) -> Result<Verdict> {
        self.call(name).map(|()| Verdict::Granted(None))
    }

    fn unlock(&mut self) -> Result<()> {
        self.call("")
    }
}
