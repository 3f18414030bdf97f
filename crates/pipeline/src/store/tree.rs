//! Stacks of sites in an interner: a site's frames get their numbers once, and a call of it is one step for each.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use profiler_model::{Definitions, Frame, FrameId, Interner, StackId, Stage};

use crate::sites::{InternedFrame, Site, SiteFrame};

/// A site keeps its numbers for so many interners. Each session has one or two.
const KEPT_GENERATIONS: usize = 16;
/// The most that an OpenMP runtime has between a function and its parallel loop.
const OPENMP_FRAMES: usize = 6;

/// A stack, and how far the function at its leaf has got.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Path {
    pub(crate) stack: StackId,
    stage: Stage,
}

impl Path {
    pub(crate) const ROOT: Self = Self { stack: StackId::EMPTY, stage: Stage::Part };
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Growth {
    Allowed,
    /// Only a stack that is defined already is found.
    Refused,
}

pub(crate) struct StackTree {
    interner: Interner,
    generation: u32,
}

impl StackTree {
    pub(crate) fn new() -> Self {
        static LAST_GENERATION: AtomicU32 = AtomicU32::new(0);
        Self { interner: Interner::default(), generation: LAST_GENERATION.fetch_add(1, Ordering::Relaxed) }
    }

    pub(crate) fn definitions(&self) -> &Arc<Definitions> {
        self.interner.definitions()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.interner.bytes()
    }

    fn frame(&mut self, frame: &SiteFrame) -> FrameId {
        let function = self.interner.function(&frame.function);
        let file = if *frame.file == frame.function.file { String::new() } else { frame.file.to_string() };
        self.interner.frame(Frame { function, file, line: frame.line })
    }

    /// Whether the site's frames are defined here.
    pub(crate) fn knows(&self, site: &Site) -> bool {
        site.interned.borrow().iter().any(|frame| frame.generation == self.generation)
    }

    /// The path on which `caller` has called a site. `None` if that has no name yet, or if growth is needed and refused.
    pub(crate) fn call(&mut self, caller: Path, site: &Site, growth: Growth) -> Option<Path> {
        let (frames, mut interned) = (site.frames()?, site.interned.borrow_mut());
        let first = match interned.iter().position(|frame| frame.generation == self.generation) {
            Some(first) => first,
            None if frames.is_empty() => return Some(caller),
            None if growth == Growth::Refused => return None,
            None => {
                if interned.len() >= KEPT_GENERATIONS * frames.len() {
                    interned.drain(..frames.len());
                }
                interned.reserve_exact(frames.len());
                frames.iter().for_each(|frame| {
                    interned.push(InternedFrame {
                        generation: self.generation,
                        id: self.frame(frame),
                        stage: frame.stage,
                    })
                });
                interned.len() - frames.len()
            }
        };
        interned[first..][..frames.len()]
            .iter()
            .try_fold(caller, |path, frame| self.step(path, frame.id, frame.stage, growth))
    }

    /// As [`Self::call`], with a stand-in for a site that has no name.
    pub(crate) fn call_or_stand_in(&mut self, caller: Path, site: &Site) -> Path {
        self.call(caller, site, Growth::Allowed).unwrap_or_else(|| {
            // Two stand-ins in a row would read as a recursion.
            let frames = site.stand_in().iter().map(|frame| self.frame(frame)).collect::<Vec<_>>();
            let leaf = self.definitions().call(caller.stack).map(|(_, leaf)| leaf);
            let frames = frames.into_iter().filter(|frame| Some(*frame) != leaf);
            frames.fold(caller, |path, frame| Path {
                stack: self.interner.call(path.stack, frame),
                stage: Stage::Body,
            })
        })
    }

    fn step(&mut self, path: Path, frame: FrameId, stage: Stage, growth: Growth) -> Option<Path> {
        let definitions = self.interner.definitions();
        let function = |frame| definitions.frame(frame).function;
        let mut continued = (path.stage < stage).then(|| definitions.call(path.stack)).flatten();
        if stage == Stage::Parallel {
            let callers = std::iter::successors(continued, |(caller, _)| definitions.call(*caller));
            continued = callers.take(OPENMP_FRAMES + 1).find(|(_, leaf)| function(*leaf) == function(frame));
        }
        let caller = continued
            .filter(|(_, leaf)| function(*leaf) == function(frame))
            .map_or(path.stack, |(caller, _)| caller);
        let stack = match growth {
            Growth::Allowed => self.interner.call(caller, frame),
            Growth::Refused => self.interner.find_call(caller, frame)?,
        };
        Some(Path { stack, stage })
    }

    /// Defines here a path of another tree's.
    pub(crate) fn copy(&mut self, from: &Self, path: Path) -> Path {
        Path { stack: self.interner.copy(from.definitions(), path.stack), ..path }
    }
}
