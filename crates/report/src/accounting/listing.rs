//! Tables that show structure: a function's callers, callees and lines, and the tree of calls.

use std::cmp::Reverse;

use profiler_model::mark::unmarked;
use profiler_proto::v1::{GroupBy, Row, SortBy, Table};

use super::tree::Tree;
use super::{Key, Keys, Rows, count_frames, first, table, table_of};
use crate::generics::fold;
use crate::profile::{FrameId, Map, Profile, Set, StackId};
use crate::symbols::FunctionRef;
use crate::text::printable;
use crate::{Matcher, Measure};

const NO_CALLER: &str = "[no caller]";
/// Without a limit, the tree leaves out the nodes that have less than this part of the time.
const TREE_CUTOFF: u64 = 100;

/// A table, and what its rows are.
pub struct Listing {
    pub table: Table,
    /// The heading of the rows' names.
    pub heading: String,
    pub by: GroupBy,
    /// The functions whose callers, callees or lines the rows are.
    pub subject: Vec<Row>,
    /// In a tree, each row's distance from a root. Its caller is the last row before it that is nearer.
    pub depths: Vec<usize>,
}

/// Some of a profile's functions, taken as one.
pub struct Subject<'a> {
    profile: &'a Profile,
    /// By frame.
    holds: Vec<bool>,
}

impl Listing {
    pub fn of(table: Table, key: &Key) -> Self {
        let heading = match key.by {
            GroupBy::Label => printable(&key.label).into(),
            by => by.as_str_name().trim_start_matches("GROUP_BY_").to_lowercase(),
        };
        Self { table, heading, by: key.by, subject: Vec::new(), depths: Vec::new() }
    }

    pub fn flat(profile: &Profile, key: &Key, sort: SortBy) -> Self {
        Self::of(table(profile, key.clone(), sort), key)
    }

    /// The `limit` heaviest nodes, with recursion folded.
    pub fn tree(profile: &Profile, by: GroupBy, limit: Option<usize>) -> Self {
        let mut tree = Tree::default();
        let tally = tree.add_folded(profile, by);
        let nodes = || tally.met().map(|(node, sums)| (Reverse(sums.on_stack.ns), node));
        let least_ns = if limit.is_some() { 0 } else { profile.total().ns / TREE_CUTOFF };
        // A node weighs no more than its parent, and has a greater number.
        let heavy = nodes().filter(|(Reverse(ns), _)| *ns >= least_ns);
        let ((shown, _), all) =
            (first(heavy, limit.unwrap_or(usize::MAX), |a, b| a.cmp(&b)), nodes().count());

        let mut children = Map::<usize, Vec<_>>::default();
        for (node, (parent, label)) in
            shown.iter().filter_map(|node| Some((*node, tree.parent_and_label(*node)?)))
        {
            children.entry(parent).or_default().push((node, label));
        }
        let (mut rows, mut depths) = (Vec::new(), Vec::new());
        let children_of = |node: usize| children.get(&node).into_iter().flatten();
        let mut path = vec![children_of(0)];
        while let Some(siblings) = path.last_mut() {
            let Some(&(node, label)) = siblings.next() else {
                path.pop();
                continue;
            };
            rows.push(tally.counts(node).row(tree.labels.row(label)));
            depths.push(path.len() - 1);
            path.push(children_of(node));
        }
        let table = Table { rows_left_out: (all - rows.len()) as u64, ..table_of(profile, rows) };
        Self { depths, heading: "calls, from the root".into(), ..Self::of(table, &by.into()) }
    }

    pub fn measure(&self) -> Measure {
        Measure::of(&self.table.coverage.clone().unwrap_or_default())
    }
}

impl<'a> Subject<'a> {
    pub fn new(profile: &'a Profile, is_meant: impl Fn(FunctionRef) -> bool) -> Option<Self> {
        let functions: Vec<bool> = profile.all_functions().map(is_meant).collect();
        let holds = profile.frames.iter().map(|frame| functions[frame.function.0 as usize]).collect();
        functions.contains(&true).then_some(Self { profile, holds })
    }

