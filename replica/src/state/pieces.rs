//! The state as a series of pieces, which is how it goes to a disk, a peer or a backup.

use std::sync::Arc;

use entente_core::Member;
use entente_txn::TransactionId;
use entente_txn::bytes::Bytes;
use entente_txn::key::Key;
use entente_txn::writes::WriteSet;
use serde::{Deserialize, Serialize};

use super::ledger::{Life, Page};
use super::{Claim, Footprint, Origin, Roster, Row, State};
use crate::limits::encoded_size;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Piece {
    Head { revision: u64, clock: u64, roster: Option<Arc<Roster>> },
    Row(Key, Row),
    Prepared(TransactionId, Arc<Footprint>),
    Claim(TransactionId, Claim),
    Page(Member, u64, Page),
    Life(Member, Life),
    Unfinished(TransactionId, Bytes),
    Revision(Arc<WriteSet>),
    Origin(Origin),
}

impl State {
    pub(crate) fn pieces(&self) -> impl Iterator<Item = Piece> + Send {
        let (data, ledger) = (&self.data, &self.data.ledger);
        std::iter::once(Piece::Head {
            revision: data.revision,
            clock: data.clock,
            roster: data.roster.clone(),
        })
        .chain(data.origin.map(Piece::Origin))
        .chain(data.rows.iter().map(|(key, row)| Piece::Row(key.clone(), row.clone())))
        .chain(data.prepared.iter().map(|(id, held)| Piece::Prepared(*id, held.clone())))
        .chain(data.claims.iter().map(|(age, claim)| Piece::Claim(*age, claim.clone())))
        .chain(ledger.pages.iter().map(|((life, number), page)| Piece::Page(*life, *number, *page)))
        .chain(ledger.lives.iter().map(|(member, life)| Piece::Life(*member, *life)))
        .chain(ledger.unfinished.iter().map(|(id, note)| Piece::Unfinished(*id, note.clone())))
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
                Piece::Row(key, row) => data.rows.insert_mut(key, row),
                Piece::Prepared(id, held) => data.prepared.insert_mut(id, held),
                Piece::Claim(age, claim) => data.claims.insert_mut(age, claim),
                Piece::Page(life, number, page) => data.ledger.pages.insert_mut((life, number), page),
                Piece::Life(member, life) => data.ledger.lives.insert_mut(member, life),
                Piece::Unfinished(id, note) => data.ledger.unfinished.insert_mut(id, note),
                Piece::Revision(writes) => self.history.push(writes),
                Piece::Origin(origin) => data.origin = Some(origin),
            }
        }
    }
}

/// Gathers items into runs, each of which ends with the item that takes it to `size` bytes.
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
