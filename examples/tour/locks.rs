//! Three nodes want one lock.

use entente::NodeId;
use entente::election::views::{self, Event};
use entente::mutex_algos::algorithms::{AnyMessage, suzuki_kasami};
use entente::mutex_algos::locks::{self, Acquire, Request, Ticket};
use entente::mutex_algos::{Algorithm, AnyAlgorithm, Name};

use crate::recorder::{DELAY, LEASE, Recorder, cluster_in_view};
use crate::story::{Story, list};

/// Each node asks once.
const TICKET: Ticket = Ticket(1);

/// Node 1 takes the lock, and nodes 2 and 3 ask while it is inside. It leaves, or crashes.
pub(crate) fn contend(algorithm: AnyAlgorithm, crash: bool) -> Story {
    let topic = algorithm.name();
    // A fourth node is the coordinator, or completes the grid.
    let size =
        if matches!(algorithm, AnyAlgorithm::Centralized(_) | AnyAlgorithm::Maekawa(_)) { 4 } else { 3 };
    let mut play = Recorder::new(cluster_in_view(size, algorithm), move |message| match message {
        views::Message::Service(_, locks::Message::Algorithm(_, time, message)) => {
            Some((topic, show(message), Some(*time)))
        }
        _ => None,
    });
    let name = Name::new("printer").expect("the name is short");
    let tell = |play: &mut Recorder<_>, node: NodeId, deed, request| {
        play.deed(node, deed);
        play.sim.request(node, views::Request::Service(request));
    };
    let ask = |play: &mut Recorder<_>, node| {
        tell(play, NodeId(node), "asks for the lock", Request::Acquire(Acquire::new(name.clone(), TICKET)));
    };

    ask(&mut play, 1);
    let (limit, mut entries, mut epoch) = (play.sim.now() + 3 * LEASE, 0, 0);
    while entries < 3
        && let Some((node, event)) = play.next_event(limit)
    {
        match event {
            Event::Started(view) if view.epoch() > epoch => {
                epoch = view.epoch();
                play.remark(format!(
                    "Its lease is over. Nodes {} begin a new view, and ask again",
                    list(view.ids())
                ));
            }
            Event::Service(locks::Event::Granted(_, token)) => {
                entries += 1;
                play.deed(node, format!("enters, with fencing token {token:?}"));
                if entries == 1 {
                    [3, 2].into_iter().for_each(|other| ask(&mut play, other));
                }
                play.sim.run_for(10 * DELAY);
                if crash && entries == 1 {
                    play.crash(node);
                } else {
                    tell(&mut play, node, "leaves", Request::Release(name.clone(), TICKET));
                }
            }
            _ => {}
        }
    }
    play.finish(format!("{topic}{}", if crash { ", when the holder crashes" } else { "" }))
}

fn show(message: &AnyMessage) -> String {
    match message {
        AnyMessage::SuzukiKasami(suzuki_kasami::Message::Token(token)) => {
            format!("{token:?}").replace("Token { ", "Token(").replace(" }", ")")
        }
        // Without the mode and the priority, which are the same for all.
        AnyMessage::Centralized(message) => {
            format!("{message:?}").chars().take_while(|it| *it != '(').collect()
        }
        other => format!("{other:?}"),
    }
}
