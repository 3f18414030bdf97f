//! The frames that stand for what a profile lacks, and whose samples have them.

use std::collections::BTreeMap;

use profiler_common::walk::WalkEnd;
use profiler_model::{CODE_WITHOUT_FILE, NAMES_NOT_READ};
use profiler_proto::v1::{FoldedProcess, Function, Kind};

use crate::profile::{FunctionId, Map, Profile, StackId};
use crate::symbols::FunctionRef;

/// How many processes a table lists as folded.
const FOLDED_LISTED: usize = 10;
/// And how many markers, or binaries without symbols.
const CAUSES_LISTED: usize = 32;

/// The root of a stack that ended this way.
pub fn marker(end: WalkEnd) -> Function {
    Function::new(format!("[{}]", end.reason()), "", Kind::Marker)
}

pub(crate) fn is_marker_of(end: WalkEnd, name: &str, kind: Kind) -> bool {
    kind == Kind::Marker
        && name.strip_prefix('[').and_then(|name| name.strip_suffix(']')) == Some(end.reason())
}

/// Native code that is known only by where it lies.
pub(crate) fn lacks_symbol(function: FunctionRef) -> bool {
    let is_offset = function.name.strip_prefix(function.module).is_some_and(|rest| rest.starts_with("+0x"));
    function.kind() == Kind::Native && (is_offset || function.name == CODE_WITHOUT_FILE)
}

impl Profile {
    /// The samples under each marker, by its words.
    pub(crate) fn incomplete_by_reason(&self) -> BTreeMap<String, u64> {
        let mut markers = vec![None; self.stack_count()];
        for (stack, caller, frame) in self.stacks() {
            let function = self.function_id(frame);
            let own = (self.functions[function.0 as usize].kind() == Kind::Marker).then_some(function.0);
            markers[stack.index()] = markers[caller.index()].or(own);
        }
        self.samples_by_text(|stack| {
            let name = self.function(FunctionId(markers[stack.index()]?)).name;
            name.strip_prefix('[')?.strip_suffix(']')
        })
    }

    /// The samples whose leaf [`lacks_symbol`], by its module.
    pub(crate) fn nameless_by_module(&self) -> BTreeMap<String, u64> {
        self.samples_by_text(|stack| {
            let leaf = self.function_of(self.leaf_to_root(stack).next()?);
            lacks_symbol(leaf).then_some(leaf.module)
        })
    }

    fn samples_by_text<'a>(&self, text: impl Fn(StackId) -> Option<&'a str>) -> BTreeMap<String, u64> {
        let mut counts = Map::<&str, u64>::default();
        for (_, stack, weight) in self.samples() {
            if let Some(text) = text(stack) {
                let count = counts.entry(text).or_default();
                *count = count.saturating_add(weight.samples);
            }
        }
        // Another tool's file may have any number of them.
        counts.sort_unstable_by(|a, a_count, b, b_count| (b_count, a).cmp(&(a_count, b)));
        counts.into_iter().take(CAUSES_LISTED).map(|(text, count)| (text.into(), count)).collect()
    }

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
