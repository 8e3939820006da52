//! Finding out who holds names and who waits for them.
//!
//! Only a claimant's own node knows its owner and its token, and whether a name that it has is held or only cached. So
//! the leader first finds the nodes that have anything to do with each name, and then asks those. A coordinator has
//! them in its table. Under a peer algorithm any member may.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::{Bound, RangeInclusive};

use entente_core::{FencingToken, NodeId, Service};
use entente_mutex_algos::Name;
use entente_mutex_algos::algorithms::AnyAlgorithm;
use entente_mutex_algos::internal::claimants;
use entente_mutex_algos::locks::Claim;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use super::inspection::{Claimant, LockState};
use super::kind::LockKind;
use crate::cluster::calls::{ANSWER_TIMEOUT, Call};
use crate::node::Node;
use crate::node::host::recall_loans;

/// The most names that one step looks at, so that heartbeats needn't wait for a million locks.
const SCANNED: usize = 4096;
/// A page ends once its names have this many nodes between them.
const PAGE: usize = 512;
/// About how many holds, and how many waits, are listed in one page. It keeps an answer to a few megabytes.
const LISTED_IN_PAGE: usize = 8192;

/// The tokens of some of one node's holds of a name. A node's tokens rise, so no later hold is among them.
pub(crate) type Tokens = RangeInclusive<FencingToken>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Selection {
    One(Name),
    /// The names with this prefix that come after this one.
    Page(String, Option<Name>),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Page<T> {
    pub(super) names: Vec<T>,
    /// The name after which the next page begins, unless this is the last.
    pub(super) next: Option<Name>,
}

/// A name that is in use.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Found {
    pub(super) state: LockState,
    /// Every hold, whether the state lists it or not.
    pub(super) holds: Vec<(NodeId, Tokens)>,
}

/// One node's claims on one name.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Claims {
    holds: Vec<Claimant>,
    waits: Vec<Claimant>,
    /// How many there are of each in all.
    counts: (usize, usize),
    tokens: Option<Tokens>,
}

/// The nodes that may have a claim on a name, each with whether that may be a hold.
pub(super) type Suspects = BTreeMap<NodeId, bool>;

/// Cuts a page from `names`, which are in order. `pick` gives what is kept of one, and how much of the page that fills.
fn page<'a, N, T>(
    names: impl Iterator<Item = (&'a Name, N)>,
    prefix: &str,
    mut pick: impl FnMut(&Name, N) -> Option<(T, usize)>,
) -> Page<T> {
    let (mut page, mut filled) = (Page { names: Vec::new(), next: None }, 0);
    for (scanned, (name, with)) in names.enumerate() {
        if scanned == SCANNED || filled >= PAGE {
            return page;
        }
        if let Some((kept, size)) = name.as_str().starts_with(prefix).then(|| pick(name, with)).flatten() {
            page.names.push(kept);
            filled += size;
        }
        page.next = Some(name.clone());
    }
    Page { next: None, ..page }
}

/// The next names that this node holds or waits for.
pub(crate) fn own_names(node: &Node, prefix: &str, after: Option<&Name>) -> Page<Name> {
    node.runner().turn(|turn| {
        let locks = turn.protocol().service();
        let names = locks.names_from(after.map_or(Bound::Unbounded, Bound::Excluded)).map(|name| (name, ()));
        page(names, prefix, |name, ()| (locks.count_claims(name) != (0, 0)).then(|| (name.clone(), 1)))
    })
}

/// This node's claims on each of `names`, with at most `most` holds and as many waits listed.
pub(crate) fn own_claims(node: &Node, names: &[Name], most: usize) -> Vec<Claims> {
    let of_one = |name: &Name| {
        node.runner().turn(|turn| {
            // If the node has been paused, this ends its holds.
            turn.tick();
            recall_loans(turn, Some(name));
            let (locks, most) = (turn.protocol().service(), most.min(LockState::MAX_LISTED));
            let describe = |claim: Claim<'_>| Claimant {
                node: node.id(),
                process: node.parts().process.clone(),
                owner: claim.owner,
                owner_name: locks.label(claim.ticket).map(str::to_owned),
                exclusive: claim.mode.is_exclusive(),
                permits: claim.mode.units(),
                token: claim.token,
                duration: turn.now() - claim.since,
            };
            let tokens = || locks.holds_of(name).filter_map(|hold| hold.token);
            Claims {
                holds: locks.holds_of(name).take(most).map(describe).collect(),
                waits: locks.waits_for(name).take(most).map(describe).collect(),
                counts: locks.count_claims(name),
                tokens: tokens().next().zip(tokens().next_back()).map(|(first, last)| first..=last),
            }
        })
    };
    names.iter().map(of_one).collect()
}

/// Where the claims on names are known.
enum Source {
    Coordinator(Page<(Name, Suspects)>),
    Members(Vec<NodeId>),
}

/// Reads the coordinator's table, or the view. Either way no other node has a valid guard. It is `None` if this node
/// can't vouch for that.
fn source(node: &Node, selection: &Selection) -> Option<Source> {
    node.runner().turn(|turn| {
        turn.tick();
        let (view, locks) = (turn.protocol().serving()?, turn.protocol().service());
        let AnyAlgorithm::Centralized(table) = locks.algorithm() else {
            return (!locks.is_coordinated()).then(|| Source::Members(view.ids().collect()));
        };
        let suspects = |name: &Name, nodes| {
            let mut suspects = Suspects::new();
            Iterator::for_each(nodes, |(node, holds): (NodeId, bool)| {
                *suspects.entry(node).or_default() |= holds
            });
            let size = suspects.len();
            Some(((name.clone(), suspects), size))
        };
        locks.is_granting().then(|| {
            Source::Coordinator(match selection {
                Selection::One(name) => {
                    let from_it = claimants(table, Bound::Included(name));
                    page(from_it.take(1).filter(|(found, _)| *found == name), "", suspects)
                }
                Selection::Page(prefix, after) => {
                    let from = after.as_ref().map_or(Bound::Unbounded, Bound::Excluded);
                    page(claimants(table, from), prefix, suspects)
                }
            })
        })
    })
}

