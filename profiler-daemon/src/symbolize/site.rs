//! A place in a program, which stacks refer to before and after it has a name.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use profiler_report::{Function, Kind};

use crate::runtime::machine::Doubt;

/// A site with its frames and its cache entry. A native site's names are not known when it is charged.
const TYPICAL_BYTES: usize = 384;

/// One function of the source may be several in machine code, which call each other in this order.
/// A frame at a later stage of the function that called it continues that call, and is no recursion.
#[derive(Clone, Copy, PartialEq, PartialOrd, serde::Serialize, serde::Deserialize)]
pub(crate) enum Stage {
    /// The entry of a Cython `def`, or what resumes a mypyc generator.
    Entry,
    EntryPart,
    Body,
    /// A piece that gcc split off.
    Part,
}

pub(crate) struct SiteFrame {
    pub(crate) stage: Stage,
    pub(crate) function: Arc<Function>,
    /// Empty if it is the function's.
    pub(crate) file: Box<str>,
    pub(crate) line: u32,
    pub(crate) doubt: Option<Doubt>,
}

impl SiteFrame {
    pub(crate) fn new(function: Arc<Function>, line: u32) -> Self {
        Self { stage: Stage::Body, function, file: Box::default(), line, doubt: None }
    }
}

/// It holds its own names, so they outlive the process and the file that they came from.
#[derive(Default)]
pub(crate) struct Site {
    frames: OnceLock<Box<[SiteFrame]>>,
    /// What stands in while it has no names: its file, and its offset there if that may be shown.
    stand_in: Option<(Arc<Function>, Option<u64>)>,
    is_charged: AtomicBool,
}

impl Site {
    pub(super) fn unnamed(file: Arc<Function>, offset: Option<u64>) -> Arc<Self> {
        Arc::new(Self { stand_in: Some((file, offset)), ..Self::default() })
    }

    pub(crate) fn at_line(function: Arc<Function>, line: u32) -> Arc<Self> {
        Self::with(vec![SiteFrame::new(function, line)])
    }

    pub(crate) fn with(frames: Vec<SiteFrame>) -> Arc<Self> {
        let site = Arc::<Self>::default();
        site.set(frames);
        site
    }

    pub(crate) fn named(name: &str, kind: Kind) -> Arc<Self> {
        Self::at_line(Arc::new(Function { name: name.into(), kind: kind.into(), ..Function::default() }), 0)
    }

    pub(crate) fn stand_in(&self) -> SiteFrame {
        let function = match self.stand_in.clone().unwrap_or_default() {
            (file, Some(offset)) => {
                Arc::new(Function { plumbing: file.plumbing, ..super::native::unnamed(&file.module, offset) })
            }
            (file, None) => file,
        };
        SiteFrame::new(function, 0)
    }

    /// Its frames, unless they take until `deadline` to arrive.
    pub(crate) fn await_frames(&self, deadline: Instant) -> Option<&[SiteFrame]> {
        while self.frames.get().is_none() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
        self.frames.get().map(|frames| &**frames)
    }

    pub(crate) fn set(&self, frames: Vec<SiteFrame>) {
        let _ = self.frames.set(frames.into());
    }

    /// The memory that it takes, the first time that this is asked; after that, zero.
    pub(crate) fn charge(&self) -> usize {
        if self.is_charged.swap(true, Ordering::Relaxed) { 0 } else { self.bytes() }
    }

    pub(super) fn bytes(&self) -> usize {
        let texts = |function: &Function| function.name.len() + function.module.len() + function.file.len();
        let frames = self.frames().iter().map(|frame| texts(&frame.function) + frame.file.len());
        TYPICAL_BYTES + frames.sum::<usize>()
    }

    /// The function and then the calls inlined into it. Empty until the site is named.
    pub(crate) fn frames(&self) -> &[SiteFrame] {
        self.frames.get().map_or(&[], |frames| frames)
    }
}
