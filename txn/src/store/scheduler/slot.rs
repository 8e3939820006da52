//! Small numbers for the transactions that are open, so that finding one's state is an index.

use std::ops::{Index, IndexMut};

/// The index of an open transaction. It is reused once that transaction has ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Slot(u32);

/// State for each slot. It outlives the transaction, so that the next can use its allocations.
pub(crate) struct PerSlot<T>(Vec<T>);

impl<T> Default for PerSlot<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Default> PerSlot<T> {
    /// The state of a slot that may be new.
    pub(crate) fn reach(&mut self, slot: Slot) -> &mut T {
        if self.0.len() <= slot.0 as usize {
            self.0.resize_with(slot.0 as usize + 1, T::default);
        }
        &mut self[slot]
    }

    pub(crate) fn iter(&self) -> impl ExactSizeIterator<Item = &T> {
        self.0.iter()
    }
}

impl<T> Index<Slot> for PerSlot<T> {
    type Output = T;

    fn index(&self, slot: Slot) -> &T {
        &self.0[slot.0 as usize]
    }
}

impl<T> IndexMut<Slot> for PerSlot<T> {
    fn index_mut(&mut self, slot: Slot) -> &mut T {
        &mut self.0[slot.0 as usize]
    }
}

/// A slab: it stores each value in a free slot.
pub(crate) struct Slots<T> {
    values: PerSlot<Option<T>>,
    free: Vec<Slot>,
}

impl<T> Default for Slots<T> {
    fn default() -> Self {
        Self { values: PerSlot::default(), free: Vec::new() }
    }
}

impl<T> Slots<T> {
    pub(crate) fn insert(&mut self, value: T) -> Slot {
        let slot = self.free.pop().unwrap_or(Slot(self.values.0.len() as u32));
        *self.values.reach(slot) = Some(value);
        slot
    }

    pub(crate) fn remove(&mut self, slot: Slot) -> T {
        self.free.push(slot);
        self.values[slot].take().expect("the slot is in use")
    }

    pub(crate) fn get(&self, slot: Slot) -> Option<&T> {
        self.values[slot].as_ref()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Slot, &T)> {
        (0..).map(Slot).zip(self.values.iter()).filter_map(|(slot, value)| Some((slot, value.as_ref()?)))
    }
}

impl<T> Index<Slot> for Slots<T> {
    type Output = T;

    fn index(&self, slot: Slot) -> &T {
        self.values[slot].as_ref().expect("the slot is in use")
    }
}

impl<T> IndexMut<Slot> for Slots<T> {
    fn index_mut(&mut self, slot: Slot) -> &mut T {
        self.values[slot].as_mut().expect("the slot is in use")
    }
}
