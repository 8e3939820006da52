//! Elections: alone, and under a partition.

use std::collections::BTreeSet;
use std::time::Duration;

use entente::NodeId;
use entente::election::views::{Event, Message};
use entente::election::{AnyElection, AnyMessage, Call, Candidate, Elected, Election, Electorate, ring};
use entente::protocol::Protocol;

use crate::recorder::{DELAY, LEASE, Recorder, cluster, cluster_in_view};
use crate::story::{Story, list};

const TIMEOUT: Duration = Duration::from_millis(20);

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

/// Nodes that run `election` by itself, without views.
fn bare(election: AnyElection, size: u64) -> Recorder<AnyElection> {
    let algorithm_name = election.name();
    let mut sim = cluster(size, move |_| election.clone());
    let electorate = Electorate::new((1..=size).map(Candidate::new), TIMEOUT);
    (1..=size).for_each(|id| sim.request(id, Call::Electorate(electorate.clone())));
    // A first, unrecorded election makes the connections, whose handshakes would delay the first messages.
    (1..=size).for_each(|id| sim.request(id, Call::Start));
    sim.run_for(LEASE);
    Recorder::new(sim, move |message| Some((algorithm_name, show(message)?, None)))
}

/// Has a node start an election, and updates `leading`, the nodes that believe that they lead.
fn run_election(recorder: &mut Recorder<AnyElection>, starter: u64, leading: &mut BTreeSet<NodeId>) {
    recorder.action(starter, "starts an election");
    recorder.sim.request(starter, Call::Start);
    let mut told = BTreeSet::new();
    while let Some((node, Elected(winner))) = recorder.next_event(recorder.sim.now() + 10 * TIMEOUT) {
        if told.insert((node, winner)) {
            recorder.action(node, format!("knows that {winner} has won"));
        }
        leading.remove(&node);
        leading.extend((node == winner).then_some(node));
    }
}

/// Node 2 of 4 starts an election, perhaps after node 4 has died.
pub(crate) fn elect(election: AnyElection, crash: bool) -> Story {
    let title = format!("{}{}", election.name(), if crash { ", when the highest node is dead" } else { "" });
    let mut recorder = bare(election, 4);
    if crash {
        recorder.crash(4);
    }
    run_election(&mut recorder, 2, &mut BTreeSet::new());
    recorder.finish(title)
}

/// Crashes node 3, the leader, or cuts it off. The other nodes can't tell which has happened.
fn lose_the_leader<P: Protocol<Message: 'static>>(recorder: &mut Recorder<P>, crash: bool) {
    if crash {
        return recorder.crash(3);
    }
    recorder.remark("A partition cuts node 3, the leader, off from the others");
    recorder.sim.partition([3]);
}

fn conclude<P: Protocol<Message: 'static>>(
    mut recorder: Recorder<P>,
    title: &str,
    leading: BTreeSet<NodeId>,
) -> Story {
    recorder.sim.run_for(DELAY);
    recorder.remark(format!(
        "Leading now: {}",
        list(leading.into_iter().filter(|id| recorder.sim.is_awake(*id)))
    ));
    recorder.finish(title.into())
}

pub(crate) fn split_bare(crash: bool) -> Story {
    let (mut recorder, mut leading) = (bare(AnyElection::default(), 3), BTreeSet::from([NodeId(3)]));
    lose_the_leader(&mut recorder, crash);
    run_election(&mut recorder, 1, &mut leading);
    conclude(recorder, "bully, bare", leading)
}

pub(crate) fn split_fenced(crash: bool) -> Story {
    let mut recorder = Recorder::new(cluster_in_view(3, Default::default()), |message| {
        let text = match message {
            Message::Election(message) => return Some(("bully", show(message)?, None)),
            Message::PreVote(_, it) => format!("PreVote({})", list(it.view().ids())),
            Message::PreVoteGranted(_) => "PreVoteGranted".into(),
            Message::Propose(_, it) => format!("Propose({})", list(it.view().ids())),
            Message::Accepted(_) => "Accepted".into(),
            Message::Install(_) => "Install".into(),
            _ => return None,
        };
        Some(("views", text, None))
    });
    lose_the_leader(&mut recorder, crash);
    let (limit, mut leading) = (recorder.sim.now() + 2 * LEASE, BTreeSet::from([NodeId(3)]));
    while let Some((node, event)) = recorder.next_event(limit) {
        match event {
            Event::Lapsed => recorder.action(node, "has no majority, and its lease is over"),
            Event::Leader(Some(leader)) if leader.id == node => {
                recorder.action(node, format!("leads, with fencing token {:?}", leader.token));
                leading.insert(node);
            }
            Event::Leader(_) => drop(leading.remove(&node)),
            _ => {}
        }
    }
    conclude(recorder, "bully, fenced by terms and leases", leading)
}
