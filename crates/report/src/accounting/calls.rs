//! cProfile's numbers, from two profiles: one whose samples are calls, and one of CPU time.

use std::cmp::Reverse;

use profiler_model::Matcher;
use profiler_proto::v1::{CallCounts, CallRow, Caller, Function, Kind};

use super::count::Counts;
use super::{count_frames, first, prefix};
use crate::dense::{Dense, DenseSet};
use crate::profile::{FunctionId, Map, Profile, Set};
use crate::symbols::{FunctionRef, PackedFunction};

fn is_managed(function: &Function) -> bool {
    Matcher::new(&[]).counts(function)
}

pub struct Calls<'a> {
    /// Each sample is one call of its leaf.
    pub hits: &'a Profile,
    pub time: &'a Profile,
    pub matcher: &'a Matcher,
}

/// Whether native functions are, and which builtins.
type Shown<'a> = (bool, &'a Set<Function>);

/// By function, and by function and caller.
type Tally = Map<(Function, Option<Function>), CallCounts>;

impl Calls<'_> {
    /// Those that were called. The time of any other is its caller's.
    fn counted_builtins(&self) -> Set<Function> {
        let leaves: Set<_> =
            self.hits.samples().filter_map(|(_, stack, _)| self.hits.leaf_to_root(stack).next()).collect();
        let leaves = leaves.into_iter().map(|leaf| self.hits.function_of(leaf));
        let builtins = leaves.filter(|leaf| leaf.kind() == Kind::Builtin).map(Function::from);
        builtins.filter(|builtin| self.matcher.counts(builtin)).collect()
    }

    /// Names the builtins that were to be counted, and that only the timer has seen.
    pub fn remark_on_unseen_builtins(&self) -> Option<String> {
        const NAMED: usize = 5;
        let counted = self.counted_builtins();
        let timed = count_frames(self.time, |_, frame| self.time.function_id(frame).0);
        let timed = timed.met().map(|(id, _)| Function::from(self.time.function(FunctionId(id as u32))));
        let unseen = timed.filter(|function| {
            function.kind() == Kind::Builtin && self.matcher.counts(function) && !counted.contains(function)
        });
        let names: Vec<String> = unseen.map(|function| function.name).collect();
        let more = names
            .len()
            .checked_sub(NAMED + 1)
            .map_or(String::new(), |more| format!(" and {} more", more + 1));
        let names = names[..names.len().min(NAMED)].join(", ");
        (!names.is_empty()).then(|| {
            format!("No probe saw a call of these builtins, so their time is their callers': {names}{more}")
        })
    }

    /// The calls of counted functions, by whole stack.
    pub fn stacks(&self) -> Profile {
        let has_native = self
            .hits
            .samples()
            .any(|(_, stack, _)| self.counted_leaf(stack).is_some_and(|leaf| !is_managed(&leaf)));
        self.keep_calls((has_native, &self.counted_builtins()), |_| true)
    }

    fn counted_leaf(&self, stack: crate::StackId) -> Option<Function> {
        let leaf = self.hits.function_of(self.hits.leaf_to_root(stack).next()?).into();
        self.matcher.counts(&leaf).then_some(leaf)
    }

    /// As in cProfile, a Python function's caller is the nearest Python frame or builtin, and its own time
    /// includes the C below it. A native function has native callers and callees.
    fn shows(&self, profile: &Profile, function: PackedFunction, (with_native, builtins): Shown) -> bool {
        let function = &Function::from(function.unpack(&profile.texts));
        if function.kind() == Kind::Builtin {
            return builtins.contains(function);
        }
        is_managed(function)
            || function.kind() == Kind::Marker
            || (function.kind() == Kind::Native
                && (with_native && !function.plumbing || self.matcher.counts(function)))
    }

    fn keep_calls(&self, shown: Shown, wanted: impl Fn(&Function) -> bool) -> Profile {
        self.hits.part(
            |_, stack| self.counted_leaf(stack).as_ref().is_some_and(&wanted),
            |function| self.shows(self.hits, function, shown),
        )
    }

    /// Most cumulative time first. `doubts` gives the reasons why a function's count may be wrong.
    pub fn rows(&self, doubts: impl Fn(&Function) -> Vec<String>) -> Vec<CallRow> {
        let mut rows = Map::<Function, CallRow>::default();
        let builtins = self.counted_builtins();
        for with_native in [false, true] {
            let shown = (with_native, &builtins);
            let hits = self.keep_calls(shown, |leaf| is_managed(leaf) != with_native);
            let time = self
                .time
                .part(|_, _| hits.samples.len() > 0, |function| self.shows(self.time, function, shown));
            let called = tally(&hits, &time).into_iter().filter(|(_, counts)| counts.ncalls > 0);
            add_rows(&mut rows, called, &doubts);
            // Frames that a stack lacks may be the caller, or the function itself.
            let marked = hits.stacks_with_marker();
            let cut: Set<_> = hits
                .samples()
                .filter(|(_, stack, _)| marked[stack.index()])
                .filter_map(|(_, stack, _)| hits.leaf_to_root(stack).next())
                .collect();
            for row in cut
                .into_iter()
                .filter_map(|leaf| rows.get_index_of(&Function::from(hits.function_of(leaf))))
                .collect::<Set<_>>()
            {
                rows[row].inexact.push("some of its stacks are incomplete, so only the total of its calls is sure: see them with --stacks".into());
            }
        }
        in_order(rows)
    }
}

