//! What a voter lets a client do, and what it keeps for one. The client here is the test, which keeps to no rule.

use std::sync::Arc;

use entente_core::internal::Input;
use entente_core::{Incarnation, Member, NodeId, PeerEvent};
use entente_txn::internal::{Key, Span};
use entente_txn::{Attempt, TransactionId};

use super::stepper::{SECOND, Stepper};
use crate::protocol::{Message, Request};
use crate::remote::{
    Answer, Call, FromGateway, MAX_CALLS, MAX_SNAPSHOTS, MAX_UNRECEIVED, MAX_WATCHES, Query, Source,
    ToGateway,
};
use crate::state::{Command, Footprint, REMEMBERED, Roster, State, Verdict};

const CLIENT: NodeId = NodeId::client(7);

fn member(id: NodeId) -> Member {
    Member { id, incarnation: Incarnation(1) }
}

fn commit(time: u64, origin: NodeId, value: &[u8]) -> Command {
    let writes = Arc::new([(Key::new("t", b"k").unwrap(), Some(value.into()))].into());
    let attempt = Attempt::new(TransactionId { time, origin: member(origin) });
    Command::Commit(attempt, Arc::new(Footprint { writes, ..Footprint::default() }))
}

fn table() -> Span {
    Key::new("t", b"").unwrap().table_span()
}

fn read(snapshot: u64, source: Source, span: Span) -> Call {
    let (snapshot, span) = (Some(snapshot), Some(span));
    Call::Read(Query { snapshot, source, so_far: None, span, limit: usize::MAX, heeds_prepared: true })
}

impl Stepper {
    fn tell(&mut self, from: NodeId, message: ToGateway) {
        self.input(1, Input::Message(from, Message::ToGateway(message)));
    }

    /// Takes out the answers that have been sent to proxies.
    fn answers(&mut self) -> Vec<Answer> {
        let answer = |(_, bytes): (u64, Vec<u8>)| match postcard::from_bytes(&bytes) {
            Ok(Message::FromGateway(FromGateway::Answer(_, answer))) => Some(answer),
            _ => None,
        };
        self.messages.drain(..).filter_map(answer).collect()
    }

    /// Makes a call of node 1, and gives the answer if that comes at once.
    fn call(&mut self, from: NodeId, call: Call) -> Option<Answer> {
        let number = self.next_number();
        self.tell(from, ToGateway::Call(number, call));
        self.answers().pop()
    }
}

#[test]
fn a_client_has_no_part_in_raft() {
    // These are all that a learner and a follower say, proposals included.
    let mut other = Stepper::new(3, 0);
    other.write_for(2, 1);
    let mut stepper = Stepper::new(1, 0);
    stepper.messages.clear();
    for (_, bytes) in other.messages {
        stepper.input(1, Input::Message(CLIENT, postcard::from_bytes(&bytes).unwrap()));
    }
    stepper.pass(SECOND);
    assert!(stepper.messages.is_empty() && stepper.consensus(1).term_as_leader().is_some());
    assert_eq!(stepper.consensus(1).applied().membership.nodes().count(), 1);
    assert_eq!(stepper.consensus(1).applied().state.data.revision, 0);
}

#[test]
fn a_client_acts_only_on_its_own_transactions_and_gets_no_backup() {
    let (mut stepper, other) = (Stepper::new(1, 0), NodeId(5));
    let id = TransactionId { time: 1, origin: member(other) };
    let commands = [
        commit(1, other, b"v"),
        Command::Decide { id, commit: true, note: None },
        Command::Decide { id, commit: false, note: None },
        Command::Finish(id),
        Command::Enrol(member(other)),
        Command::SetVoters(Roster { version: 9, voters: [CLIENT].into() }),
        Command::Renumber(1),
        commit(1, CLIENT, &vec![0; 5 << 20]),
    ];
    let backup = || read(0, Source::Fresh, Key::everything());
    let others = [
        backup(),
        Call::Watch { after: 0, span: Key::everything() },
        Call::Watch { after: 0, span: table().end..table().start },
    ];
    for (nth, call) in commands.map(Call::Submit).into_iter().chain(others).enumerate() {
        assert!(matches!(stepper.call(CLIENT, call), Some(Answer::Refused(_))), "call {nth} was let through");
    }
    assert!(matches!(stepper.call(other, backup()), Some(Answer::Rows { revision: 0, .. })));
    let own = stepper.call(CLIENT, Call::Submit(commit(1, CLIENT, b"v")));
    assert!(matches!(own, Some(Answer::Verdict(Verdict::Done))));
}

