//! Which names are worth caching: those that this node has released before, and not long ago.
//!
//! A name that is used once would only push others out of the cache, and stay in the coordinator's table meanwhile. So
//! its first release just marks it in a Bloom filter, which caches call a doorkeeper. A name that is mistaken for a
//! known one is cached, which does no harm.
//!
//! Nor is it worth caching the last name that was released to a waiting node. That node tends to be back in a moment,
//! and would then wait for two more messages. On a busy core it could wait for a whole time slice, since a thread that
//! takes a cached lock again and again never blocks.

use std::time::Duration;

use entente_core::Time;
use entente_mutex_algos::Name;
use entente_mutex_algos::internal::hash_of;

/// The doorkeeper remembers no more names than this, however large the cache is.
const MAX_NAMES: usize = 1 << 20;
/// How many names share one word of a filter.
const NAMES_IN_WORD: usize = 2;
/// How long a name counts as contended after it was passed to another node.
const CONTENDED_FOR: Duration = Duration::from_millis(10);

pub(crate) struct Doorkeeper {
    /// Two filters, word by word: the one that is being filled, and the last that was. It is empty until first used.
    words: Vec<[u64; 2]>,
    /// How many names a filter takes, and how many the newer one has.
    capacity: usize,
    marked: usize,
    /// The last name that was passed to another node, and until when it counts as contended.
    contended: Option<(Name, Time)>,
}

impl Doorkeeper {
    /// One that remembers at least the last `names` names.
    pub(crate) fn new(names: usize) -> Self {
        let capacity = names.clamp(1024, MAX_NAMES).next_power_of_two();
        Self { words: Vec::new(), capacity, marked: 0, contended: None }
    }

    pub(crate) fn note_contended(&mut self, name: &Name, now: Time) {
        self.contended = Some((name.clone(), now + CONTENDED_FOR));
    }

    #[inline]
    pub(crate) fn is_contended(&self, name: &Name, now: Time) -> bool {
        self.contended.as_ref().is_some_and(|(contended, until)| now < *until && contended == name)
    }

    /// Marks a name, and says whether it was marked already.
    #[inline]
    pub(crate) fn knows(&mut self, name: &Name) -> bool {
        if self.words.is_empty() || self.marked == self.capacity {
            self.age();
        }
        let hash = hash_of(name).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let bits = [58, 52, 46, 40].into_iter().fold(0, |bits, shift| bits | 1 << (hash >> shift & 63));
        let [newer, older] = &mut self.words[(hash >> 20) as usize & (self.capacity / NAMES_IN_WORD - 1)];
        let (is_in_newer, is_in_older) = (*newer & bits == bits, *older & bits == bits);
        *newer |= bits;
        self.marked += usize::from(!is_in_newer);
        is_in_newer || is_in_older
    }

    /// Forgets the older filter, and begins a new one.
    #[cold]
    fn age(&mut self) {
        self.words.resize(self.capacity / NAMES_IN_WORD, [0; 2]);
        self.words.iter_mut().for_each(|words| *words = [0, words[0]]);
        self.marked = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn known(doorkeeper: &mut Doorkeeper, numbers: std::ops::Range<u32>) -> usize {
        numbers.filter(|number| doorkeeper.knows(&Name::new(&format!("order-{number}")).unwrap())).count()
    }

    #[test]
    fn it_knows_every_recent_name_and_hardly_any_new_or_old_one() {
        let doorkeeper = &mut Doorkeeper::new(1024);
        assert!(known(doorkeeper, 0..100_000) < 1000);
        assert_eq!(known(doorkeeper, 99_000..100_000), 1000);
        assert!(known(doorkeeper, 0..1000) < 20);
    }
}
