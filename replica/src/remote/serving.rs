//! What a proxy may ask of its gateway, and the answers.

use std::sync::Arc;

use entente_core::NodeId;
use entente_txn::internal::{Span, WriteSet};
use entente_txn::limits::{MAX_KEY, MAX_TABLE_NAME};
use entente_txn::{Conflict, TransactionId};

use super::wire::{Answer, Call, MAX_CALL, PAGE, Query};
use crate::protocol::Advance;
use crate::state::{Add, Command, Data, first_in};

/// Why a client gets no backup. It is refused at both ends.
pub(super) const NO_BACKUP: &str = "only a member or an operator may take a backup";

/// Says why `from` may not make a call of `size` bytes. `data` is the gateway's copy.
pub(super) fn check(from: NodeId, call: &Call, size: usize, data: &Data) -> Result<(), String> {
    if size > MAX_CALL {
        return Err(format!("a call of {size} bytes is too large: the limit is {MAX_CALL}"));
    }
    match call {
        Call::Submit(command) if !may_submit(from, command, data) => {
            Err(format!("node {from} keeps no copy of the store, and may only act on its own transactions"))
        }
        Call::Read(Query { span: Some(span), .. }) | Call::Watch { span, .. } => check_span(from, span),
        _ => Ok(()),
    }
}

fn may_submit(from: NodeId, command: &Command, data: &Data) -> bool {
    let is_own = |id: &TransactionId| id.origin.id == from;
    match command {
        Command::Commit(attempt, _) | Command::Prepare(attempt, _) | Command::Add(Add { attempt, .. }) => {
            is_own(&attempt.id) && is_own(&attempt.age)
        }
        // Anyone may propose to abort a transaction that is decided in the log, since the first decision stands.
        // For any other transaction that would force an outcome.
        Command::Decide { id, commit, .. } => {
            let is_decided_here =
                data.outcomes.is_enrolled(id.origin) || (id.origin.id.is_client() && !from.is_client());
            is_own(id) || (!commit && is_decided_here)
        }
        Command::Recall(_) => true,
        Command::Finish(id) | Command::Release(id) => is_own(id),
        Command::Enrol(member) | Command::Register { client: member, .. } => member.id == from,
        Command::SetVoters(_)
        | Command::Renumber(_)
        | Command::SetQuota(_)
        | Command::Reading(_)
        | Command::Expire(_) => false,
    }
}

fn check_span(from: NodeId, span: &Span) -> Result<(), String> {
    if span.start > span.end || span.start.len().max(span.end.len()) > MAX_TABLE_NAME + MAX_KEY + 3 {
        Err("the range ends before it starts, or has a bound that is longer than any key".into())
    } else if !from.may_operate() && span.end > span.start.table_span().end {
        // Only a backup reads across tables.
        Err(NO_BACKUP.into())
    } else {
        Ok(())
    }
}

/// Answers a query from a snapshot.
pub(super) fn read(query: &Query, data: &Data) -> Answer {
    let revision = data.revision;
    if let Some(so_far) = &query.so_far {
        // The check for changes only finds rows that are newer than what was read, so it can't look back.
        if revision < so_far.reads.revision {
            let why = "the node that served its reads is gone, and the next has an older copy";
            return Answer::Conflict(Conflict::Interrupted(why.into()));
        }
        if let Some(conflict) = data.conflict(so_far) {
            return Answer::Conflict(conflict);
        }
    }
    let Some(span) = &query.span else { return Answer::Rows { revision, rows: Vec::new(), more: false } };
    if query.heeds_prepared
        && let Some((id, _)) = data.prepared.iter().find(|(_, held)| first_in(&held.writes, span).is_some())
    {
        return Answer::Prepared { revision, id: *id };
    }
    let (mut stored, mut rows, mut size) = (data.rows.scan(span).take(query.limit).peekable(), Vec::new(), 0);
    while let Some((key, row)) = stored.next_if(|_| size < PAGE) {
        size += row_size(key.len(), row.value.len());
        rows.push((key.clone(), row.value.clone()));
    }
    Answer::Rows { revision, rows, more: stored.peek().is_some() }
}

/// What a row counts towards a page. Tiny rows count for more than their bytes, which bounds their number.
fn row_size(key: usize, value: usize) -> usize {
    64 + key + value
}

/// Cuts the changes for a watch down to its range, and to about a page. A revision is never split.
pub(super) fn changes(advance: Advance, span: &Span) -> Answer {
    let Advance::Changes { changes: all, mut seen } = advance else { return Answer::Changes(advance) };
    let (mut changes, mut size) = (Vec::new(), 0);
    for (revision, writes) in all {
        if size >= PAGE {
            seen = revision - 1;
            break;
        }
        let within: WriteSet =
            writes.range(span.clone()).map(|(key, it)| (key.clone(), it.clone())).collect();
        let sizes = within.iter().map(|(key, it)| row_size(key.len(), it.as_ref().map_or(0, |it| it.len())));
        size += sizes.sum::<usize>();
        changes.push((revision, Arc::new(within)));
    }
    Answer::Changes(Advance::Changes { changes, seen })
}