    /// Those of just this name. Failing that, it may be as a table folds it, be a glob, have a module or lack a class.
    pub fn named(profile: &'a Profile, name: &str) -> Option<Self> {
        let matching = |glob: String| {
            let matcher = Matcher::new(&[glob]);
            Self::new(profile, |function| matcher.names(function.module, function.name))
        };
        Self::new(profile, |function| [function.name, unmarked(function.name)].contains(&name))
            .or_else(|| Self::new(profile, |function| fold(function.name, function.kind()) == name))
            .or_else(|| matching(name.into()))
            .or_else(|| matching(format!("*.{name}")))
            .or_else(|| matching(format!("*::{name}")))
    }

    /// The function that a row of a table by function stands for.
    pub fn of_row(profile: &'a Profile, row: &Row) -> Option<Self> {
        Self::new(profile, |FunctionRef { name, module, file, line, kind, .. }| {
            (name, module, file, line, kind) == (&*row.name, &*row.module, &*row.file, row.line, row.kind)
        })
    }

    fn holds(&self, frame: FrameId) -> bool {
        self.holds[frame.0 as usize]
    }

    /// The subject's time under each function that calls it.
    pub fn callers(&self, by: GroupBy) -> Listing {
        let shown = |caller: Option<FrameId>, frame| self.holds(frame).then_some(caller);
        self.listing("called from", by, self.rows(by, shown))
    }

    /// The time of each function, where the subject called it.
    pub fn callees(&self, by: GroupBy) -> Listing {
        let shown =
            |caller: Option<FrameId>, frame| caller.is_some_and(|at| self.holds(at)).then_some(Some(frame));
        self.listing("calls", by, self.rows(by, shown))
    }

    /// In the order of the source.
    pub fn lines(&self) -> Listing {
        self.listing("line", GroupBy::Line, in_source_order(self.own_rows(GroupBy::Line)))
    }

    /// The same, for each of its functions.
    pub fn lines_of_each(&self) -> Vec<Listing> {
        let (mut keys, mut pairs) = (Keys::default(), Set::default());
        let tally = count_frames(self.profile, |_, frame| {
            let pair = || {
                [GroupBy::Function, GroupBy::Line].map(|by| keys.of_frame(self.profile, frame, by) as usize)
            };
            pairs.insert_full(self.holds(frame).then(pair)).0 as u32
        });
        let mut lines = Map::<Row, Vec<Row>>::default();
        for (pair, _) in tally.met() {
            if let Some([function, line]) = pairs[pair] {
                lines.entry(keys.row(function)).or_default().push(tally.counts(pair).row(keys.row(line)));
            }
        }
        let whole = table_of(self.profile, Vec::new());
        let listing = |subject: Row| {
            let Row { name, module, file, line, kind, .. } = subject.clone();
            let rows = lines.swap_remove(&Row { name, module, file, line, kind, ..Row::default() })?;
            let table = Table { rows: in_source_order(rows), ..whole.clone() };
            Some(Listing { subject: vec![subject], ..Listing::of(table, &GroupBy::Line.into()) })
        };
        self.own_rows(GroupBy::Function).into_iter().filter_map(listing).collect()
    }

    fn own_rows(&self, by: GroupBy) -> Vec<Row> {
        self.rows(by, |_, frame| self.holds(frame).then_some(Some(frame)))
    }

    fn listing(&self, heading: &str, by: GroupBy, rows: Vec<Row>) -> Listing {
        let (table, subject) = (table_of(self.profile, rows), self.own_rows(GroupBy::Function));
        Listing { subject, heading: heading.into(), ..Listing::of(table, &by.into()) }
    }

