//! The holders of one resource, and those who wait for it.
//!
//! The waiters are kept by mode, and nearly every question is answered by the first of each mode. So joining,
//! leaving and serving a queue take logarithmic time, however long it is.

use std::collections::BTreeMap;

use super::Mode;
use crate::store::scheduler::Slot;

/// A position in a queue. A new request has its ticket here, and an upgrade that of the request that it passes.
/// The second number orders the upgrades that pass the same request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place(i64, i64);

impl Place {
    const FRONT: Self = Self(i64::MIN, i64::MIN);
    const BACK: Self = Self(i64::MAX, i64::MAX);
}

/// A map from the holders to their modes. Most locks have only one, which is kept where it costs least.
#[derive(Default)]
struct Holders {
    one: Option<(Slot, Mode)>,
    others: BTreeMap<Slot, Mode>,
}

impl Holders {
    #[inline]
    fn get(&self, owner: Slot) -> Option<Mode> {
        match self.one {
            Some((one, mode)) if one == owner => Some(mode),
            _ => self.others.get(&owner).copied(),
        }
    }

    #[inline]
    fn insert(&mut self, owner: Slot, mode: Mode) -> Option<Mode> {
        match self.one {
            Some((one, _)) if one != owner => self.others.insert(owner, mode),
            None if self.others.contains_key(&owner) => self.others.insert(owner, mode),
            _ => self.one.replace((owner, mode)).map(|(_, held)| held),
        }
    }

    #[inline]
    fn remove(&mut self, owner: Slot) -> Option<Mode> {
        self.one
            .take_if(|(one, _)| *one == owner)
            .map(|(_, held)| held)
            .or_else(|| self.others.remove(&owner))
    }

    fn len(&self) -> usize {
        usize::from(self.one.is_some()) + self.others.len()
    }
}

#[derive(Default)]
pub(super) struct Lock {
    holders: Holders,
    /// How many hold each mode, so that a request need not look at each holder.
    counts: [u32; 5],
    /// The waiters, by the mode that each will hold once it is granted.
    queue: BTreeMap<(Mode, Place), Slot>,
    last_ticket: i64,
}

fn conflicts_of(mode: Mode) -> impl Iterator<Item = Mode> {
    Mode::ALL.into_iter().filter(move |other| !other.is_compatible_with(mode))
}

impl Lock {
    pub(super) fn mode_of(&self, owner: Slot) -> Option<Mode> {
        self.holders.get(owner)
    }

    pub(super) fn holders(&self) -> impl Iterator<Item = (Slot, Mode)> {
        self.holders.one.into_iter().chain(self.holders.others.iter().map(|(&holder, &mode)| (holder, mode)))
    }

    pub(super) fn waiters(&self) -> impl Iterator<Item = Slot> {
        self.queue.values().copied()
    }

    pub(super) fn has_waiters(&self) -> bool {
        !self.queue.is_empty()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.holders.len() == 0 && self.queue.is_empty()
    }

    /// Whether anyone holds or wants it in a mode that conflicts with `mode`.
    pub(super) fn keeps_out(&self, mode: Mode) -> bool {
        !self.holders_allow(None, mode) || self.first_conflict(mode).is_some()
    }

    /// The waiters for `mode` that are ahead of `place`, in order.
    fn ahead(&self, mode: Mode, place: Place) -> impl DoubleEndedIterator<Item = (Place, Slot)> {
        self.queue.range((mode, Place::FRONT)..(mode, place)).map(|(&(_, place), &waiter)| (place, waiter))
    }

    /// The place of the first waiter that conflicts with `mode`.
    fn first_conflict(&self, mode: Mode) -> Option<Place> {
        let first = |other| Some(self.ahead(other, Place::BACK).next()?.0);
        self.has_waiters().then(|| conflicts_of(mode).filter_map(first).min())?
    }

    fn holders_allow(&self, held: Option<Mode>, mode: Mode) -> bool {
        conflicts_of(mode).all(|other| self.counts[other as usize] == u32::from(held == Some(other)))
    }

    /// Whether a request conflicts with no holder, and with no waiter ahead of `place`.
    fn may_grant(&self, held: Option<Mode>, mode: Mode, place: Place) -> bool {
        self.holders_allow(held, mode) && self.first_conflict(mode).is_none_or(|first| first >= place)
    }

