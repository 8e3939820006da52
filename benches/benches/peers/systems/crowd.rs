//! A crowd of clients in one worker, each with connections of its own, that hold a lock, die and start.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::{Name, Question, System};

/// How many clients start, or take their locks, at once.
const AT_ONCE: usize = 16;
/// Ten clients die in each second of churn, and ten start.
const CHURN_PERIOD: Duration = Duration::from_millis(100);

/// One client of a crowd.
pub(crate) trait Tenant: Send + Sized + 'static {
    /// Connects to the servers at these ports. `number` counts the clients that have been started.
    fn connect(ports: &[u16], number: usize) -> Result<Self>;

    /// Takes a lock, and keeps it from now on.
    fn hold(&mut self, name: &str) -> Result<()>;

    fn still_holds(&self) -> Result<bool>;

    /// Closes its sockets and says nothing more, as under SIGKILL.
    fn die(self);
}

pub(super) struct Crowd<T> {
    ports: Vec<u16>,
    /// The oldest is first.
    clients: RefCell<VecDeque<T>>,
    started: Cell<usize>,
}

impl<T: Tenant> Crowd<T> {
    pub(super) fn new(ports: Vec<u16>) -> Result<Self> {
        // The clients stand for other machines, so their thousands of threads must not starve the servers' few.
        rustix::process::nice(10)?;
        Ok(Self { ports, clients: RefCell::default(), started: Cell::new(0) })
    }

    /// Replaces the oldest client with a new one ten times a second, and counts those that had lost their locks.
    /// Each replacement has a thread of its own, so that a slow one doesn't lower the rate.
    fn churn(&self, span: Duration) -> Result<usize> {
        let (began, ports, mut clients) = (Instant::now(), &self.ports, self.clients.borrow_mut());
        thread::scope(|scope| {
            let (mut running, mut lost) = (VecDeque::new(), 0);
            let mut finish = |replacement: thread::ScopedJoinHandle<'_, Result<(T, bool)>>| {
                let (new, held) = replacement.join().expect("it doesn't panic")?;
                lost += usize::from(!held);
                anyhow::Ok(new)
            };
            for turn in 0..span.div_duration_f64(CHURN_PERIOD) as u32 {
                thread::sleep((turn * CHURN_PERIOD).saturating_sub(began.elapsed()));
                let old = match clients.pop_front() {
                    Some(old) => old,
                    None => finish(running.pop_front().expect("the crowd isn't empty"))?,
                };
                let number = self.started.replace(self.started.get() + 1);
                running.push_back(scope.spawn(move || {
                    let held = old.still_holds()?;
                    thread::spawn(|| old.die());
                    let mut new = T::connect(ports, number)?;
                    new.hold(Name::new().next())?;
                    Ok((new, held))
                }));
            }
            running.into_iter().try_for_each(|it| finish(it).map(|new| clients.push_back(new)))?;
            Ok(lost)
        })
    }
}

/// Does `work` for each item, on a few threads, and keeps the order.
fn in_parallel<I: Send, O: Send>(
    items: &mut [I],
    work: impl Fn(&mut I) -> Result<O> + Sync,
) -> Result<Vec<O>> {
    thread::scope(|scope| {
        let shares = items.chunks_mut(items.len().div_ceil(AT_ONCE).max(1));
        let threads = Vec::from_iter(
            shares.map(|share| scope.spawn(|| share.iter_mut().map(&work).collect::<Result<Vec<_>>>())),
        );
        let results = threads.into_iter().map(|thread| thread.join().expect("it doesn't panic"));
        Ok(results.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    })
}

impl<T: Tenant> System for Crowd<T> {
    fn answer(&self, question: Question) -> Result<i64> {
        Ok(match question {
            Question::Connect(count) => {
                let (first, ports) = (self.started.replace(self.started.get() + count), &self.ports);
                let new =
                    in_parallel(&mut Vec::from_iter(first..first + count), |it| T::connect(ports, *it))?;
                self.clients.borrow_mut().extend(new);
                count
            }
            Question::HoldOneEach => {
                in_parallel(self.clients.borrow_mut().make_contiguous(), |it| it.hold(Name::new().next()))?
                    .len()
            }
            Question::Churn(span) => self.churn(span)?,
            Question::Lost => {
                let held = in_parallel(self.clients.borrow_mut().make_contiguous(), |it| it.still_holds())?;
                held.iter().filter(|held| !**held).count()
            }
            _ => bail!("a crowd can't answer {question:?}"),
        } as i64)
    }
}
