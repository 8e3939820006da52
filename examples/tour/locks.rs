//! Three nodes want one lock.

use entente::NodeId;
use entente::election::views::{self, Event};
use entente::mutex_algos::algorithms::{AnyMessage, suzuki_kasami};
use entente::mutex_algos::locks::{self, Acquire, Request, Ticket};
use entente::mutex_algos::{Algorithm, AnyAlgorithm, Name};

use crate::recorder::{DELAY, LEASE, Recorder, cluster_in_view};
use crate::story::{Story, list};

/// Each node asks only once, so one ticket number is enough.
const TICKET: Ticket = Ticket(1);

/// Node 1 takes the lock, and nodes 2 and 3 ask while it is inside. It leaves, or crashes.
pub(crate) fn contend(algorithm: AnyAlgorithm, crash: bool) -> Story {
    let algorithm_name = algorithm.name();
    // A fourth node is the centralized algorithm's coordinator, or completes Maekawa's grid.
    let size =
        if matches!(algorithm, AnyAlgorithm::Centralized(_) | AnyAlgorithm::Maekawa(_)) { 4 } else { 3 };
    let mut recorder = Recorder::new(cluster_in_view(size, algorithm), move |message| match message {
        views::Message::Service(
            _,
            locks::Message::Algorithm(_, time, message) | locks::Message::Answer(_, time, message),
        ) => {
            // Under a coordinator the time has the epoch in front, as in a token.
            Some((algorithm_name, show(message), Some(time & entente_core::FencingToken::MAX_TIME)))
        }
        _ => None,
    });
    let name = Name::new("printer").expect("the name is short");
    let tell = |recorder: &mut Recorder<_>, node: NodeId, action, request| {
        recorder.action(node, action);
        recorder.sim.request(node, views::Request::Service(request));
    };
    let ask = |recorder: &mut Recorder<_>, node| {
        tell(
            recorder,
            NodeId(node),
            "asks for the lock",
            Request::Acquire(Acquire::new(name.clone(), TICKET)),
        );
    };

    ask(&mut recorder, 1);
    let (limit, mut grants, mut epoch) = (recorder.sim.now() + 3 * LEASE, 0, 0);
    while grants < 3
        && let Some((node, event)) = recorder.next_event(limit)
    {
        match event {
            Event::Started(view) if view.epoch() > epoch => {
                epoch = view.epoch();
                recorder.remark(format!(
                    "Node 1's lease is over. Nodes {} begin a new view, and ask again",
                    list(view.ids())
                ));
            }
            Event::Service(locks::Event::Granted(_, token)) => {
                grants += 1;
                recorder.action(node, format!("enters, with fencing token {token:?}"));
                if grants == 1 {
                    [3, 2].into_iter().for_each(|other| ask(&mut recorder, other));
                }
                recorder.sim.run_for(10 * DELAY);
                if crash && grants == 1 {
                    recorder.crash(node);
                } else {
                    tell(&mut recorder, node, "leaves", Request::Release(name.clone(), TICKET));
                }
            }
            _ => {}
        }
    }
    recorder.finish(format!("{algorithm_name}{}", if crash { ", when the holder crashes" } else { "" }))
}

fn show(message: &AnyMessage) -> String {
    match message {
        AnyMessage::SuzukiKasami(suzuki_kasami::Message::Token(token)) => {
            format!("{token:?}").replace("Token { ", "Token(").replace(" }", ")")
        }
        // The mode and the priority are left out, since they are the same for all.
        AnyMessage::Centralized(message) => {
            format!("{message:?}").chars().take_while(|it| *it != '(').collect()
        }
        other => format!("{other:?}"),
    }
}