    /// Where a request joins the queue. A new request goes last. An upgrade goes before the first waiter that
    /// conflicts with the lock that it already holds, since behind that waiter the two would be deadlocked.
    /// It passes no other new request: a stream of owners who each read a record and then write it would
    /// otherwise keep a scan of the table waiting for ever.
    fn place(&self, held: Option<Mode>) -> Place {
        let ticket = self.last_ticket + 1;
        match held.and_then(|held| self.first_conflict(held)) {
            None => Place(ticket, i64::MAX),
            Some(Place(passed, i64::MAX)) => Place(passed, ticket),
            Some(Place(passed, _)) => Place(passed, -ticket),
        }
    }

    /// Grants `mode` to an owner that has `held`, unless it would have to wait.
    pub(super) fn try_grant(&mut self, owner: Slot, held: Option<Mode>, mode: Mode) -> bool {
        let is_alone = self.holders.len() == usize::from(held.is_some()) && !self.has_waiters();
        let free = is_alone || self.may_grant(held, mode, self.place(held));
        if free {
            self.grant(owner, mode);
        }
        free
    }

    fn grant(&mut self, owner: Slot, mode: Mode) {
        if let Some(held) = self.holders.insert(owner, mode) {
            self.counts[held as usize] -= 1;
        }
        self.counts[mode as usize] += 1;
    }

    pub(super) fn enqueue(&mut self, owner: Slot, held: Option<Mode>, mode: Mode) -> Place {
        let place = self.place(held);
        self.last_ticket += 1;
        self.queue.insert((mode, place), owner);
        place
    }

    pub(super) fn dequeue(&mut self, mode: Mode, place: Place) {
        self.queue.remove(&(mode, place));
    }

    pub(super) fn release(&mut self, owner: Slot) {
        if let Some(held) = self.holders.remove(owner) {
            self.counts[held as usize] -= 1;
        }
    }

    /// Grants each request that conflicts with no holder and with none before it. `granted` is told the
    /// owner, and whether it is a new holder.
    pub(super) fn serve(&mut self, mut granted: impl FnMut(Slot, bool)) {
        while self.has_waiters() {
            let grantable = |mode| {
                let (place, owner) = self.ahead(mode, Place::BACK).next()?;
                self.may_grant(self.mode_of(owner), mode, place).then_some((place, mode, owner))
            };
            let Some((place, mode, owner)) = Mode::ALL.into_iter().filter_map(grantable).min() else {
                return;
            };
            granted(owner, self.mode_of(owner).is_none());
            self.dequeue(mode, place);
            self.grant(owner, mode);
        }
    }

    /// Enough of the owners that a waiter waits for to find any deadlock that it is in.
    ///
    /// Those ahead in the queue wait for nothing but the holders, so a waiter that conflicts with every holder
    /// needs no edge to them. Any other waiter reaches the holders through the first of each mode that it may
    /// not pass. So no path runs along the queue, and an owner that merely stands in it is on no cycle.
    pub(super) fn blockers(&self, owner: Slot, mode: Mode, place: Place) -> Vec<Slot> {
        let blockers = self.conflicting_holders(owner, mode);
        let others = self.holders.len() - usize::from(self.mode_of(owner).is_some());
        if blockers.len() == others {
            return blockers;
        }
        distinct(blockers, conflicts_of(mode).filter_map(|other| self.ahead(other, place).next()))
    }

    /// The owners whose ages a policy of prevention must compare with a waiter's. Those before the nearest
    /// exclusive request are left out, since that request has been compared with them all, unless it `is_exempt`.
    pub(super) fn rivals(
        &self,
        owner: Slot,
        mode: Mode,
        place: Place,
        is_exempt: impl Fn(Slot) -> bool,
    ) -> Vec<Slot> {
        let nearest = self.ahead(Mode::Exclusive, place).rfind(|&(_, waiter)| !is_exempt(waiter));
        let nearest = nearest.map_or(Place::FRONT, |(at, _)| at);
        let ahead = |other| self.ahead(other, place).rev().take_while(move |(at, _)| *at >= nearest);
        distinct(self.conflicting_holders(owner, mode), conflicts_of(mode).flat_map(ahead))
    }

    fn conflicting_holders(&self, owner: Slot, mode: Mode) -> Vec<Slot> {
        if self.holders_allow(self.mode_of(owner), mode) {
            return Vec::new();
        }
        let conflicting = self.holders().filter(|&(it, held)| it != owner && !held.is_compatible_with(mode));
        conflicting.map(|(holder, _)| holder).collect()
    }
}

fn distinct(mut holders: Vec<Slot>, waiters: impl Iterator<Item = (Place, Slot)>) -> Vec<Slot> {
    holders.extend(waiters.map(|(_, waiter)| waiter));
    holders.sort_unstable();
    holders.dedup();
    holders
}
