//! Writing history from profiles, where no pipeline gives windows.

use std::collections::BTreeSet;
use std::ops::{Deref, DerefMut};

use profiler_model::{Frame, Interner, Pid, SampleType, SampleTypes, StackId, ThreadLabel, Window};
use profiler_report::{FrameRef, Function, Profile, Thread, WALL};

use crate::error::Result;
use crate::writing::History;

/// A [`History`], with the interner that a pipeline would keep.
pub struct Importer {
    history: History,
    interner: Interner,
    /// A window's reasons for loss are static, so each is leaked once.
    reasons: BTreeSet<&'static str>,
}

impl From<History> for Importer {
    fn from(history: History) -> Self {
        Self { history, interner: Interner::default(), reasons: BTreeSet::new() }
    }
}

impl Deref for Importer {
    type Target = History;

    fn deref(&self) -> &History {
        &self.history
    }
}

impl DerefMut for Importer {
    fn deref_mut(&mut self) -> &mut History {
        &mut self.history
    }
}

impl Importer {
    /// Appends a profile as one window, with the span, the period and the losses in its coverage.
    pub fn import(&mut self, profile: &Profile, uptime_ns: i64) -> Result<()> {
        let (window, threads) = self.window_of(profile);
        self.history.append(&window, &threads, uptime_ns)
    }

    /// What [`History::append`] takes.
    pub fn window_of(&mut self, profile: &Profile) -> (Window, Vec<Thread>) {
        if self.history.take_file_full() {
            self.interner = Interner::default();
        }
        let (coverage, interner) = (&profile.coverage, &mut self.interner);
        let types = if coverage.measure == WALL { SampleTypes::WALL } else { SampleTypes::CPU };
        let span = coverage.start_unix_ns..coverage.end_unix_ns;
        let mut window = Window::new(span, coverage.period_ns, types, interner.definitions().clone());
        window.throttled = coverage.throttled;
        for (reason, count) in &coverage.lost {
            let reason = self.reasons.get(&**reason).copied().unwrap_or_else(|| reason.clone().leak());
            self.reasons.insert(reason);
            window.lost.insert(reason, *count);
        }

        let (mut frames, mut stacks) = (foldhash::HashMap::default(), vec![StackId::EMPTY]);
        for (_, caller, id) in profile.stacks() {
            let frame = *frames.entry(id).or_insert_with(|| {
                let function = interner.function(&Function::from(profile.function_of(id)).into());
                let FrameRef { file, line, .. } = profile.frame(id);
                interner.frame(Frame { function, file: file.into(), line })
            });
            stacks.push(interner.call(stacks[caller.index()], frame));
        }
        let (mut labels, mut threads) = (foldhash::HashMap::default(), Vec::new());
        for (thread, stack, weight) in profile.samples() {
            let label = labels.entry(thread).or_insert_with(|| {
                threads.push(profile.thread(thread).clone());
                distinct_label()
            });
            window.add(label, stacks[stack.index()], SampleType::Cpu, weight);
        }
        (window, threads)
    }
}

/// It only tells a thread from the others: a process's name is equal to no other.
pub fn distinct_label() -> ThreadLabel {
    ThreadLabel::unnamed(Pid(0))
}