/// A function, or one of its callers, with its counts.
pub(crate) type Counted<'a> = (FunctionRef<'a>, CallCounts);

/// Gives each function of a sampled profile with its callers, in the order of [`Calls::rows`]. It has no calls, so their
/// counts are zero.
pub(crate) fn for_each_sampled_row<Error>(
    profile: &Profile,
    mut take: impl FnMut(Counted, &[Counted]) -> Result<(), Error>,
) -> Result<(), Error> {
    let place = |id: FunctionId| {
        let function = profile.function(id);
        (function.name, function.file, function.line)
    };
    let own = count_frames(profile, |_, frame| profile.function_id(frame).0);
    let ranked = own.met().map(|(function, sums)| {
        let id = FunctionId(function as u32);
        ((Reverse(sums.on_stack.ns), prefix(place(id).0)), id)
    });
    let (functions, _) = first(ranked, usize::MAX, |a, b| place(a).cmp(&place(b)));

    let (edges, tally) = count_edges(profile, true);
    // Each function's edges are a list through these two.
    let (mut last_edge, mut earlier_edge) = (vec![None; profile.functions.len()], vec![None; edges.len()]);
    for (edge, _) in tally.met() {
        earlier_edge[edge] = last_edge[edges[edge].function.0 as usize].replace(edge as u32);
    }
    let mut callers = Vec::<Counted>::new();
    for id in functions {
        let own_edges = std::iter::successors(last_edge[id.0 as usize], |edge| earlier_edge[*edge as usize]);
        callers.clear();
        callers.extend(own_edges.map(|edge| edge as usize).filter_map(|edge| {
            Some((
                profile.function(edges[edge].caller?),
                with_times(CallCounts::default(), tally.counts(edge)),
            ))
        }));
        callers.sort_unstable_by_key(|(caller, counts)| {
            (Reverse(counts.cumtime_ns), caller.name, caller.file, caller.line)
        });
        take((profile.function(id), with_times(CallCounts::default(), own.counts(id.0 as usize))), &callers)?;
    }
    Ok(())
}

fn add_rows(
    rows: &mut Map<Function, CallRow>,
    tally: impl Iterator<Item = ((Function, Option<Function>), CallCounts)>,
    doubts: impl Fn(&Function) -> Vec<String>,
) {
    for ((function, caller), counts) in tally {
        let new = |function: &Function| CallRow {
            function: Some(function.clone()),
            inexact: doubts(function),
            ..CallRow::default()
        };
        let row = rows.entry(function).or_insert_with_key(new);
        match caller {
            None => row.counts = Some(counts),
            Some(_) => row.callers.push(Caller { function: caller, counts: Some(counts) }),
        }
    }
}