/// At the leader: the selected names, each with the nodes that may have a claim on it.
pub(super) async fn suspects(node: &Node, selection: &Selection) -> Option<Page<(Name, Suspects)>> {
    let (members, prefix, after) = match (source(node, selection)?, selection) {
        (Source::Coordinator(page), _) => return Some(page),
        (Source::Members(members), Selection::One(name)) => {
            let everyone = members.into_iter().map(|member| (member, true)).collect();
            return Some(Page { names: vec![(name.clone(), everyone)], next: None });
        }
        (Source::Members(members), Selection::Page(prefix, after)) => (members, prefix, after),
    };
    let call = Call::Names(prefix.clone(), after.clone());
    let pages =
        join_all(members.iter().map(|member| node.call::<Page<Name>>(*member, &call, ANSWER_TIMEOUT)));
    let pages: Vec<_> = pages.await.into_iter().collect::<Option<_>>()?;
    // Only up to the first page's end has every member been heard.
    let (end, mut merged) =
        (pages.iter().filter_map(|it| it.next.clone()).min(), BTreeMap::<_, Suspects>::new());
    for (member, page) in members.into_iter().zip(pages) {
        for name in page.names.into_iter().filter(|name| end.as_ref().is_none_or(|end| name <= end)) {
            merged.entry(name).or_default().insert(member, true);
        }
    }
    let page = page(merged.iter(), "", |name, nodes| Some(((name.clone(), nodes.clone()), nodes.len())));
    Some(Page { next: page.next.or(end), ..page })
}

/// At the leader: who holds the selected names and who waits. It is `None` if this node can't tell yet.
pub(crate) async fn survey(node: &Node, selection: &Selection) -> Option<Page<Found>> {
    let Page { names, next } = suspects(node, selection).await?;
    let mut asked = BTreeMap::<NodeId, Vec<usize>>::new();
    for (place, (_, suspects)) in names.iter().enumerate() {
        suspects.keys().for_each(|suspect| asked.entry(*suspect).or_default().push(place));
    }
    let most = (LISTED_IN_PAGE / asked.values().map(Vec::len).sum::<usize>().max(1)).max(1);
    let calls = asked.iter().map(async |(suspect, places)| {
        let call = Call::Claims(places.iter().map(|place| names[*place].0.clone()).collect(), most);
        node.call::<Vec<Claims>>(*suspect, &call, ANSWER_TIMEOUT).await
    });
    let answers = join_all(Vec::from_iter(calls)).await;

    let mut found: Vec<_> = names.iter().map(|(name, _)| Found::nothing(name)).collect();
    for ((suspect, places), answer) in asked.iter().zip(answers) {
        let mut claims = answer.into_iter().flatten();
        places.iter().for_each(|&it| found[it].add(*suspect, names[it].1[suspect], claims.next()));
    }
    found.iter_mut().for_each(Found::put_in_order);
    found.retain(|it| !(it.state.is_free() && it.state.waiters.is_empty() && it.state.unlisted_waiters == 0));
    Some(Page { names: found, next })
}

impl Found {
    pub(super) fn nothing(name: &Name) -> Self {
        let state = LockState {
            kind: LockKind::of(name).unwrap_or(LockKind::Lock),
            name: name.to_string(),
            holders: Vec::new(),
            waiters: Vec::new(),
            unlisted_holders: 0,
            unlisted_waiters: 0,
            silent: Vec::new(),
        };
        Self { state, holds: Vec::new() }
    }

    /// Adds a node's answer, or its silence.
    fn add(&mut self, node: NodeId, may_hold: bool, claims: Option<Claims>) {
        let state = &mut self.state;
        match claims {
            Some(Claims { holds, waits, counts, tokens }) => {
                state.unlisted_holders += counts.0.saturating_sub(holds.len());
                state.unlisted_waiters += counts.1.saturating_sub(waits.len());
                state.holders.extend(holds);
                state.waiters.extend(waits);
                self.holds.extend(tokens.map(|tokens| (node, tokens)));
            }
            None if may_hold => state.silent.push(node),
            None => state.unlisted_waiters += 1,
        }
    }

    fn put_in_order(&mut self) {
        let LockState { holders, waiters, unlisted_holders, unlisted_waiters, .. } = &mut self.state;
        holders.sort_by_key(|holder| holder.token);
        // Nodes answer at different moments, so a lock that was passed on meanwhile may show at both ends.
        if let Some(last) = holders.iter().rposition(|holder| holder.exclusive) {
            holders.drain(..if last + 1 == holders.len() { last } else { last + 1 });
        }
        waiters.sort_by_key(|waiter| Reverse(waiter.duration));
        for (listed, unlisted) in [(holders, unlisted_holders), (waiters, unlisted_waiters)] {
            *unlisted += listed.len().saturating_sub(LockState::MAX_LISTED);
            listed.truncate(LockState::MAX_LISTED);
        }
    }
}
