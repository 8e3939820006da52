//! Messages that decode, and make no sense.

use entente_core::NodeId;
use entente_core::internal::Input;
use entente_sim::{Rng, demand, seeds};

use super::stepper::{SECOND, Stepper};
use crate::protocol::{Event, Message, Request};
use crate::raft::{Call, Delivery, Return, Rpc};

/// The messages of a group that is founded, reads, commits, changes its leader and sends a snapshot.
fn real_messages() -> Vec<Vec<u8>> {
    let mut stepper = Stepper::new(3, 0);
    stepper.hung.insert(1);
    for _ in 0..14 {
        (0..3).for_each(|_| stepper.request(3, Request::Fresh));
        stepper.write_for(2, 1);
    }
    stepper.hung.clear();
    stepper.write_for(2, 2);
    let text = |bytes: &[u8]| format!("{:?}", postcard::from_bytes::<Message>(bytes).unwrap());
    for kind in ["Presence", "Append", "Voted", "TransferLeader", "Chunk", "Install", "Verdicts", "ReadFrom"]
    {
        assert!(stepper.messages.iter().any(|(_, bytes)| text(bytes).contains(kind)), "there is no {kind}");
    }
    stepper.messages.into_iter().map(|(_, bytes)| bytes).collect()
}

#[test]
fn garbled_requests_and_replies_do_not_stop_a_leader() {
    let messages = real_messages();
    seeds(3, |seed| {
        let (mut stepper, mut rng) = (Stepper::new(1, seed), Rng::new(seed));
        for original in &messages {
            let mut bytes = original.clone();
            for _ in 0..rng.number(1..=3) {
                bytes[rng.number(0..=original.len() as u64 - 1) as usize] = rng.pick(&[0, 1, 2, 7, 127, 255]);
            }
            stepper.pass(SECOND / 100);
            postcard::from_bytes(&bytes)
                .into_iter()
                .for_each(|it| stepper.input(1, Input::Message(NodeId(2), it)));
        }
        let failure =
            stepper.events.iter().find_map(|it| if let Event::Failed(why) = it { Some(why) } else { None });
        let is_reply =
            |(_, bytes): &&(u64, Vec<u8>)| matches!(postcard::from_bytes(bytes), Ok(Message::Reply(..)));
        let replies = stepper.messages.iter().filter(is_reply).count();
        demand!(failure.is_none() && replies > 20, "{failure:?} after {replies} replies");
        Ok(())
    });
}

/// A follower does that if its disk has lost what it synced.
#[test]
fn a_follower_that_denies_an_entry_that_it_acknowledged_does_not_stop_the_leader() {
    for denied in [Delivery::Signal, Delivery::Ordered] {
        let mut stepper = Stepper::new(3, 0);
        stepper.write_for(1, 1);
        stepper.isolated = Some(3);
        stepper.messages.clear();
        match denied {
            Delivery::Signal => stepper.pass(SECOND / 5),
            Delivery::Ordered => stepper.write(1),
        }
        let append = stepper.messages.iter().find_map(|(_, bytes)| match postcard::from_bytes(bytes) {
            Ok(Message::Raft(Rpc::Call { id, to, delivery, call: Call::Append { .. } })) => {
                (to.node == NodeId(3) && delivery == denied).then_some(id)
            }
            _ => None,
        });
        stepper.isolated = None;
        let denial = Message::Raft(Rpc::Return(append.unwrap(), Return::Conflict));
        stepper.input(1, Input::Message(NodeId(3), denial));
        stepper.pass(SECOND / 5);

        // The leader commits with that follower alone.
        stepper.isolated = Some(2);
        let applied = |stepper: &Stepper, id| stepper.consensus(id).metrics(|it| it.last_applied.unwrap());
        let before = applied(&stepper, 1);
        stepper.write_for(1, 1);
        let after = applied(&stepper, 3);
        assert_eq!((after.leader_id, after.index), (before.leader_id, before.index + 10), "{denied:?}");
    }
}
