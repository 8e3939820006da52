//! Three members of hiqlite that sync each commit. Each is the program in `benches/hiqlite`, which has its own callers.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};

use super::{Question, Spec, System};
use crate::deployment::Deployment;
use crate::load::{Plan, Tally, Until, now};
use crate::process::{Missing, Process, free_ports, scratch};

pub(crate) const NAME: &str = "hiqlite";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Member {
    program: PathBuf,
    arguments: Vec<String>,
}

pub(crate) fn deploy() -> Result<Deployment> {
    let program = Path::new(env!("CARGO_MANIFEST_DIR")).join("hiqlite/target/release/hiqlite-member");
    let remedy = "build it with `cargo build --release --manifest-path benches/hiqlite/Cargo.toml`".into();
    ensure!(program.is_file(), Missing { what: NAME, remedy });
    let (directory, ports) = (scratch()?, free_ports(6)?);
    let specs = [1, 2, 3].map(|id| {
        let own = [format!("{id}"), directory.path().join(format!("{id}")).display().to_string()];
        let arguments = own.into_iter().chain(ports.chunks(2).map(|it| format!("{}:{}", it[0], it[1])));
        Spec::Hiqlite(Member { program: program.clone(), arguments: arguments.collect() })
    });
    let deployment = Deployment::new(NAME, directory, Vec::new(), specs)?;
    deployment.workers.borrow_mut().iter_mut().try_for_each(|worker| worker.ask(Question::Keys).map(drop))?;
    Ok(deployment)
}

pub(super) struct Running(RefCell<Process>);

impl Member {
    pub(super) fn start(self) -> Result<Running> {
        let mut command = Command::new(self.program);
        command.args(self.arguments).env("NO_PROXY", "*").stdin(Stdio::piped()).stdout(Stdio::piped());
        Ok(Running(Process::start(&mut command, Signal::KILL)?.into()))
    }
}

impl Running {
    fn order(&self, order: &str) -> Result<String> {
        let (child, mut answer) = (&mut self.0.borrow_mut().child, String::new());
        writeln!(child.stdin.as_mut().context("it is piped")?, "{order}")?;
        let length = BufReader::new(child.stdout.as_mut().context("it is piped")?).read_line(&mut answer)?;
        ensure!(length > 0, "hiqlite has stopped");
        Ok(answer)
    }
}

impl System for Running {
    /// Its callers are tasks that put.
    fn multiplex(&self, clients: usize, plan: Plan, gate: &dyn Fn() -> u64) -> Result<Tally> {
        let (Until::Time(span), start) = (plan.until, gate()) else { bail!("hiqlite runs only for a time") };
        thread::sleep(Duration::from_nanos(start.saturating_sub(now())));
        let answer = self.order(&format!("put {clients} {}", span.as_micros()))?;
        let span = Some((start, now()));
        let latencies = answer.split_whitespace().map(|nanos| nanos.parse().map(Duration::from_nanos));
        let latencies = latencies.collect::<Result<Vec<_>, _>>()?;
        let steps = latencies.len() as u64;
        Ok(Tally { clients: clients as u64, steps, operations: steps, latencies, span })
    }

    fn answer(&self, question: Question) -> Result<i64> {
        ensure!(matches!(question, Question::Keys), "hiqlite can't answer {question:?}");
        Ok(self.order("count")?.trim().parse()?)
    }
}
