//! Messages that decode, and make no sense.

mod nonsense;
mod sessions;

use std::time::Duration;

use entente_core::internal::{Input, Machine};
use entente_core::{NodeId, Protocol, Time};
use entente_election::{AnyElection, Call, Candidate, Electorate};
use entente_mutex_algos::locks::{Acquire, Config, Message, Request, Ticket};
use entente_mutex_algos::{Algorithm, AnyAlgorithm, Locks};
use entente_sim::{Rng, demand, seeds};
use serde::de::DeserializeOwned;

use super::{all, member, name, view};

const STEPS: u64 = 1000;

/// The variant `tag` of an enum, filled with numbers that are small or as large as can be.
fn nonsense<M: DeserializeOwned>(tag: usize, rng: &mut Rng) -> M {
    loop {
        let numbers = [tag as u64, rng.number(0..=8)].into_iter();
        let numbers = numbers.chain((0..12).map(|_| rng.pick(&[0, 1, 1, 2, 3, 4, u64::MAX - 1, u64::MAX])));
        let bytes: Vec<u8> = numbers.flat_map(|number| postcard::to_stdvec(&number).unwrap()).collect();
        if let Ok(message) = postcard::from_bytes(&bytes) {
            return message;
        }
    }
}

/// Hands node 1 one input after another, and says how many outputs came of them.
fn bombard<P: Protocol>(protocol: P, mut input: impl FnMut(u64) -> Input<P>) -> usize {
    let (mut machine, mut outputs) = (Machine::new(member(1), protocol), 0);
    machine.step(Time::ZERO, Input::Start, &mut drop);
    for step in 0..STEPS {
        machine.step(Time::ZERO + Duration::from_millis(step), input(step), &mut |_| outputs += 1);
    }
    outputs
}

#[test]
fn no_message_makes_a_mutex_algorithm_panic() {
    seeds(10, |seed| {
        let mut rng = Rng::new(seed);
        for algorithm in all() {
            let tag = AnyAlgorithm::NAMES.iter().position(|it| algorithm.name().starts_with(it)).unwrap();
            let (size, called) = (rng.number(2..=4), algorithm.name());
            let config = Config::default().cache(rng.pick(&[0, 1])).linger(rng.pick(&[0, 1]));
            let outputs = bombard(Locks::bare(algorithm, config, view(size)), |step| {
                let name = name(rng.pick(&["a", "b", "c"]));
                match rng.number(0..=5) {
                    0 => Input::Request(Request::Acquire(Acquire::new(name, Ticket(step)))),
                    1 => Input::Request(Request::Release(name, Ticket(rng.number(0..=step)))),
                    _ => {
                        let time = if step > STEPS * 9 / 10 { u64::MAX } else { rng.number(0..=step) };
                        let message = Message::Algorithm(name, time, nonsense(tag, &mut rng));
                        Input::Message(NodeId(rng.number(2..=size)), message)
                    }
                }
            });
            demand!(outputs > 0, "{called} took no notice");
        }
        Ok(())
    });
}

#[test]
fn no_message_makes_an_election_panic() {
    seeds(10, |seed| {
        let mut rng = Rng::new(seed);
        for (tag, called) in AnyElection::NAMES.iter().enumerate() {
            let outputs = bombard(called.parse::<AnyElection>().unwrap(), |_| match rng.number(0..=9) {
                0 => {
                    let mut nodes: Vec<_> =
                        (rng.number(1..=2)..=rng.number(0..=4)).map(Candidate::new).collect();
                    nodes.iter_mut().for_each(|node| node.stands = rng.chance(0.7));
                    Input::Request(Call::Electorate(Electorate::new(nodes, Duration::from_millis(5))))
                }
                1 => Input::Request(rng.pick(&[Call::Start, Call::Stop])),
                2 => Input::Tick,
                _ => Input::Message(NodeId(rng.number(2..=5)), nonsense(tag, &mut rng)),
            });
            demand!(outputs > 0, "{called} took no notice");
        }
        Ok(())
    });
}
