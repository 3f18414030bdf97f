//! Hiding frames. A hidden frame's time goes to its caller, so no sample is dropped.

use profiler_proto::v1::{FrameView, Function, Kind};

use crate::origin::{Callers, Origin};
use crate::phase::{Phase, may_be_collector};
use crate::profile::{FrameId, FunctionId, Profile, StackId};
use crate::state::is_collecting;
use crate::symbols::{FunctionRef, PackedFrame};

#[cfg(test)]
mod tests;

/// What making a view takes for each stack, beside the two profiles.
pub(crate) const VIEW_BYTES: usize = size_of::<Path>() + 1;

/// Whether a view shows a function, as far as that can be told without its stack.
pub(crate) fn shows(view: FrameView, function: FunctionRef) -> bool {
    match (view, Phase::of(function)) {
        (FrameView::All, _) => true,
        (_, Some(Phase::Other)) | (FrameView::App, Some(Phase::Collector)) => false,
        (_, Some(_)) => true,
        _ if function.plumbing => false,
        (FrameView::Mixed, _) => true,
        (FrameView::Managed, _) => !matches!(function.kind(), Kind::Native | Kind::Java | Kind::Kernel),
        (FrameView::App, _) => function.kind() == Kind::Marker || Origin::of(function).may_be_own(),
    }
}

/// Every sample needs a leaf, or self times would not add up to the total.
pub(crate) fn empty_stack(view: FrameView) -> Function {
    let name = match view {
        FrameView::All => "[no frames]",
        FrameView::Mixed => "[runtime]",
        FrameView::Managed => "[no managed frames]",
        FrameView::App => "[no app frames]",
    };
    Function::new(name, "", Kind::Native)
}

impl Profile {
    pub fn view(&self, view: FrameView) -> Self {
        let mut shown = Viewer::new(self, view).finish();
        shown.name_empty_stacks(view);
        shown
    }

    /// The same, and its texts are not copied for a name that the view adds.
    pub fn into_view(mut self, view: FrameView) -> Self {
        if view != FrameView::All && self.has_phases() {
            Phase::ALL.iter().for_each(|phase| _ = self.add_text(phase.name()));
        }
        let mut shown = Viewer::new(&self, view).finish();
        drop(self);
        shown.name_empty_stacks(view);
        shown
    }

    /// For a profile that has lost most of what the view hides already.
    pub(crate) fn complete_view(self, view: FrameView) -> Self {
        match view {
            FrameView::App => self.into_view(view),
            FrameView::Mixed | FrameView::Managed if self.has_phases() => self.into_view(view),
            _ => Self { view: Some(view), ..self },
        }
    }

    fn has_phases(&self) -> bool {
        self.all_functions().any(|function| Phase::of(function).is_some() || may_be_collector(function))
    }

    fn name_empty_stacks(&mut self, view: FrameView) {
        if self.samples().all(|(_, stack, _)| stack != StackId::EMPTY) {
            return;
        }
        let named = self.add_root(empty_stack(view));
        for (thread, stack, weight) in std::mem::take(&mut self.samples).iter() {
            self.add_samples(thread, if stack == StackId::EMPTY { named } else { stack }, weight);
        }
    }
}

/// What a view needs to know of a function.
#[derive(Clone, Copy)]
struct Role {
    is_shown: bool,
    is_marker: bool,
    is_plumbing: bool,
    may_be_collector: bool,
    phase: Option<Phase>,
    origin: Origin,
}

/// What a stack has become, and what its frames say of those to come.
#[derive(Clone, Copy)]
struct Path {
    copy: StackId,
    /// What had been copied when the interpreter was entered, until it is known what that does.
    entry: Option<StackId>,
    /// A bit for each phase that it is in.
    phases: u8,
    callers: Callers,
    is_incomplete: bool,
    /// It ends in plumbing, of which some may be the collector.
    may_be_collector: bool,
}

impl Path {
    fn is_in(&self, phase: Phase) -> bool {
        self.phases & 1 << phase as u8 != 0
    }
}

struct Viewer<'a> {
    source: &'a Profile,
    view: FrameView,
    shown: Profile,
    /// By the source's numbers.
    functions: Vec<Option<FunctionId>>,
    frames: Vec<Option<FrameId>>,
    phases: [Option<FrameId>; Phase::ALL.len()],
}

