//! Ticks run in order and one at a time, each that begins is finished, and what it commits is there once.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use entente::mutex_algos::Mode;
use entente::{MissedTicks, Node, Table, Tick};
use entente_sim::{Violation, demand, rng, sleep};

use super::unless_faulty;
use crate::plan::LEASE;
use crate::scenario::Scenario;
use crate::workload::Held;

const PERIOD: Duration = LEASE;
/// How many times each tick has been finished, by its job's number and its own.
const RUNS: Table<(u8, u64), u32> = Table::new("runs");

/// For each of two jobs: the ticks that have been handed out, each with whether it is known to be finished.
#[derive(Default)]
pub(super) struct Jobs([RefCell<Vec<(u64, bool)>>; 2]);

impl Jobs {
    pub(super) async fn catch_up(&self, scenario: &Scenario, node: &Node) {
        self.run(scenario, node, 0, MissedTicks::CatchUp).await;
    }

    pub(super) async fn skip(&self, scenario: &Scenario, node: &Node) {
        self.run(scenario, node, 1, MissedTicks::Skip).await;
    }

    async fn run(&self, scenario: &Scenario, node: &Node, job: u8, missed: MissedTicks) {
        let (periodic, ticks) =
            (node.periodic(&format!("job {job}"), PERIOD, missed).unwrap(), &self.0[job as usize]);
        while let Some(tick) = unless_faulty(scenario, node, periodic.wait_async().await).map(Rc::new) {
            let number = tick.due().duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs();
            scenario.must(check(&ticks.borrow(), number, &tick));
            ticks.borrow_mut().push((number, false));
            let (what, asked) = ((tick.name(), Mode::EXCLUSIVE, tick.token()), tick.clone());
            let held = Held::new(scenario, node, what, move || asked.remaining());
            sleep(rng().span(Duration::ZERO..=PERIOD / 4)).await;
            drop(held);
            let tick = Rc::into_inner(tick).unwrap();
            // Its runner gives up, or is deposed as it is about to finish.
            match rng().number(0..=19) {
                0 => continue,
                1 => tick.end(),
                _ => {}
            }
            let count = async move |txn: &mut entente::replica::Transaction| {
                let runs = RUNS.get_async(txn, &(job, number)).await?.unwrap_or(0);
                RUNS.put_async(txn, &(job, number), &(runs + 1)).await
            };
            if unless_faulty(scenario, node, tick.finish_with_async(count).await).is_some() {
                ticks
                    .borrow_mut()
                    .iter_mut()
                    .filter(|(it, _)| *it == number)
                    .for_each(|(_, is_done)| *is_done = true);
            }
        }
    }

    pub(super) async fn demand_each_tick_once(&self, scenario: &Scenario) -> Result<(), Violation> {
        let begun =
            self.0.each_ref().map(|ticks| Vec::from_iter(ticks.borrow().iter().map(|(number, _)| *number)));
        let is_past = |job: usize| self.0[job].borrow().last().map(|(number, _)| number) > begun[job].last();
        // A process whose clock was ahead may have run ticks that the others are still to reach.
        scenario
            .until(|| (0..2).find(|job| !is_past(*job)).map(|job| format!("job {job} runs no tick")))
            .await?;
        let read = async |node: Node| {
            node.replica().ok()?.read_async(async |txn| RUNS.scan_async(txn, .., None).await).await.ok()
        };
        let voters = scenario.members(|role| role.votes);
        let runs = scenario.in_time("the store can't be read", scenario.on_any(&voters, read)).await?;
        demand!(runs.iter().all(|(_, times)| *times == 1), "a tick was finished twice: {runs:?}");
        let of = |job| {
            Vec::from_iter(runs.iter().filter(|((its, _), _)| *its == job).map(|((_, number), _)| *number))
        };
        for (job, begun) in (0..).zip(begun) {
            demand!(
                begun.iter().all(|number| of(job).contains(number)),
                "of {begun:?}, only {:?} finished",
                of(job)
            );
        }
        demand!(of(0).windows(2).all(|pair| pair[1] == pair[0] + 1), "ticks were not caught up: {:?}", of(0));
        Ok(())
    }
}

fn check(earlier: &[(u64, bool)], number: u64, tick: &Tick) -> Result<(), Violation> {
    let Some(&(last, is_finished)) = earlier.last() else { return Ok(()) };
    demand!(
        number > last || (number == last && !is_finished),
        "tick {number} runs after {last} has finished"
    );
    demand!(
        number > last || tick.attempt() > 1,
        "tick {number} runs again, and is told that it is the first time"
    );
    Ok(())
}