fn in_order(rows: Map<Function, CallRow>) -> Vec<CallRow> {
    let mut rows: Vec<CallRow> = rows.into_values().collect();
    let order = |function: &Option<Function>, counts: Option<CallCounts>| {
        let (function, counts) = (function.clone().unwrap_or_default(), counts.unwrap_or_default());
        (Reverse((counts.cumtime_ns, counts.ncalls)), function.name, function.file, function.line)
    };
    rows.sort_by_cached_key(|row| order(&row.function, row.counts));
    rows.iter_mut()
        .for_each(|row| row.callers.sort_by_cached_key(|caller| order(&caller.function, caller.counts)));
    rows
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Edge {
    function: FunctionId,
    /// `None` at a root and below a marker, and where callers are not told apart.
    caller: Option<FunctionId>,
}

impl Dense for Edge {
    fn slot(&self) -> usize {
        self.function.0 as usize
    }
}

fn count_edges(profile: &Profile, by_caller: bool) -> (Vec<Edge>, super::Tally) {
    let mut edges = DenseSet::default();
    let tally = count_frames(profile, |stack, frame| {
        let caller = profile.leaf_to_root(stack).next().map(|caller| profile.function_id(caller));
        let caller = caller.filter(|id| by_caller && profile.functions[id.0 as usize].kind() != Kind::Marker);
        edges.insert(Edge { function: profile.function_id(frame), caller })
    });
    (edges.into_items(), tally)
}

fn with_times(calls: CallCounts, time: Counts) -> CallCounts {
    CallCounts {
        tottime_ns: time.at_leaf.ns,
        cumtime_ns: time.on_stack.ns,
        frames_ns: time.frames.ns,
        ..calls
    }
}

fn tally(hits: &Profile, time: &Profile) -> Tally {
    let mut tally = Tally::default();
    for (profile, is_time) in [(hits, false), (time, true)] {
        for by_caller in [false, true] {
            let (edges, all) = count_edges(profile, by_caller);
            for (edge, _) in all.met().filter(|(edge, _)| edges[*edge].caller.is_some() == by_caller) {
                let (Edge { function, caller }, counts) = (edges[edge], all.counts(edge));
                let owned = |id| Function::from(profile.function(id));
                let sum = tally.entry((owned(function), caller.map(owned))).or_default();
                if is_time {
                    *sum = with_times(*sum, counts);
                } else {
                    (sum.ncalls, sum.primitive) = (counts.at_leaf.samples, counts.only_at_leaf);
                }
            }
        }
    }
    tally
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;
    use crate::testing::{profile_of, seeded};

    proptest! {
        #![proptest_config(seeded())]

        /// A run is a list of calls (a function's number) and returns, counted as cProfile would.
        #[test]
        fn agrees_with_counting_entries_and_returns(run in prop::collection::vec(prop::option::weighted(0.6, 0..3u8), 0..60)) {
            let (mut stack, mut stacks) = (Vec::<String>::new(), Vec::new());
            let mut expected = BTreeMap::<(String, Option<String>), (u64, u64)>::new();
            for step in run {
                let Some(name) = step.map(|number| format!("f{number}")) else {
                    stack.pop();
                    continue;
                };
                let edge = stack.last().map(|caller| (Some(caller.clone()), stack.windows(2).any(|pair| pair == [caller.clone(), name.clone()])));
                for (caller, is_active) in edge.into_iter().chain([(None, stack.contains(&name))]) {
                    let counts = expected.entry((name.clone(), caller)).or_default();
                    *counts = (counts.0 + 1, counts.1 + u64::from(!is_active));
                }
                stack.push(name);
                stacks.push(stack.join(" "));
            }
            let profile = profile_of(&stacks.iter().map(|stack| (1, stack.as_str(), 1)).collect::<Vec<_>>());
            let mut found = BTreeMap::new();
            for row in (Calls { hits: &profile, time: &profile, matcher: &Matcher::new(&[]) }).rows(|_| Vec::new()) {
                let (name, counts) = (row.function.unwrap().name, row.counts.unwrap());
                prop_assert!(counts.tottime_ns <= counts.cumtime_ns && counts.cumtime_ns <= profile.total().ns);
                found.insert((name.clone(), None), (counts.ncalls, counts.primitive));
                for Caller { function, counts } in row.callers {
                    found.insert((name.clone(), Some(function.unwrap().name)), (counts.unwrap().ncalls, counts.unwrap().primitive));
                }
            }
            prop_assert_eq!(found, expected);
        }
    }

    #[test]
    fn a_glob_matches_a_name_with_or_without_its_module() {
        let names = |glob: &str, name| Matcher::new(&[glob.into()]).names("pkg.app", name);
        assert!(
            names("f", "f")
                && names("f", "f (wrapper)")
                && names("pkg.*", "K.m")
                && names("ns::f", "ns::f(int)")
        );
        assert!(!names("f", "K.f") && !names("app.f", "f"));
    }
}
