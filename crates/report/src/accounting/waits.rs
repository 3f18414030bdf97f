//! Whose self time a wait is. Its leaf is always the kernel's, and says little.

use std::collections::BTreeMap;

use profiler_model::State;
use profiler_proto::v1::{FrameView, Kind};

use super::count::Tally;
use crate::origin::{Callers, Origin};
use crate::profile::{FrameId, Profile, StackId, ThreadId};
use crate::state::{WALL, waiting_state};

/// A stack's waiter. It takes less memory than counting does, and comes after that.
type Choice = (Option<FrameId>, Interest, Callers);

/// How much a frame tells a program's author, from the least.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Interest {
    Kernel,
    Native,
    Library,
    Own,
}

/// Nanoseconds in each state that waits.
#[derive(Clone, Copy, Default)]
pub(super) struct Waits([u64; State::NAMES.len()]);

impl Waits {
    pub(super) fn by_name(&self) -> BTreeMap<String, u64> {
        let states = State::waiting_names().iter().zip(self.0);
        states.filter(|(_, ns)| *ns > 0).map(|(name, ns)| ((*name).into(), ns)).collect()
    }
}

/// Says which frame has a sample as its self time in a flat table.
pub(crate) struct Waiters<'a> {
    profile: &'a Profile,
    /// By thread.
    states: Vec<Option<usize>>,
    /// By stack. Only the mixed view has them, and in the others a wait stays with its leaf.
    choices: Option<Vec<Choice>>,
}

impl<'a> Waiters<'a> {
    pub(crate) fn of(profile: &'a Profile) -> Self {
        let moves_waits = profile.view == Some(FrameView::Mixed) && profile.coverage.measure == WALL;
        let states = profile.threads().map(waiting_state).collect();
        Self { profile, states, choices: moves_waits.then(|| choices(profile)) }
    }

    pub(crate) fn frame(&self, thread: ThreadId, stack: StackId) -> Option<FrameId> {
        match (self.states[thread.0 as usize], &self.choices) {
            (Some(_), Some(choices)) => choices[stack.index()].0,
            _ => self.profile.leaf_to_root(stack).next(),
        }
    }
}

/// Moves each wait from its leaf to its waiter, and notes its state there.
pub(super) fn add(tally: &mut Tally, profile: &Profile, key_of_frame: &[u32]) {
    if profile.coverage.measure != WALL {
        return;
    }
    let waiters = Waiters::of(profile);
    for (thread, stack, weight) in profile.samples() {
        let (Some(state), Some(leaf), Some(waiter)) = (
            waiters.states[thread.0 as usize],
            profile.leaf_to_root(stack).next(),
            waiters.frame(thread, stack),
        ) else {
            continue;
        };
        let [leaf, waiter] = [leaf, waiter].map(|frame| key_of_frame[frame.0 as usize] as usize);
        let at_leaf = &mut tally.sums_mut(leaf).at_leaf;
        at_leaf.samples = at_leaf.samples.saturating_sub(weight.samples);
        at_leaf.ns = at_leaf.ns.saturating_sub(weight.ns);
        tally.sums_mut(waiter).at_leaf += weight;
        let ns = &mut tally.waits.entry(waiter).or_default().0[state];
        *ns = ns.saturating_add(weight.ns);
    }
}

/// Notes the states of the waits, in a table of threads.
pub(super) fn add_by_thread(tally: &mut Tally, profile: &Profile, key_of_thread: &[u32]) {
    let states: Vec<_> = profile.threads().map(waiting_state).collect();
    for (ThreadId(thread), _, weight) in profile.samples() {
        if let Some(state) = states[thread as usize] {
            let ns = &mut tally.waits.entry(key_of_thread[thread as usize] as usize).or_default().0[state];
            *ns = ns.saturating_add(weight.ns);
        }
    }
}

/// For each stack, the innermost of its most telling frames.
fn choices(profile: &Profile) -> Vec<Choice> {
    let functions: Vec<(Origin, Kind)> =
        profile.all_functions().map(|function| (Origin::of(function), function.kind())).collect();
    let mut choices = vec![(None, Interest::Kernel, Callers::default()); profile.stack_count()];
    for (StackId(stack), caller, frame) in profile.stacks() {
        let (best, most, mut callers) = choices[caller.index()];
        let (origin, kind) = functions[profile.function_id(frame).0 as usize];
        let interest = match (callers.call(origin), origin, kind) {
            // Such as `[interpreter start]`, which is no function of the program's.
            (true, Origin::Native, _) if profile.function_of(frame).module.is_empty() => Interest::Library,
            (true, ..) => Interest::Own,
            (_, Origin::Library | Origin::Unplaced, _) => Interest::Library,
            (.., Kind::Kernel | Kind::Marker) => Interest::Kernel,
            _ => Interest::Native,
        };
        choices[stack as usize] =
            if interest >= most { (Some(frame), interest, callers) } else { (best, most, callers) };
    }
    choices
}
