//! The boxes of a flame graph, for the SVG file and the web page alike.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use profiler_proto::v1::{GroupBy, Kind, Row};

use crate::Measure;
use crate::accounting::Counts;
use crate::accounting::tree::Tree;
use crate::diff::{Change, Judge, Pair, Verdict};
use crate::profile::{Profile, Weight};
use crate::text::percent;

/// A box that is narrower than this part of the graph is left out. More are, if there would be too many.
const NARROWEST: f64 = 1.0 / 4000.0;
const MOST_BOXES: usize = 40_000;
const GREY: &str = "hsl(220,8%,87%)";

pub struct Flame {
    tree: Tree,
    measure: Measure,
    counts: Vec<Counts>,
    /// In a comparison, the earlier profile's.
    earlier: Option<(Vec<Counts>, Judge)>,
    /// In a comparison, both sides' together, so that what has gone is seen too.
    widths: Vec<f64>,
    /// They depend only on the path, and so outlast the profile.
    ids: Vec<u64>,
}

pub struct FlameBox<'a> {
    pub id: u64,
    /// `None` for the root, and for the box that stands for callees that are too narrow to draw.
    pub label: Option<&'a Row>,
    pub depth: usize,
    /// As parts of the graph's width.
    pub left: f64,
    pub width: f64,
    pub own: Weight,
    pub total: Weight,
    pub change: Option<Change>,
}

impl Flame {
    pub fn of(profile: &Profile, by: GroupBy) -> Self {
        let mut tree = Tree::default();
        let counts = tree.add(&profile.under_processes(), by, false);
        let widths = counts.iter().map(|counts| counts.on_stack.ns as f64).collect();
        Self { ids: ids(&tree), tree, measure: Measure::of(&profile.coverage), counts, earlier: None, widths }
    }

    pub fn comparing(pair: &Pair, by: GroupBy) -> Self {
        let mut tree = Tree::default();
        // Two runs of one program may well have two names.
        let is_one_program = [&pair.before, &pair.after].iter().all(|side| {
            side.threads().all(|thread| {
                side.threads().next().is_some_and(|first| first.process_name == thread.process_name)
            })
        });
        let [mut earlier, counts] = [&pair.before, &pair.after].map(|side| {
            if is_one_program {
                tree.add(side, by, false)
            } else {
                tree.add(&side.under_processes(), by, false)
            }
        });
        earlier.resize(tree.len(), Counts::default());
        let both = || earlier.iter().zip(&counts).map(|(old, new)| [old.on_stack, new.on_stack]);
        let widths = both().map(|[old, new]| old.ns as f64 * pair.factor + new.ns as f64).collect();
        let (judge, measure) = (pair.judge(both()), Measure::of(&pair.after.coverage));
        Self { ids: ids(&tree), tree, measure, counts, earlier: Some((earlier, judge)), widths }
    }

    /// A box's numbers, in words.
    pub fn describe(&self, each: &FlameBox) -> String {
        let (total, own) = (self.measure.amount(each.total.ns), self.measure.amount(each.own.ns));
        match &each.change {
            Some(change) => crate::diff::describe(change, &self.measure),
            None => {
                format!("{total}, {:.2}%; self {own}", percent(each.total.ns, self.counts[0].on_stack.ns))
            }
        }
    }

    /// What each colour of these boxes means.
    pub fn legend(&self, boxes: &[FlameBox]) -> Vec<(String, String)> {
        if self.earlier.is_some() {
            let colours = [
                ("more", change_colour(true, 1.0)),
                ("less", change_colour(false, 1.0)),
                ("same share, or noise", GREY.into()),
            ];
            return colours.map(|(meaning, colour)| (meaning.into(), colour)).into();
        }
        let kinds: BTreeSet<Kind> = boxes.iter().filter_map(|each| Some(each.label?.kind())).collect();
        let known = kinds.into_iter().filter(|kind| *kind != Kind::Unspecified);
        known.map(|kind| (kind.name().into(), colour(&Row { kind: kind.into(), ..Row::default() }))).collect()
    }

    /// The time of the samples that have such a label on their stack.
    pub fn matching_ns(&self, test: impl Fn(&Row) -> bool) -> u64 {
        let passes: Vec<bool> = self.tree.labels.iter().map(test).collect();
        let (mut is_inside, mut ns) = (vec![false; self.tree.len()], 0u64);
        for (node, parent, label) in self.nodes() {
            is_inside[node] = is_inside[parent] || passes[label];
            ns = ns.saturating_add(if is_inside[node] { self.counts[node].at_leaf.ns } else { 0 });
        }
        ns
    }

    fn nodes(&self) -> impl Iterator<Item = (usize, usize, usize)> {
        let node = |node| self.tree.parent_and_label(node).map(|(parent, label)| (node, parent, label));
        (1..self.tree.len()).filter_map(node)
    }

    /// The box with that id fills the width, as do its callers. Callers come before their callees.
    pub fn boxes(&self, zoom: Option<u64>) -> Vec<FlameBox<'_>> {
        let top = self.ids.iter().position(|id| Some(*id) == zoom).unwrap_or(0);
        let path = std::iter::successors(Some(top), |node| Some(self.tree.parent_and_label(*node)?.0));
        let path: Vec<usize> = path.collect();
        let mut boxes: Vec<_> =
            path.iter().rev().enumerate().map(|(depth, node)| self.place(*node, depth, 0.0, 1.0)).collect();

