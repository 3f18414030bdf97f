//! Names and paths, each stored once and known by a number.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

/// What a text takes beside its bytes: its bound, and its place in the index.
pub(crate) const TEXT_BYTES: usize = 20;

/// Two of one [`Texts`] are equal if their texts are. Their order means nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct TextId(u32);

impl TextId {
    pub(crate) const EMPTY: Self = Self(0);

    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }

    /// This one, unless it is empty.
    pub(crate) fn or(self, other: Self) -> Self {
        if self == Self::EMPTY { other } else { self }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Texts {
    text: String,
    /// Where each begins, and then where the last ends.
    bounds: Vec<usize>,
    /// Of all but the empty one.
    index: HashTable<TextId>,
    hasher: RandomState,
}

impl Default for Texts {
    fn default() -> Self {
        Self {
            text: String::new(),
            bounds: vec![0, 0],
            index: HashTable::new(),
            hasher: RandomState::default(),
        }
    }
}

fn bytes_of<'a>(text: &'a str, bounds: &[usize], id: TextId) -> &'a [u8] {
    &text.as_bytes()[bounds[id.index()]..bounds[id.index() + 1]]
}

impl Texts {
    /// With the empty one.
    pub(crate) fn len(&self) -> usize {
        self.bounds.len() - 1
    }

    pub(crate) fn bytes(&self) -> usize {
        self.text.len() + TEXT_BYTES * self.len()
    }

    #[inline]
    pub(crate) fn get(&self, id: TextId) -> &str {
        &self.text[self.bounds[id.index()]..self.bounds[id.index() + 1]]
    }

    pub(crate) fn find(&self, text: &str) -> Option<TextId> {
        if text.is_empty() {
            return Some(TextId::EMPTY);
        }
        let is_it = |id: &TextId| bytes_of(&self.text, &self.bounds, *id) == text.as_bytes();
        self.index.find(self.hasher.hash_one(text.as_bytes()), is_it).copied()
    }

    pub(crate) fn insert(&mut self, text: &str) -> TextId {
        if text.is_empty() {
            return TextId::EMPTY;
        }
        if self.index.len() == self.index.capacity() {
            self.grow_index();
        }
        let (new, hash) = (TextId(self.len() as u32), |bytes: &[u8]| self.hasher.hash_one(bytes));
        let stored = |id: &TextId| bytes_of(&self.text, &self.bounds, *id);
        match self.index.entry(
            hash(text.as_bytes()),
            |id| stored(id) == text.as_bytes(),
            |id| hash(stored(id)),
        ) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(place) => {
                place.insert(new);
                self.text.push_str(text);
                self.bounds.push(self.text.len());
                new
            }
        }
    }

    /// In the order of the texts. The table's own growth would miss the cache twice for each.
    fn grow_index(&mut self) {
        self.index = HashTable::new();
        self.index = HashTable::with_capacity(self.len() * 3 / 2 + 16);
        let hash = |id: &TextId| self.hasher.hash_one(bytes_of(&self.text, &self.bounds, *id));
        for id in (1..self.bounds.len() as u32 - 1).map(TextId) {
            self.index.insert_unique(hash(&id), id, hash);
        }
    }
}

/// What the numbers of some texts have become among others.
pub(crate) struct TextCopies<'a> {
    from: &'a Texts,
    copies: Vec<u32>,
}

impl<'a> TextCopies<'a> {
    pub(crate) fn of(from: &'a Texts) -> Self {
        Self { from, copies: vec![0; from.len()] }
    }

    pub(crate) fn get(&mut self, id: TextId, to: &mut Texts) -> TextId {
        let copy = &mut self.copies[id.index()];
        if *copy == 0 {
            *copy = to.insert(self.from.get(id)).0;
        }
        TextId(*copy)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_text_has_one_number_and_reads_back(all in prop::collection::vec("[aé]{0,7}", 0..300)) {
            let (mut texts, mut model) = (Texts::default(), indexmap::IndexSet::from([""]));
            for text in &all {
                prop_assert_eq!(texts.find(text).map(TextId::index), model.get_index_of(&**text));
                let id = texts.insert(text);
                prop_assert_eq!((id.index(), texts.get(id)), (model.insert_full(text).0, &**text));
            }
        }
    }
}
