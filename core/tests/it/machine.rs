//! What waits for the disk and what doesn't, and timers.

use std::time::Duration;

use entente_core::internal::{Input, Machine, Output};
use entente_core::{Context, Incarnation, NodeId, PeerEvent, Time};

use crate::wire::{News::Said, Puppet, member, order};

const ME: NodeId = NodeId(1);
const PEER: NodeId = NodeId(2);
const NOTHING: [&str; 0] = [];

struct Bench(Machine<Puppet>, Time);

impl Bench {
    fn new() -> Self {
        Self(Machine::new(member(1, 10), Puppet::default()), Time::ZERO)
    }

    /// What comes out, in words.
    fn step(&mut self, input: Input<Puppet>) -> Vec<String> {
        let mut outputs = Vec::new();
        self.0.step(self.1, input, &mut |output| {
            outputs.push(match output {
                Output::Event(news) => format!("{news:?}"),
                other => format!("{other:?}"),
            });
        });
        outputs.iter().map(|output| output.replace('"', "")).collect()
    }

    fn run(&mut self, script: fn(&mut Context<'_, Puppet>)) -> Vec<String> {
        self.step(order(script))
    }

    fn tick_at(&mut self, seconds: u64) -> Vec<String> {
        self.1 = Time::ZERO + Duration::from_secs(seconds);
        self.step(Input::Tick)
    }
}

#[test]
fn effects_wait_for_every_record_before_them_and_for_none_after() {
    let mut bench = Bench::new();
    let at_once = bench.run(|cx| {
        cx.send(PEER, "before".into());
        cx.persist("first".into());
        cx.send(PEER, "after the first".into());
    });
    assert_eq!(at_once, ["send before to 2", "persist"]);
    let in_a_later_step = bench.run(|cx| {
        cx.emit(Said("also after the first"));
        cx.compact(vec!["second".into()]);
        cx.send(ME, "after the second".into());
        cx.when_durable(7);
    });
    assert_eq!(in_a_later_step, ["persist"]);

    assert_eq!(bench.step(Input::Synced(0)), NOTHING);
    assert_eq!(bench.step(Input::Synced(1)), ["send after the first to 2", "Said(also after the first)"]);
    assert_eq!(bench.step(Input::Synced(1)), ["Got(after the second)", "Fired(7)"]);
    assert_eq!(bench.run(|cx| cx.emit(Said("free again"))), ["Said(free again)"]);
}

#[test]
fn what_depends_on_no_record_overtakes() {
    let outputs = Bench::new().run(|cx| {
        cx.persist("slow".into());
        cx.send(PEER, "held".into());
        cx.signal(PEER, "heartbeat".into());
        cx.send_now(PEER, "urgent".into());
        cx.emit_now(Said("news"));
    });
    assert_eq!(outputs, ["persist", "signal heartbeat to 2", "send urgent to 2", "Said(news)"]);
}

#[test]
fn a_lazy_record_holds_nothing_back() {
    let outputs = Bench::new().run(|cx| {
        cx.persist_lazily("note".into());
        cx.emit(Said("news"));
    });
    assert_eq!(outputs, ["persist", "Said(news)"]);
}

#[test]
fn a_held_message_is_dropped_if_its_receiver_restarts_meanwhile() {
    let mut bench = Bench::new();
    let meet = |incarnation| Input::Peer(PEER, PeerEvent::Met(Incarnation(incarnation)));
    let vote = |cx: &mut Context<'_, Puppet>| {
        cx.persist("vote".into());
        cx.send(PEER, "vote".into());
        cx.send(NodeId(3), "vote".into());
    };
    bench.run(vote);
    bench.step(meet(20));
    assert_eq!(bench.step(Input::Synced(1)), ["send vote to 2", "send vote to 3"], "that was no restart");
    bench.run(vote);
    bench.step(meet(21));
    assert_eq!(bench.step(Input::Synced(1)), ["send vote to 3"]);
}

#[test]
fn timers_fire_once_in_order_however_late_unless_moved_or_cancelled() {
    let mut bench = Bench::new();
    bench.run(|cx| {
        for (timer, seconds) in [(1, 30), (2, 20), (3, 10), (4, 5), (3, 40)] {
            cx.set_timer(timer, Duration::from_secs(seconds));
        }
        cx.cancel_timer(4);
        cx.set_timer(5, Duration::MAX);
    });
    assert_eq!(bench.0.deadline(), Some(Time::ZERO + Duration::from_secs(20)));
    assert_eq!(bench.tick_at(19), NOTHING);
    assert_eq!(bench.tick_at(1000), ["Fired(2)", "Fired(1)", "Fired(3)"]);
    assert_eq!(bench.tick_at(2000), NOTHING);
}
