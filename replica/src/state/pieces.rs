//! The state as a series of small pieces, which is how a snapshot goes to a disk or a peer.

use std::sync::Arc;

use entente_core::Member;
use entente_txn::TransactionId;
use entente_txn::internal::{Bytes, Key, WriteSet};
use serde::{Deserialize, Serialize};

use super::apply::State;
use super::command::{Footprint, Roster};
use super::data::Reservation;
use super::origin::Origin;
use super::outcomes::{Originator, Page};
use super::rows::Row;
use crate::limits::encoded_size;

/// One item of a snapshot.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Piece {
    Head {
        revision: u64,
        clock: u64,
        roster: Option<Arc<Roster>>,
    },
    Row(Key, Row),
    Prepared(TransactionId, Arc<Footprint>),
    Reservation(TransactionId, Reservation),
    Page(Member, u64, Page),
    Originator(Member, Originator),
    Unfinished(TransactionId, Bytes),
    /// The writes of one revision of the history. The oldest comes first.
    Revision(Arc<WriteSet>),
    Origin(Origin),
    /// A client's last turn.
    Client(u64, Member),
    /// The floor of the clients that have been retired.
    ClientFloor(u64),
    Quota(u64),
    /// The result of an add, with the incarnation and the time in its id.
    Sum(Member, u64, i128),
}

impl State {
    /// The pieces that, added to an empty state with [`Extend`], make this one.
    pub(crate) fn pieces(&self) -> impl Iterator<Item = Piece> + Send {
        let (data, outcomes) = (&self.data, &self.data.outcomes);
        std::iter::once(Piece::Head {
            revision: data.revision,
            clock: data.clock,
            roster: data.roster.clone(),
        })
        .chain(data.origin.map(Piece::Origin))
        .chain(data.quota.map(Piece::Quota))
        .chain(outcomes.sums.iter().map(|((member, time), sum)| Piece::Sum(*member, *time, *sum)))
        .chain(data.rows.iter().map(|(key, row)| Piece::Row(key.clone(), row.clone())))
        .chain(data.prepared.iter().map(|(id, held)| Piece::Prepared(*id, held.clone())))
        .chain(data.reservations.iter().map(|(age, it)| Piece::Reservation(*age, it.clone())))
        .chain(outcomes.pages.iter().map(|((member, number), page)| Piece::Page(*member, *number, *page)))
        .chain(outcomes.originators.iter().map(|(member, it)| Piece::Originator(*member, *it)))
        .chain(outcomes.clients.by_turn.iter().map(|(turn, client)| Piece::Client(*turn, *client)))
        .chain(outcomes.clients.floor.map(Piece::ClientFloor))
        .chain(outcomes.unfinished.iter().map(|(id, note)| Piece::Unfinished(*id, note.clone())))
        .chain(self.history.revisions.iter().cloned().map(Piece::Revision))
    }
}

impl Extend<Piece> for State {
    fn extend<I: IntoIterator<Item = Piece>>(&mut self, pieces: I) {
        let data = &mut self.data;
        for piece in pieces {
            match piece {
                Piece::Head { revision, clock, roster } => {
                    (data.revision, data.clock, data.roster) = (revision, clock, roster);
                }
                Piece::Row(key, row) => {
                    data.expiries.load(&key, &row);
                    data.rows.insert(key, row);
                }
                Piece::Prepared(id, held) => data.prepared.insert_mut(id, held),
                Piece::Reservation(age, it) => data.reservations.insert_mut(age, it),
                Piece::Page(member, number, page) => data.outcomes.pages.insert_mut((member, number), page),
                Piece::Originator(member, it) => data.outcomes.originators.insert_mut(member, it),
                Piece::Unfinished(id, note) => data.outcomes.unfinished.insert_mut(id, note),
                Piece::Revision(writes) => self.history.push(writes),
                Piece::Client(turn, client) => data.outcomes.clients.insert(turn, client),
                Piece::ClientFloor(floor) => data.outcomes.clients.floor = Some(floor),
                Piece::Quota(quota) => data.quota = Some(quota),
                Piece::Sum(member, time, sum) => data.outcomes.sums.insert_mut((member, time), sum),
                Piece::Origin(origin) => data.origin = Some(origin),
            }
        }
    }
}

/// Gathers items into chunks, each of which ends with the item that takes it to `size` bytes.
pub(crate) fn chunks<T: Serialize>(
    mut items: impl Iterator<Item = T>,
    size: usize,
) -> impl Iterator<Item = Vec<T>> {
    std::iter::from_fn(move || {
        let (mut chunk, mut bytes) = (Vec::new(), 0);
        while bytes < size
            && let Some(item) = items.next()
        {
            bytes += encoded_size(&item);
            chunk.push(item);
        }
        (!chunk.is_empty()).then_some(chunk)
    })
}
