//! The conformance suite catches algorithms that are wrong.

use entente_core::NodeId;
use entente_mutex_algos::algorithms::centralized::Policy;
use entente_mutex_algos::algorithms::{AnyMessage, Ask, Centralized, Lamport, Step, SuzukiKasami, TokenRing};
use entente_mutex_algos::{Algorithm, AnyAlgorithm, Mode};
use entente_sim::locks::{Order, Suite};

#[derive(Clone, Copy, PartialEq)]
enum Bug {
    /// A new view makes a token although a holder has one.
    IgnoresHolds,
    /// The others never hear that one name was released.
    LosesReleases,
    NeverForgets,
    /// A release starts a message that goes back and forth for ever.
    Chatters,
    /// It enters without asking, so no message raises its clock.
    Barges,
}

#[derive(Clone)]
struct Planted(AnyAlgorithm, Bug);

/// `None` is the chatter.
type Message = Option<AnyMessage>;

impl Algorithm for Planted {
    type Message = Message;

    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn reset(&mut self) {
        self.0.reset();
    }

    fn restore(&mut self, holder: NodeId, mode: Mode, step: &mut Step<'_, Message>) {
        if self.1 != Bug::IgnoresHolds {
            step.nest(Some, |step| self.0.restore(holder, mode, step));
        }
    }

    fn request(&mut self, ask: Ask, step: &mut Step<'_, Message>) {
        if self.1 == Bug::Barges {
            return step.enter();
        }
        step.nest(Some, |step| self.0.request(ask, step));
    }

    fn release(&mut self, mode: Mode, step: &mut Step<'_, Message>) {
        if self.1 == Bug::Chatters && step.name().as_str() == "rare-0" {
            step.broadcast(None);
        }
        if self.1 != Bug::LosesReleases || step.name().as_str() != "busy" {
            step.nest(Some, |step| self.0.release(mode, step));
        }
    }

    fn on_message(&mut self, from: NodeId, message: Message, step: &mut Step<'_, Message>) {
        match message {
            Some(message) => step.nest(Some, |step| self.0.on_message(from, message, step)),
            None => step.send(from, None),
        }
    }

    fn forget(&mut self, step: &mut Step<'_, Message>) {
        if self.1 != Bug::NeverForgets {
            step.nest(Some, |step| self.0.forget(step));
        }
    }

    fn names(&self) -> usize {
        self.0.names()
    }
}

#[track_caller]
fn is_caught<A: Algorithm + Clone + 'static>(suite: Suite<A>, complaint: &str) {
    let violations = (0..54).filter_map(|seed| Some(suite.run(seed).err()?.to_string()));
    let mut others = Vec::new();
    let caught = violations.inspect(|it| others.push(it.clone())).any(|it| it.contains(complaint));
    assert!(caught, "no seed said {complaint:?}, only {others:#?}");
}

fn planted(algorithm: impl Into<AnyAlgorithm>, bug: Bug) -> Suite<Planted> {
    Suite::new(Planted(algorithm.into(), bug))
}

#[test]
fn a_second_token_is_caught() {
    is_caught(planted(TokenRing::new(), Bug::IgnoresHolds), "two holders at once");
}

#[test]
fn a_grant_that_no_message_led_to_is_caught() {
    is_caught(planted(Centralized::new(), Bug::Barges), "the token did not rise");
}

#[test]
fn a_stuck_queue_is_caught() {
    is_caught(planted(Lamport::new(), Bug::LosesReleases), "after healing: not");
}

#[test]
fn a_leak_is_caught() {
    is_caught(planted(SuzukiKasami::new(), Bug::NeverForgets), "is not idle");
}

#[test]
fn a_circulating_message_is_caught() {
    is_caught(planted(Lamport::new(), Bug::Chatters), "idle locks sent");
}

#[test]
fn a_policy_that_starves_is_caught() {
    let newest_first = Centralized::with_policy(Policy::Custom(|queue, _| queue.len() - 1));
    is_caught(Suite::new(AnyAlgorithm::from(newest_first)), "starved");
}

#[test]
fn an_order_that_is_not_kept_is_caught() {
    for order in [Order::Arrival, Order::Timestamp, Order::Priority] {
        is_caught(Suite::new(AnyAlgorithm::from(TokenRing::new())).order(order), "order: served");
    }
    is_caught(Suite::new(AnyAlgorithm::default()).order(Order::Ring), "out of Ring order");
}