impl<'a> Viewer<'a> {
    fn new(source: &'a Profile, view: FrameView) -> Self {
        Self {
            source,
            view,
            shown: Profile { view: Some(view), ..source.with_same_texts() },
            functions: vec![None; source.functions.len()],
            frames: vec![None; source.frames.len()],
            phases: Default::default(),
        }
    }

    fn finish(mut self) -> Profile {
        let (source, view) = (self.source, self.view);
        if view == FrameView::All {
            return Profile { view: Some(view), ..source.part(|_, _| true, |_| true) };
        }
        let role = |function: FunctionRef| Role {
            is_shown: shows(view, function),
            is_marker: function.kind() == Kind::Marker,
            is_plumbing: function.plumbing,
            may_be_collector: may_be_collector(function),
            phase: Phase::of(function),
            origin: Origin::of(function),
        };
        let roles: Vec<Role> = source.all_functions().map(role).collect();
        let root = Path {
            copy: StackId::EMPTY,
            entry: None,
            phases: 0,
            callers: Callers::default(),
            is_incomplete: false,
            may_be_collector: false,
        };
        let needed = source.stacks_needed_by(source.samples().map(|(_, stack, _)| stack));
        let mut paths = vec![root; source.stack_count()];
        for (stack, caller, frame) in source.stacks().filter(|(stack, ..)| needed[stack.index()]) {
            let role = roles[source.function_id(frame).0 as usize];
            paths[stack.index()] = self.call(paths[caller.index()], frame, role);
        }

        let mut threads = vec![None; source.threads.len()];
        for (id, stack, weight) in source.samples() {
            let thread = source.thread(id);
            let (thread, is_collecting) = *threads[id.0 as usize]
                .get_or_insert_with(|| (self.shown.add_thread(thread.clone()), is_collecting(thread)));
            let stack = self.end(paths[stack.index()], is_collecting);
            self.shown.add_samples(thread, stack, weight);
        }
        self.shown
    }

    fn call(&mut self, mut path: Path, frame: FrameId, role: Role) -> Path {
        path.may_be_collector = role.may_be_collector || (path.may_be_collector && role.is_plumbing);
        path.is_incomplete |= role.is_marker;
        let Some(phase) = role.phase else {
            let is_own = path.callers.call(role.origin);
            if role.is_shown && (is_own || role.is_marker || self.view != FrameView::App) {
                let frame = self.copy_frame(frame);
                path.copy = self.shown.add_call(path.copy, frame);
            }
            return path;
        };
        if path.is_in(phase) {
            return path;
        }
        path.phases |= 1 << phase as u8;
        if phase == Phase::Other {
            path.entry = Some(path.copy);
        } else if role.is_shown {
            (path.copy, path.entry) = (self.add_phase(path.copy, phase), None);
        }
        path
    }

    /// Adds what only a whole sample tells.
    fn end(&mut self, path: Path, is_collecting: bool) -> StackId {
        let is_collector = is_collecting && path.may_be_collector && !path.is_in(Phase::Collector);
        if is_collector && self.view != FrameView::App {
            return self.add_phase(path.copy, Phase::Collector);
        }
        let Some(entry) = path.entry.filter(|_| !path.callers.has_managed() && !path.is_incomplete) else {
            return path.copy;
        };
        let (mut stack, mut callees) = (path.copy, Vec::new());
        while stack != entry {
            let (caller, frame) = self.shown.calls[stack.index() - 1];
            callees.push(frame);
            stack = caller;
        }
        let interpreter = self.add_phase(entry, Phase::Other);
        callees.into_iter().rfold(interpreter, |caller, frame| self.shown.add_call(caller, frame))
    }

    fn add_phase(&mut self, caller: StackId, phase: Phase) -> StackId {
        let frame =
            *self.phases[phase as usize].get_or_insert_with(|| self.shown.add_lone_frame(phase.function()));
        self.shown.add_call(caller, frame)
    }

    fn copy_frame(&mut self, id: FrameId) -> FrameId {
        *self.frames[id.0 as usize].get_or_insert_with(|| {
            let frame = self.source.frames[id.0 as usize];
            let index = frame.function.0 as usize;
            let function = *self.functions[index]
                .get_or_insert_with(|| FunctionId(self.shown.functions.push(self.source.functions[index])));
            FrameId(self.shown.frames.push(PackedFrame { function, ..frame }))
        })
    }
}
