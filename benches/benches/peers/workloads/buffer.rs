//! One producer and one consumer, with a bounded buffer between them.

use anyhow::{Result, anyhow, ensure};
use entente::mutex_algos::local::BoundedBuffer;

use crate::contest::{Contender, Ending, Pace, Role, interleave};
use crate::load::{self, Client};
use crate::process::Placement;
use crate::report::{Report, Target};
use crate::systems::entente::NAME;

const CAPACITY: usize = 1024;

/// An item counts when it has arrived, in its turn.
fn contender<'a>(
    (name, role): (&str, Role),
    push: impl Fn(u64) -> bool + Send + 'a,
    pop: impl Fn() -> Option<u64> + Send + 'a,
) -> Contender<'a> {
    let (mut pushed, mut popped) = (Line(0), Line(0));
    let producer = move || push(pushed.next()).then_some(0).ok_or_else(|| anyhow!("the buffer is closed"));
    let consumer = move || {
        ensure!(pop() == Some(popped.next()), "an item was lost, repeated or out of order");
        Ok(1)
    };
    let mut clients: [Client<'a>; 2] = [Box::new(producer), Box::new(consumer)];
    Contender::new(name, role, move |plan| {
        load::run(&mut clients, plan, load::now).map(|tally| load::Tally {
            steps: tally.operations,
            clients: 1,
            ..tally
        })
    })
}

/// A counter on a cache line of its own.
#[repr(align(128))]
struct Line(u64);

impl Line {
    fn next(&mut self) -> u64 {
        self.0 += 1;
        self.0
    }
}

pub(super) fn pass(name: &str, pace: &Pace, report: &mut Report) -> Result<()> {
    let (buffer, (sender, receiver)) = (BoundedBuffer::new(CAPACITY), crossbeam_channel::bounded(CAPACITY));
    let contenders = vec![
        contender((NAME, Role::Ours), |item| buffer.push(item).is_ok(), || buffer.pop().ok()),
        contender(("crossbeam", Role::Peer), |item| sender.send(item).is_ok(), || receiver.recv().ok()),
    ];
    report.add(
        name,
        Placement::Unpinned,
        interleave(pace, Ending::EqualShares, contenders)?,
        &[Target(1.0, None)],
    );
    Ok(())
}
