//! The sites of whole functions. Code without lines has the same frames throughout, and so is named only once.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use foldhash::HashMap;
use profiler_model::FileOffset;

use super::queue::Location;
use super::site::Site;

/// For each body of code, by the start of each span: its end and its site.
#[derive(Default)]
pub(super) struct Spans(HashMap<Location, BTreeMap<u64, (u64, Rc<Site>)>>);

/// The start of its body of code, and how far into that it lies.
fn split(location: Location) -> Option<(Location, u64)> {
    match location {
        Location::Kernel { address, is_waiting } => {
            Some((Location::Kernel { address: 0, is_waiting }, address))
        }
        Location::Offset(binary, FileOffset(offset)) => {
            Some((Location::Offset(binary, FileOffset(0)), offset))
        }
        _ => None,
    }
}

impl Spans {
    pub(super) fn get(&self, location: Location) -> Option<&Rc<Site>> {
        let (code, position) = split(location)?;
        let (_, (end, site)) = self.0.get(&code)?.range(..=position).next_back()?;
        (position < *end).then_some(site)
    }

    /// False unless the span holds the location, which is in no other.
    pub(super) fn add(&mut self, location: Location, span: &Range<u64>, site: &Rc<Site>) -> bool {
        let new =
            split(location).filter(|(_, position)| span.contains(position) && self.get(location).is_none());
        new.map(|(code, _)| self.0.entry(code).or_default().insert(span.start, (span.end, site.clone())))
            .is_some()
    }

    pub(super) fn sites(&self) -> impl Iterator<Item = &Rc<Site>> {
        self.0.values().flat_map(BTreeMap::values).map(|(_, site)| site)
    }

    pub(super) fn retain(&mut self, keeps: impl Fn(&Site) -> bool) {
        self.0.retain(|_, spans| {
            spans.retain(|_, (_, site)| keeps(site));
            !spans.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use profiler_model::BinaryId;

    use super::*;

    #[test]
    fn a_span_serves_only_its_own_offsets_in_its_own_binary() {
        let (mut spans, site) = (Spans::default(), Site::named(Vec::new()));
        let at = |binary, offset| Location::Offset(BinaryId(binary), FileOffset(offset));
        assert_eq!(
            [30, 15, 16].map(|offset| spans.add(at(1, offset), &(10..20), &site)),
            [false, true, false]
        );
        let found = [at(1, 9), at(1, 10), at(1, 19), at(1, 20), at(2, 15)].map(|at| spans.get(at).is_some());
        assert_eq!(found, [false, true, true, false, false]);
    }
}
