//! A place in a program, which stacks refer to before and after it has a name.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use profiler_model::inspection::Doubt;
use profiler_model::{FrameId, Function, Kind, NAMES_NOT_READ, Stage};
use smallvec::SmallVec;

use crate::retry::Retry;

/// A site with its entry in the cache, but for its frames.
pub(super) const SITE_BYTES: usize = 256;

pub(crate) struct SiteFrame {
    pub(crate) function: Arc<Function>,
    pub(crate) stage: Stage,
    /// Empty if it is the function's.
    pub(crate) file: Box<str>,
    pub(crate) line: u32,
    pub(crate) doubt: Option<Box<Doubt>>,
}

impl SiteFrame {
    pub(crate) fn new(function: Arc<Function>, line: u32) -> Self {
        Self { function, stage: Stage::Body, file: Box::default(), line, doubt: None }
    }
}

/// All that a step through an interner needs of a frame, so that it touches no other memory.
pub(crate) struct InternedFrame {
    /// Of the interner.
    pub(crate) generation: u32,
    pub(crate) id: FrameId,
    pub(crate) stage: Stage,
}

/// How the naming of one source's sites is going.
pub(super) struct Progress {
    pub(super) retry: Cell<Retry>,
    /// Its binary's inspection is failing, and names wait for that.
    pub(super) is_blocked: Cell<bool>,
    stand_in: [SiteFrame; 1],
}

impl Progress {
    pub(super) fn new(module: String) -> Self {
        Self { retry: Cell::default(), is_blocked: false.into(), stand_in: [not_read(module)] }
    }
}

pub(super) fn not_read(module: String) -> SiteFrame {
    SiteFrame::new(Function::new(NAMES_NOT_READ, module, Kind::Native).into(), 0)
}

/// It holds its own names, so they outlive the process and the file that they came from.
#[derive(Default)]
pub(crate) struct Site {
    frames: OnceCell<Box<[SiteFrame]>>,
    progress: Option<Rc<Progress>>,
    /// The memory that it holds on to until it is named. The first store to wait for it takes this.
    pub(crate) unnamed_bytes: Cell<usize>,
    /// It is an interpreter's code whose name could not be read.
    pub(crate) is_unknown: bool,
    pub(super) used_ns: Cell<u64>,
    /// Its frames in each interner that has it. Most fit here, which saves a miss of the processor's cache.
    pub(crate) interned: RefCell<SmallVec<[InternedFrame; 2]>>,
}

impl Site {
    pub(crate) fn named(frames: Vec<SiteFrame>) -> Rc<Self> {
        Rc::new(Self { frames: frames.into_boxed_slice().into(), ..Self::default() })
    }

    pub(super) fn unnamed(progress: Rc<Progress>, bytes: usize, is_unknown: bool) -> Rc<Self> {
        Rc::new(Self { progress: Some(progress), unnamed_bytes: bytes.into(), is_unknown, ..Self::default() })
    }

    pub(super) fn set(&self, frames: Vec<SiteFrame>) {
        let _ = self.frames.set(frames.into());
    }

    /// The function and then the calls inlined into it. Empty for a frame that is not shown, and `None` until it is named.
    pub(crate) fn frames(&self) -> Option<&[SiteFrame]> {
        self.frames.get().map(|frames| &**frames)
    }

    /// What it is shown as while it has no name.
    pub(crate) fn stand_in(&self) -> &[SiteFrame] {
        self.progress.as_ref().map_or(&[], |progress| &progress.stand_in)
    }

    /// Whether it has no name, and one can be expected by whoever gives a stalled worker `patience_ns`.
    pub(crate) fn awaits_name(&self, now_ns: u64, patience_ns: u64) -> bool {
        let progress = self
            .progress
            .as_ref()
            .filter(|progress| self.frames.get().is_none() && !progress.is_blocked.get());
        progress.is_some_and(|progress| progress.retry.get().is_worth_waiting(now_ns, patience_ns))
    }

    pub(super) fn bytes(&self) -> usize {
        let frames = self.frames().unwrap_or_default().iter();
        SITE_BYTES
            + frames
                .map(|frame| size_of::<SiteFrame>() + frame.function.bytes() / 2 + frame.file.len())
                .sum::<usize>()
    }
}