        let whole = self.widths[top].max(f64::MIN_POSITIVE);
        let mut is_below = vec![false; self.tree.len()];
        is_below[top] = true;
        self.nodes().for_each(|(node, parent, _)| is_below[node] |= is_below[parent]);
        let below = || self.nodes().filter(|(_, parent, _)| is_below[*parent]);
        let mut narrowest = whole * NARROWEST;
        while narrowest < whole / 4.0
            && below().filter(|(node, ..)| self.widths[*node] >= narrowest).count() > MOST_BOXES
        {
            narrowest *= 2.0;
        }
        let mut shown: Vec<_> = below().filter(|(node, ..)| self.widths[*node] >= narrowest).collect();
        shown.sort_by_key(|(_, parent, label)| (*parent, &self.tree.labels[*label].name, *label));
        let mut narrow = foldhash::HashMap::<usize, (f64, Weight)>::default();
        for (node, parent, _) in below().filter(|(node, ..)| self.widths[*node] < narrowest) {
            if self.widths[parent] >= narrowest {
                let (width, total) = narrow.entry(parent).or_default();
                *width += self.widths[node];
                *total += self.counts[node].on_stack;
            }
        }

        let mut pending = vec![(top, path.len(), 0.0)];
        while let Some((parent, depth, mut left)) = pending.pop() {
            let first = shown.partition_point(|(_, other, _)| *other < parent);
            for (node, ..) in shown[first..].iter().take_while(|(_, other, _)| *other == parent) {
                let width = self.widths[*node] / whole;
                boxes.push(self.place(*node, depth, left, width));
                pending.push((*node, depth + 1, left));
                left += width;
            }
            if let Some(&(width, total)) = narrow.get(&parent).filter(|(width, _)| *width >= narrowest) {
                let (id, own, width) = (self.ids[parent], Weight::default(), width / whole);
                boxes.push(FlameBox { id, label: None, depth, left, width, own, total, change: None });
            }
        }
        boxes
    }

    fn place(&self, node: usize, depth: usize, left: f64, width: f64) -> FlameBox<'_> {
        let (own, total) = (self.counts[node].at_leaf, self.counts[node].on_stack);
        let label = self.tree.parent_and_label(node).map(|(_, label)| &self.tree.labels[label]);
        let change = (self.earlier.as_ref()).map(|(earlier, judge)| {
            if node == 0 { judge.total } else { judge.change([earlier[node].on_stack, total]) }
        });
        FlameBox { id: self.ids[node], label, depth, left, width, own, total, change }
    }
}

impl FlameBox<'_> {
    pub fn name(&self) -> &str {
        self.label.map_or(if self.depth == 0 { "all" } else { "[too narrow to draw]" }, |row| &row.name)
    }

    /// By kind, or in a comparison by change.
    pub fn colour(&self) -> String {
        match (self.change, self.label) {
            (Some(change), _) if change.verdict == Verdict::Real => {
                let strength =
                    change.ns().unsigned_abs() as f64 / change.before_ns.max(change.after_ns) as f64;
                change_colour(change.ns() > 0, strength)
            }
            (Some(_), _) | (_, None) => GREY.into(),
            (None, Some(row)) => colour(row),
        }
    }
}

fn change_colour(has_grown: bool, strength: f64) -> String {
    format!("hsl({},85%,{:.0}%)", if has_grown { 4 } else { 212 }, 86.0 - 20.0 * strength.sqrt())
}

/// Neighbours of one kind differ a little.
pub fn colour(row: &Row) -> String {
    let (hue, saturation) = match row.kind() {
        Kind::Python => (207, 72),
        Kind::Cython => (158, 52),
        Kind::Mypyc => (266, 62),
        Kind::Scheme => (300, 48),
        Kind::Java => (95, 50),
        Kind::Native => (42, 88),
        Kind::Kernel => (14, 82),
        Kind::Marker => (330, 45),
        Kind::Unspecified => (215, 20),
    };
    format!("hsl({hue},{saturation}%,{}%)", 72 + hash(&row.name) % 10)
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn ids(tree: &Tree) -> Vec<u64> {
    let labels: Vec<u64> = tree.labels.iter().map(hash).collect();
    let mut ids = vec![0];
    for (parent, label) in (1..tree.len()).filter_map(|node| tree.parent_and_label(node)) {
        ids.push(profiler_common::record::mix(ids[parent], labels[label]));
    }
    ids
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{any_samples, build, profile_of, seeded};

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn boxes_nest_and_are_as_wide_as_their_time(samples in any_samples(), zoom in any::<prop::sample::Index>()) {
            let profile = build(&samples).view(crate::FrameView::All);
            let flame = Flame::of(&profile, GroupBy::Function);
            let all = flame.boxes(None);
            prop_assert_eq!(all.iter().map(|each| each.own.ns).sum::<u64>(), profile.total().ns);
            let top = zoom.get(&all);
            let boxes = flame.boxes(Some(top.id));
            for each in boxes.iter().filter(|each| each.depth > top.depth) {
                prop_assert!((each.width - each.total.ns as f64 / top.total.ns as f64).abs() < 1e-9);
                let holds = |outer: &FlameBox| outer.left < each.left + 1e-9 && each.left + each.width < outer.left + outer.width + 1e-9;
                prop_assert!(boxes.iter().any(|outer| outer.depth + 1 == each.depth && holds(outer)));
            }
        }
    }

    #[test]
    fn narrow_callees_do_not_look_like_their_callers_own_time() {
        let names: Vec<String> = (0..10_000).map(|index| format!("main main f{index}")).collect();
        let flame = Flame::of(
            &profile_of(&names.iter().map(|names| (1, &**names, 1)).collect::<Vec<_>>()),
            GroupBy::Function,
        );
        let boxes = flame.boxes(None);
        let last = boxes.last().unwrap();
        assert_eq!((boxes.len(), last.name(), last.total.samples), (5, "[too narrow to draw]", 10_000));
        assert_eq!(flame.matching_ns(|row| row.name == "main"), 10_000_000_000);
    }
}
