//! From windows to a profile.

use std::time::Instant;

use foldhash::HashMap;
use profiler_report::{Frame, FrameId, Function, FunctionId, Profile, Selector, StackId, ThreadId, Weight};

use super::{ThreadLabel, Window};
use crate::labels::Labeller;
use crate::symbolize::{Site, Stage};

/// A stack, and its leaf's caller, function and stage.
#[derive(Clone, Copy)]
struct Path {
    stack: StackId,
    leaf: Option<(StackId, FunctionId, Stage)>,
}

/// Adds windows to a profile, converting only the stacks of the threads that are wanted.
pub(super) struct Exporter<'a> {
    pub(super) profile: Profile,
    period_ns: u64,
    selector: &'a Selector,
    labeller: &'a Labeller,
    /// `None` for those that are not wanted.
    threads: HashMap<ThreadLabel, Option<ThreadId>>,
    /// Names are waited for until then.
    deadline: Instant,
    functions: HashMap<*const Function, FunctionId>,
    frames: HashMap<*const Site, Vec<(FrameId, FunctionId, Stage)>>,
}

impl<'a> Exporter<'a> {
    pub(super) fn new(
        profile: Profile,
        period_ns: u64,
        selector: &'a Selector,
        labeller: &'a Labeller,
        deadline: Instant,
    ) -> Self {
        Self {
            profile,
            period_ns,
            selector,
            labeller,
            threads: HashMap::default(),
            deadline,
            functions: HashMap::default(),
            frames: HashMap::default(),
        }
    }

    fn thread(&mut self, label: &ThreadLabel) -> Option<ThreadId> {
        *self.threads.entry(label.clone()).or_insert_with(|| {
            let mut thread = label.to_thread();
            self.labeller.complete(&mut thread.labels);
            self.selector.accepts(&thread).then(|| self.profile.add_thread(thread))
        })
    }

    /// The samples of the threads that are wanted.
    pub(super) fn count(&mut self, window: &Window) -> u64 {
        window.counts.iter().filter_map(|((label, _), count)| self.thread(label).map(|_| count)).sum()
    }

    pub(super) fn add(&mut self, window: &Window) {
        let coverage = &mut self.profile.coverage;
        coverage.throttled += window.throttled;
        for (reason, count) in &window.lost {
            *coverage.lost.entry((*reason).into()).or_default() += count;
        }

        self.profile.reserve(window.nodes.len(), window.counts.len());
        let mut paths = vec![None; window.nodes.len() + 1];
        paths[0] = Some(Path { stack: StackId::EMPTY, leaf: None });
        for ((label, leaf), count) in &window.counts {
            let Some(thread) = self.thread(label) else { continue };
            let (mut node, mut unconverted) = (*leaf as usize, Vec::new());
            let mut path = loop {
                match paths[node] {
                    Some(path) => break path,
                    None => unconverted.push(node),
                }
                node = window.nodes[node - 1].0 as usize;
            };
            for node in unconverted.into_iter().rev() {
                path = self.call(path, &window.nodes[node - 1].1);
                paths[node] = Some(path);
            }
            self.profile.add_samples(
                thread,
                path.stack,
                Weight { samples: *count, ns: count * self.period_ns },
            );
        }
    }

    fn call(&mut self, caller: Path, site: &Site) -> Path {
        let profile = &mut self.profile;
        let frames = self.frames.entry(site).or_insert_with(|| {
            let (stand_in, named) = (&mut None, site.await_frames(self.deadline));
            let frames = match named {
                Some(frames) => frames,
                None => stand_in.insert([site.stand_in()]),
            };
            let frames = frames.iter().map(|frame| {
                let mut add = || profile.add_function((*frame.function).clone());
                // A stand-in is freed at once, and another may get its address.
                let function = if named.is_some() {
                    *self.functions.entry(&*frame.function).or_insert_with(add)
                } else {
                    add()
                };
                (
                    profile.add_frame(Frame { function, file: frame.file.to_string(), line: frame.line }),
                    function,
                    frame.stage,
                )
            });
            frames.collect()
        });
        frames.iter().fold(caller, |path, &(frame, function, stage)| {
            let caller = match path.leaf {
                Some((caller, continued, earlier)) if continued == function && earlier < stage => caller,
                _ => path.stack,
            };
            Path { stack: profile.add_call(caller, frame), leaf: Some((caller, function, stage)) }
        })
    }
}
