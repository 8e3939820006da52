//! Which clients the store still remembers.
//!
//! For each incarnation that has written, the store keeps the highest id whose outcome it has dropped. That is what
//! stops a very late copy of a commit from applying twice. Clients come and go without end, so only the latest of
//! them are remembered one by one. All the others share one such id, the *floor*.
//!
//! A new client's ids begin at 1, which may be below the floor. So it registers before its first commit, which
//! gives it a record of its own. A late copy of that registration must not do the same once the client has been
//! retired. It therefore names the present *turn*, and lapses before the client can be retired.

use entente_core::Member;
use rpds::RedBlackTreeMapSync;

/// A client is retired once this many turns have come after its last. It must be the same on every node.
pub(crate) const REMEMBERED: u64 = 1 << 16;

/// The clients in the order of their last turns. A client takes a turn when it registers or enrols, and when the
/// last of its outcomes is dropped.
#[derive(Clone, Debug, Default)]
pub(super) struct Clients {
    pub(super) by_turn: RedBlackTreeMapSync<u64, Member>,
    turns: RedBlackTreeMapSync<Member, u64>,
    /// The highest time among the ids of retired clients whose outcomes have been dropped.
    pub(super) floor: Option<u64>,
}

impl Clients {
    /// The next turn.
    pub(super) fn turn(&self) -> u64 {
        self.by_turn.last().map_or(0, |(turn, _)| turn.saturating_add(1))
    }

    /// Whether a registration that names this turn is so recent that its client can't have been retired.
    pub(super) fn is_recent(&self, turn: u64) -> bool {
        self.turn() <= turn.saturating_add(REMEMBERED)
    }

    pub(super) fn insert(&mut self, turn: u64, client: Member) {
        self.turns.get(&client).into_iter().for_each(|last| _ = self.by_turn.remove_mut(last));
        self.turns.insert_mut(client, turn);
        self.by_turn.insert_mut(turn, client);
    }

    /// Takes out a client that is due to be retired, if there is one.
    pub(super) fn pop_oldest(&mut self) -> Option<Member> {
        let (&turn, &client) = self.by_turn.first().filter(|(turn, _)| !self.is_recent(**turn))?;
        self.by_turn.remove_mut(&turn);
        self.turns.remove_mut(&client);
        Some(client)
    }
}
