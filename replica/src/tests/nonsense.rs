//! Messages that decode, and make no sense.

use std::cell::RefCell;
use std::rc::Rc;

use entente_core::{Incarnation, Input, Machine, Member, NodeId, Output, Time};
use entente_sim::{Faults, Rng, demand, seeds, torture};

use super::workload::Load;
use super::world::{SECOND, net, tiny};
use crate::protocol::{Event, Message, Plan, Replication};
use crate::state::Roster;

#[test]
fn garbled_requests_and_replies_do_not_stop_a_leader() {
    let (mut sim, corpus) = (net(0, 3, 3, tiny()), Rc::new(RefCell::new(Vec::new())));
    let tapped = corpus.clone();
    sim.tap(move |it| tapped.borrow_mut().push(postcard::to_stdvec(it.message).unwrap()));
    torture(&mut sim, &mut Load::new(Vec::new()), &Faults::all(SECOND)).unwrap();

    seeds(3, |seed| {
        let roster = Roster { version: 0, voters: [NodeId(1)].into() };
        let me = Member { id: NodeId(1), incarnation: Incarnation(seed) };
        let mut node = Machine::new(me, Replication::new(Plan { roster, ..Plan::default() }, tiny()));
        let (mut rng, mut now, mut failure, mut replies) = (Rng::new(seed), Time::ZERO, None, 0);
        let mut step = |now, input| {
            let mut next = Some(input);
            while let Some(input) = next.take() {
                let mut syncs = 0;
                node.step(now, input, &mut |output| match output {
                    Output::Persist(_) => syncs += 1,
                    Output::Event(Event::Failed(why)) => failure = Some(why),
                    Output::Send(_, Message::Reply(..)) => replies += 1,
                    _ => {}
                });
                next = (syncs > 0).then_some(Input::Synced(syncs));
            }
        };
        step(now, Input::Start);
        for original in &*corpus.borrow() {
            let mut bytes = original.clone();
            for _ in 0..rng.number(1..=3) {
                bytes[rng.number(0..=original.len() as u64 - 1) as usize] = rng.pick(&[0, 1, 2, 7, 127, 255]);
            }
            now += SECOND / 100;
            step(now, Input::Tick);
            postcard::from_bytes(&bytes).into_iter().for_each(|it| step(now, Input::Message(NodeId(2), it)));
        }
        demand!(failure.is_none() && replies > 20, "{failure:?} after {replies} replies");
        Ok(())
    });
}
