//! What the kernel is told of a file, so that it can walk a new process by itself.

use profiler_common::maps::KnownFile;
use profiler_common::runtime::python::Layout;
use profiler_model::runtime::{Attach, LoadedBuild, Role, Runtime, Walker};
use profiler_model::time::SECOND;

use super::binary::{Binary, BinaryFacts, TableState};
use crate::protocol::KernelCommand;
use crate::round::Round;

/// Each container has a binary of its own for one file, and the kernel knows one of them, which may be closed.
const REPEAT_EVERY_NS: u64 = 2 * SECOND;

#[derive(Clone, Default)]
pub(super) struct Description {
    known: KnownFile,
    /// Of the interpreter that it holds.
    layout: Option<Box<Layout>>,
}

impl Description {
    pub(super) fn of(facts: &BinaryFacts, runtimes: &[&'static dyn Runtime]) -> Self {
        let Self { mut known, mut layout } = Self::default();
        for build in &facts.builds {
            if build.is_launcher {
                known.flags |= KnownFile::LAUNCHER;
                known.launched = build.runtime.0.into();
            }
            let landmark = facts.segments.file_offset(build.landmark).map_or(0, |offset| offset.0);
            let loaded = LoadedBuild { build: build.clone(), bias: landmark.wrapping_sub(build.landmark) };
            let attach = runtimes.get(usize::from(build.runtime.0)).map(|runtime| runtime.attach(&[loaded]));
            match attach {
                Some(Attach::Done(instance))
                    if let Walker::Interpreter(python, its_layout) = instance.walker =>
                {
                    (known.landmark, known.python, layout) = (landmark, python, Some(its_layout.into()));
                }
                Some(Attach::Nothing) if build.is_launcher || build.role != Role::Other => {}
                _ => known.flags |= KnownFile::NEEDS_DAEMON,
            }
        }
        Self { known, layout }
    }
}

impl Binary {
    /// Does nothing until it has been inspected.
    pub(super) fn describe(&self, round: &mut Round) {
        let Some(Description { mut known, layout }) = self.description.get().cloned() else { return };
        let Some(key) = self.file.key else { return };
        known.table = self.slot.0;
        known.flags |= KnownFile::STARTS_VM * u32::from(self.starts_vm.get());
        let replaces = self.starts_vm.get() || self.table.get() != TableState::Absent;
        round.kernel(KernelCommand::DescribeFile { key, known, layout, replaces });
        self.described_ns.set(round.now.ns);
    }

    pub(super) fn describe_if_due(&self, round: &mut Round) {
        if self.described_ns.get() + REPEAT_EVERY_NS < round.now.ns {
            self.describe(round);
        }
    }

    /// It is the executable of a process with a VM. The kernel then wakes the daemon for each that runs it.
    pub(crate) fn note_vm(&self, round: &mut Round) {
        if !self.starts_vm.replace(true) {
            self.describe(round);
        }
    }
}