    /// From a call's caller and frame, `shown` gives whether it counts, and the frame whose row it counts for.
    fn rows(
        &self,
        by: GroupBy,
        shown: impl Fn(Option<FrameId>, FrameId) -> Option<Option<FrameId>>,
    ) -> Vec<Row> {
        let mut keys = Keys::default();
        let [uncounted, no_caller] = ["", NO_CALLER].map(|name| keys.of_name(name));
        let mut tally = count_frames(self.profile, |caller: StackId, frame| {
            let shown = shown(self.profile.leaf_to_root(caller).next(), frame);
            shown.map_or(uncounted, |shown| {
                shown.map_or(no_caller, |frame| keys.of_frame(self.profile, frame, by))
            })
        });
        *tally.sums_mut(uncounted as usize) = Default::default();
        Rows { keys, tally }.all(SortBy::Cumul)
    }
}

fn in_source_order(mut rows: Vec<Row>) -> Vec<Row> {
    rows.sort_by(|a, b| (&a.file, a.line).cmp(&(&b.file, b.line)));
    rows
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use proptest::prelude::*;

    use super::*;
    use crate::testing::{profile_of, seeded};

    fn cumuls(listing: Listing) -> BTreeMap<String, u64> {
        listing.table.rows.into_iter().map(|row| (row.name, row.cumul_samples)).collect()
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn each_function_has_the_lines_that_it_has_alone(samples in crate::testing::any_samples()) {
            let profile = crate::testing::build(&samples);
            let Some(subject) = Subject::new(&profile, |function| function.name != "f") else { return Ok(()) };
            let listings = subject.lines_of_each();
            prop_assert_eq!(listings.len(), subject.own_rows(GroupBy::Function).len());
            for each in listings {
                let alone = Subject::of_row(&profile, &each.subject[0]).unwrap().lines();
                prop_assert_eq!((each.table, each.subject, each.heading), (alone.table, alone.subject, alone.heading));
            }
        }

        #[test]
        fn an_edge_counts_once_for_each_sample(stacks in prop::collection::vec(("a( [abc]){0,8}", 1..5u64), 1..9)) {
            let profile = profile_of(&stacks.iter().map(|(stack, count)| (1, &**stack, *count)).collect::<Vec<_>>());
            let (mut callers, mut callees) = (BTreeMap::new(), BTreeMap::new());
            for (stack, count) in &stacks {
                let frames: Vec<&str> = [NO_CALLER].into_iter().chain(stack.split(' ')).collect();
                for pair in frames.windows(2).collect::<BTreeSet<_>>() {
                    for (sums, ours, other) in [(&mut callers, 1, 0), (&mut callees, 0, 1)] {
                        if pair[ours] == "a" {
                            *sums.entry(pair[other].to_owned()).or_default() += count;
                        }
                    }
                }
            }
            let subject = Subject::named(&profile, "app.a").unwrap();
            prop_assert_eq!(cumuls(subject.callers(GroupBy::Function)), callers);
            prop_assert_eq!(cumuls(subject.callees(GroupBy::Function)), callees);

            let Listing { table, depths, .. } = Listing::tree(&profile, GroupBy::Function, Some(usize::MAX));
            prop_assert_eq!(table.rows.iter().map(|row| row.self_ns).sum::<u64>(), table.total_ns);
            prop_assert!(depths.iter().all(|depth| *depth < 3) && table.rows[0].cumul_ns == table.total_ns);
        }
    }

    #[test]
    fn a_folded_recursion_invents_no_call_and_loses_no_time() {
        let profile = profile_of(&[(1, "a b a c", 3), (1, "a b a", 2), (1, "a b", 1)]);
        let Listing { table, depths, .. } = Listing::tree(&profile, GroupBy::Function, None);
        let rows = table.rows.iter().zip(depths);
        let rows: Vec<_> =
            rows.map(|(row, depth)| (depth, &*row.name, row.self_samples, row.cumul_samples)).collect();
        assert_eq!(rows, [(0, "a", 2, 6), (1, "b", 1, 6), (1, "c", 3, 3)]);
    }
}
