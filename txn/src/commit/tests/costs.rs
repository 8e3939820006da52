//! Messages and forced writes, against the textbook.

use std::cell::Cell;
use std::rc::Rc;

use super::clients::Op;
use super::world::World;
use super::{PATIENCE, SCHEDULERS, config};
use crate::Concurrency;
use crate::commit::deadlocks::Message::Commit;
use crate::commit::message::{Message, Reply, Then};

/// The messages and forced writes of a commit that node 9 coordinates, once it has made one like it.
fn cost(concurrency: Concurrency, plan: &[Op]) -> (u64, u64) {
    let (mut world, mut sim) = World::new(1, 9, config(concurrency));
    sim.start_all();
    let (client, messages) = (world.add_client(9), Rc::new(Cell::new(0)));
    let counter = messages.clone();
    sim.tap(move |traffic| {
        let counts = match traffic.message {
            Commit(Message::Ping | Message::Pong | Message::Reply { reply: Reply::Value(_), .. }) => false,
            Commit(Message::Work(work)) => work.then != Then::Reply,
            _ => true,
        };
        counter.set(counter.get() + u64::from(counts && !traffic.arrived));
    });
    let costs = [(); 2].map(|()| {
        world.run_for(&mut sim, PATIENCE).unwrap();
        let writes = world.pumps + sim.writes();
        world.begin(&mut sim, client, plan);
        world.run_for(&mut sim, 3 * PATIENCE).unwrap();
        assert_eq!(world.unsettled(&sim), None);
        (messages.take(), world.pumps + sim.writes() - writes)
    });
    assert_eq!(world.clients[client].commits, u32::from(!matches!(plan.last(), Some(Op::Abort))) * 2);
    costs[1]
}

fn writers(count: u64) -> Vec<Op> {
    (1..=count).map(|node| Op::Update((node, 0), false)).collect()
}

#[test]
fn n_writers_cost_4n_messages_and_2n_plus_1_forced_writes() {
    for (concurrency, n) in SCHEDULERS.into_iter().flat_map(|it| [2, 3, 5, 8].map(|n| (it, n))) {
        assert_eq!(cost(concurrency, &writers(n)), (4 * n, 2 * n + 1), "{concurrency:?}, {n}");
    }
}

#[test]
fn a_reader_costs_two_messages_and_no_write() {
    for concurrency in SCHEDULERS {
        let readers = [Op::Read((3, 0)), Op::Read((4, 0))];
        assert_eq!(cost(concurrency, &[&writers(2)[..], &readers].concat()), (8 + 4, 5), "{concurrency:?}");
        assert_eq!(cost(concurrency, &readers), (4, 0), "{concurrency:?}");
    }
}

#[test]
fn a_lone_writer_commits_in_one_phase() {
    for concurrency in SCHEDULERS {
        assert_eq!(cost(concurrency, &writers(1)), (2, 1), "{concurrency:?}");
    }
}

#[test]
fn an_abort_costs_one_message_a_site_and_no_write() {
    assert_eq!(cost(Concurrency::Locking, &[writers(3), vec![Op::Abort]].concat()), (3, 0));
}

#[test]
fn concurrent_commits_share_their_syncs() {
    let (mut world, mut sim) = World::new(1, 3, config(Concurrency::Optimistic));
    sim.start_all();
    for _ in 0..100 {
        let client = world.add_client(3);
        world.begin(&mut sim, client, &[Op::Sign(1), Op::Sign(2)]);
    }
    world.run_for(&mut sim, PATIENCE).unwrap();
    assert_eq!(world.verdict(&sim).unwrap().len(), 100);
    assert!(world.pumps + sim.writes() < 50, "{} syncs, of 500 forced records", world.pumps + sim.writes());
}