#[test]
fn a_client_that_floods_is_held_to_its_limits_and_all_is_freed_when_it_goes() {
    for says_goodbye in [true, false] {
        let mut stepper = Stepper::new(1, 0);
        for snapshot in 0..MAX_SNAPSHOTS as u64 + 10 {
            stepper.call(CLIENT, read(snapshot, Source::Stale, table()));
        }
        assert!(matches!(stepper.call(CLIENT, read(0, Source::Kept(0), table())), Some(Answer::Lost)));
        stepper.hung.insert(1);
        let watches = (0..MAX_WATCHES + 10).map(|_| Call::Watch { after: 0, span: table() });
        let commits = (0..MAX_CALLS as u64 + 10).map(|time| Call::Submit(commit(time, CLIENT, b"v")));
        let answers: Vec<_> = watches.chain(commits).filter_map(|call| stepper.call(CLIENT, call)).collect();
        assert!(answers.len() == 20 && answers.iter().all(|it| matches!(it, Answer::Busy)));
        assert_eq!(stepper.load(1), [1, MAX_WATCHES + MAX_CALLS, MAX_SNAPSHOTS]);
        assert!(matches!(
            stepper.call(NodeId::client(8), read(0, Source::Stale, table())),
            Some(Answer::Rows { .. })
        ));

        stepper.input(1, Input::Peer(NodeId::client(8), PeerEvent::Gone));
        match says_goodbye {
            true => stepper.input(1, Input::Peer(CLIENT, PeerEvent::Gone)),
            false => stepper.pass(11 * SECOND),
        }
        assert_eq!(stepper.load(1), [0, 0, 0]);
    }
}

#[test]
fn a_client_that_takes_no_answers_is_sent_no_more_and_is_dropped_though_it_pings() {
    let (mut stepper, value) = (Stepper::new(1, 0), vec![0; 100_000]);
    (0..100).for_each(|_| drop(stepper.call(CLIENT, Call::Watch { after: 0, span: table() })));
    stepper.request(1, Request::Submit(commit(1, NodeId(1), &value)));
    let window = MAX_UNRECEIVED / value.len() + 1;
    stepper.pass(SECOND);
    assert_eq!(stepper.answers().len(), window);
    stepper.tell(CLIENT, ToGateway::Received(window * value.len()));
    for _ in 0..9 {
        stepper.tell(CLIENT, ToGateway::Ping);
        stepper.pass(SECOND);
    }
    assert_eq!((stepper.answers().len(), stepper.load(1)[0]), (window, 1));
    stepper.tell(CLIENT, ToGateway::Ping);
    stepper.pass(2 * SECOND);
    assert_eq!(stepper.load(1), [0, 0, 0]);
}

#[test]
fn a_snapshot_is_dropped_once_it_is_older_than_the_history() {
    let (mut stepper, value) = (Stepper::new(1, 0), vec![0; 3 << 20]);
    stepper.call(CLIENT, read(0, Source::Fresh, table()));
    for (revisions, snapshots) in [(1, 1), (12, 0)] {
        while stepper.consensus(1).applied().state.data.revision < revisions {
            let time = stepper.next_number();
            stepper.request(1, Request::Submit(commit(time, NodeId(1), &value)));
            stepper.pass(SECOND / 10);
        }
        stepper.tell(CLIENT, ToGateway::Ping);
        assert_eq!(stepper.load(1), [1, 0, snapshots]);
    }
}

#[test]
fn the_store_remembers_a_bounded_number_of_clients_and_still_applies_no_commit_twice() {
    let mut state = State::default();
    let register = |state: &State, client| Command::Register {
        client: member(client),
        turn: state.data.outcomes.turn(),
    };
    let first = [register(&state, CLIENT), commit(5, CLIENT, b"v")];
    first.iter().for_each(|command| assert_eq!(state.execute(command), Verdict::Done));
    state.advance_clock(3_600_000);
    assert!(state.sweep(usize::MAX));
    for nth in 0..REMEMBERED + 100 {
        state.execute(&register(&state, NodeId::client(100 + nth)));
    }
    assert_eq!(state.data.outcomes.originator_count() as u64, REMEMBERED);

    // A snapshot has all that it takes to refuse the late copies.
    let mut restored = State::default();
    restored.extend(state.pieces());
    assert_eq!(restored.data.outcomes.turn(), state.data.outcomes.turn());
    assert_eq!(first.map(|command| restored.execute(&command)), [Verdict::Done, Verdict::Forgotten(5)]);
    assert_eq!(restored.execute(&commit(6, CLIENT, b"v")), Verdict::Done);

    let new = NodeId::client(8);
    restored.execute(&register(&restored, new));
    assert_eq!((restored.execute(&commit(1, new, b"v")), restored.data.revision), (Verdict::Done, 3));
}
