//! A set that numbers its items, and finds most of them without hashing.

use std::hash::{BuildHasher, Hash};

use foldhash::fast::RandomState;
use hashbrown::HashTable;

/// An entry of a table of numbers, when that is half full.
pub(crate) const INDEX_BYTES: usize = 12;
const NONE: u32 = u32::MAX;

pub(crate) trait Dense: Copy + Eq + Hash {
    /// A small number that few other items have, such as the id of a function's name.
    fn slot(&self) -> usize;
}

/// The first item with each slot is found in an array. Items that come together have slots that lie together, so this
/// stays in the cache where a hash table of millions would not.
#[derive(Clone, Debug)]
pub(crate) struct DenseSet<T> {
    items: Vec<T>,
    firsts: Vec<u32>,
    others: HashTable<u32>,
    hasher: RandomState,
    /// How many items those two know. The rest are added when one is next looked for.
    indexed: usize,
}

impl<T> Default for DenseSet<T> {
    fn default() -> Self {
        Self::of_distinct(Vec::new())
    }
}

impl<T> DenseSet<T> {
    pub(crate) fn of_distinct(items: Vec<T>) -> Self {
        Self {
            items,
            firsts: Vec::new(),
            others: HashTable::new(),
            hasher: RandomState::default(),
            indexed: 0,
        }
    }

    /// For an item that is known to be new.
    pub(crate) fn push(&mut self, item: T) -> u32 {
        self.items.push(item);
        self.items.len() as u32 - 1
    }

    pub(crate) fn into_items(self) -> Vec<T> {
        self.items
    }

    /// With room for an index that is yet to be made.
    pub(crate) fn bytes(&self) -> usize {
        let index_bytes = size_of_val(&self.firsts[..]) + INDEX_BYTES * self.others.len();
        size_of_val(&self.items[..]) + index_bytes + INDEX_BYTES * (self.items.len() - self.indexed)
    }
}

impl<T: Dense> DenseSet<T> {
    pub(crate) fn insert(&mut self, item: T) -> u32 {
        while let Some(&unindexed) = self.items.get(self.indexed) {
            self.find_or_index(unindexed);
            self.indexed += 1;
        }
        let number = self.find_or_index(item);
        if number as usize == self.indexed {
            self.items.push(item);
            self.indexed += 1;
        }
        number
    }

    fn find_or_index(&mut self, item: T) -> u32 {
        let (new, slot) = (self.indexed as u32, item.slot());
        if slot >= self.firsts.len() {
            self.firsts.resize(slot + 1, NONE);
        }
        let (first, stored) = (&mut self.firsts[slot], |number: &u32| &self.items[*number as usize]);
        if *first == NONE {
            *first = new;
        } else if *stored(first) != item {
            let hash = |item: &T| self.hasher.hash_one(item);
            let entry =
                self.others.entry(hash(&item), |other| *stored(other) == item, |other| hash(stored(other)));
            return *entry.or_insert(new).get();
        }
        *first
    }
}

impl<T> std::ops::Deref for DenseSet<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.items
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    impl Dense for [u8; 2] {
        fn slot(&self) -> usize {
            self[0].into()
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn an_item_keeps_its_number(items in prop::collection::vec(([0..9u8, 0..9u8], any::<bool>()), 0..200)) {
            let (mut set, mut model) = (DenseSet::default(), indexmap::IndexSet::new());
            for (item, is_pushed) in items {
                let (expected, is_new) = model.insert_full(item);
                let number = if is_new && is_pushed { set.push(item) } else { set.insert(item) };
                prop_assert_eq!(number as usize, expected);
            }
            prop_assert!(set.iter().eq(&model));
        }
    }
}
