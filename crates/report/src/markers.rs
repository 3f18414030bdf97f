//! The frames that stand for what a profile lacks, and whose samples have them.

use profiler_common::walk::WalkEnd;
use profiler_model::NAMES_NOT_READ;
use profiler_proto::v1::{FoldedProcess, Function, Kind};

use crate::profile::{Map, Profile};

/// How many processes a table lists as folded.
const FOLDED_LISTED: usize = 10;

/// The root of a stack that ended this way.
pub fn marker(end: WalkEnd) -> Function {
    Function::new(format!("[{}]", end.reason()), "", Kind::Marker)
}

pub(crate) fn is_marker_of(end: WalkEnd, name: &str, kind: Kind) -> bool {
    kind == Kind::Marker
        && name.strip_prefix('[').and_then(|name| name.strip_suffix(']')) == Some(end.reason())
}

impl Profile {
    /// For each stack, whether it ended this way.
    pub(crate) fn stacks_ending(&self, end: WalkEnd) -> Vec<bool> {
        let name = self.texts.find(&marker(end).name);
        self.stacks_holding(|function| Some(function.name) == name && function.kind() == Kind::Marker)
    }

    pub fn samples_ending(&self, end: WalkEnd) -> u64 {
        self.samples_on(&self.stacks_ending(end))
    }

    pub(crate) fn unnamed_samples(&self) -> u64 {
        let name = self.texts.find(NAMES_NOT_READ);
        self.samples_on(&self.stacks_holding(|function| Some(function.name) == name))
    }

    /// Those with most samples under `[too many stacks]`, and then all others as one, without a name or a pid.
    pub(crate) fn folded_processes(&self) -> Vec<FoldedProcess> {
        let (is_folded, mut counts) = (self.stacks_ending(WalkEnd::TooManyStacks), Map::<_, u64>::default());
        for (thread, _, weight) in self.samples().filter(|(_, stack, _)| is_folded[stack.index()]) {
            let thread = self.thread(thread);
            let count = counts.entry((thread.pid, &*thread.process_name)).or_default();
            *count = count.saturating_add(weight.samples);
        }
        counts.sort_unstable_by(|a, a_count, b, b_count| (b_count, a).cmp(&(a_count, b)));
        let others = counts.values().skip(FOLDED_LISTED).copied().reduce(u64::saturating_add);
        let listed = counts.into_iter().take(FOLDED_LISTED).chain(others.map(|count| ((0, ""), count)));
        listed.map(|((pid, name), samples)| FoldedProcess { pid, name: name.into(), samples }).collect()
    }
}
