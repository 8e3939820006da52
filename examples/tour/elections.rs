//! Elections: alone, and under a partition.

use std::collections::BTreeSet;
use std::time::Duration;

use entente::NodeId;
use entente::election::views::{Event, Message};
use entente::election::{AnyElection, AnyMessage, Call, Candidate, Elected, Election, Electorate, ring};
use entente::protocol::Protocol;

use crate::recorder::{DELAY, LEASE, Recorder, cluster, cluster_in_view};
use crate::story::{Story, list};

const PATIENCE: Duration = Duration::from_millis(20);

fn show(message: &AnyMessage) -> Option<String> {
    Some(match message {
        AnyMessage::Ring(ring::Message::Ack) => return None,
        AnyMessage::Ring(ring::Message::Election(nodes)) => {
            format!("Election({})", list(nodes.iter().map(|node| node.id)))
        }
        AnyMessage::Ring(ring::Message::Coordinator(winner, _)) => format!("Coordinator({winner})"),
        other => format!("{other:?}"),
    })
}

/// Nodes that run `election` bare.
fn bare(election: AnyElection, size: u64) -> Recorder<AnyElection> {
    let topic = election.name();
    let mut sim = cluster(size, move |_| election.clone());
    let electorate = Electorate::new((1..=size).map(Candidate::new), PATIENCE);
    (1..=size).for_each(|id| sim.request(id, Call::Electorate(electorate.clone())));
    // A rehearsal makes the connections, whose handshakes would delay the first messages.
    (1..=size).for_each(|id| sim.request(id, Call::Start));
    sim.run_for(LEASE);
    Recorder::new(sim, move |message| Some((topic, show(message)?, None)))
}

/// Has a node start an election, and keeps the set of the nodes that take themselves for the leader.
fn hold(play: &mut Recorder<AnyElection>, starter: u64, leading: &mut BTreeSet<NodeId>) {
    play.deed(starter, "starts an election");
    play.sim.request(starter, Call::Start);
    let mut told = BTreeSet::new();
    while let Some((node, Elected(winner))) = play.next_event(play.sim.now() + 10 * PATIENCE) {
        if told.insert((node, winner)) {
            play.deed(node, format!("knows that {winner} has won"));
        }
        leading.remove(&node);
        leading.extend((node == winner).then_some(node));
    }
}

/// Node 2 of 4 starts an election, perhaps after node 4 has died.
pub(crate) fn elect(election: AnyElection, crash: bool) -> Story {
    let title = format!("{}{}", election.name(), if crash { ", when the highest node is dead" } else { "" });
    let mut play = bare(election, 4);
    if crash {
        play.crash(4);
    }
    hold(&mut play, 2, &mut BTreeSet::new());
    play.finish(title)
}

/// The others can't tell which of the two it is.
fn lose_the_leader<P: Protocol<Message: 'static>>(play: &mut Recorder<P>, crash: bool) {
    if crash {
        return play.crash(3);
    }
    play.remark("A partition cuts node 3, the leader, off from the others");
    play.sim.partition([3]);
}

fn conclude<P: Protocol<Message: 'static>>(
    mut play: Recorder<P>,
    title: &str,
    leading: BTreeSet<NodeId>,
) -> Story {
    play.sim.run_for(DELAY);
    play.remark(format!("Leading now: {}", list(leading.into_iter().filter(|id| play.sim.is_awake(*id)))));
    play.finish(title.into())
}

pub(crate) fn split_bare(crash: bool) -> Story {
    let (mut play, mut leading) = (bare(AnyElection::default(), 3), BTreeSet::from([NodeId(3)]));
    lose_the_leader(&mut play, crash);
    hold(&mut play, 1, &mut leading);
    conclude(play, "bully, bare", leading)
}

pub(crate) fn split_fenced(crash: bool) -> Story {
    let mut play = Recorder::new(cluster_in_view(3, Default::default()), |message| {
        let text = match message {
            Message::Election(message) => return Some(("bully", show(message)?, None)),
            Message::Trial(_, it) => format!("Trial({})", list(it.view().ids())),
            Message::Willing(_) => "Willing".into(),
            Message::Propose(_, it) => format!("Propose({})", list(it.view().ids())),
            Message::Accepted(_) => "Accepted".into(),
            Message::Install(_) => "Install".into(),
            _ => return None,
        };
        Some(("views", text, None))
    });
    lose_the_leader(&mut play, crash);
    let (limit, mut leading) = (play.sim.now() + 2 * LEASE, BTreeSet::from([NodeId(3)]));
    while let Some((node, event)) = play.next_event(limit) {
        match event {
            Event::Lapsed => play.deed(node, "has no majority, and its lease is over"),
            Event::Leader(Some(leader)) if leader.id == node => {
                play.deed(node, format!("leads, with fencing token {:?}", leader.token));
                leading.insert(node);
            }
            Event::Leader(_) => drop(leading.remove(&node)),
            _ => {}
        }
    }
    conclude(play, "bully, fenced by terms and leases", leading)
}
