//! One thread of a dump, as text or JSON.

use profiler_report::format::json::kind_name;
use profiler_report::generics::fold;
use profiler_report::text::{place, printable};
use profiler_report::{FrameId, Kind, Profile, StackId, State, Task, label};
use serde_json::json;

use super::{Entry, Sighting};
use crate::grouping::Frames;

impl Entry<'_> {
    fn label(&self, key: &str) -> Option<&str> {
        Some(self.sighting?.thread.labels.get(key)?)
    }

    /// Its interpreter's name for it, or else the kernel's.
    fn name(&self) -> &str {
        let named = self.sighting.filter(|_| self.label(label::THREAD_COMM).is_some());
        named.map_or(&self.listed.name, |sighting| &sighting.thread.name)
    }

    pub(super) fn holds_gil(&self) -> bool {
        self.label(label::GIL_WAITERS).is_some()
    }

    fn tasks(&self) -> Vec<Task> {
        self.sighting.map(|sighting| profiler_report::task_chain(&sighting.thread)).unwrap_or_default()
    }

    pub(super) fn as_json(&self) -> serde_json::Value {
        let frames = self.sighting.map(|sighting| frames_as_json(&sighting.profile, sighting.stack));
        let tasks =
            self.tasks().into_iter().map(|task| json!({"name": task.name, "coroutine": task.coroutine}));
        json!({
            "tid": self.listed.tid, "name": self.name(), "state": self.label(label::STATE),
            "holds_gil": self.holds_gil(), "tasks": tasks.collect::<Vec<_>>(),
            "frames": frames.unwrap_or_default(), "no_stack": self.why_no_stack(),
        })
    }

    pub(super) fn write(&self, out: &mut dyn std::io::Write, view: Frames) -> std::io::Result<()> {
        write!(out, "\nThread {} {}", self.listed.tid, printable(self.name()))?;
        if let Some(state) = self.label(label::STATE) {
            let gil =
                if self.holds_gil() && state != State::WithGil.name() { ", holding the GIL" } else { "" };
            write!(out, ": {}{gil}", printable(state))?;
        }
        writeln!(out)?;
        if let Some(reason) = self.why_no_stack() {
            writeln!(out, "  no stack: {}", printable(reason))?;
        }
        for (task, index) in self.tasks().iter().zip(0..) {
            let how = if index == 0 { "in task" } else { "awaited by" };
            writeln!(out, "  {how} {}", printable(format!("{} {}", task.name, task.coroutine).trim_end()))?;
        }
        let Some(Sighting { profile, stack, .. }) = self.sighting else { return Ok(()) };
        let frames: Vec<_> = profile.leaf_to_root(*stack).collect();
        let kind = |frame: &FrameId| profile.function_of(*frame).kind();
        let managed = frames
            .iter()
            .position(|frame| !matches!(kind(frame), Kind::Native | Kind::Kernel | Kind::Marker));
        let (inner, outer) = frames.split_at(managed.filter(|_| view != Frames::All).unwrap_or(0));
        write_frames(out, profile, outer)?;
        // The state says enough of the kernel's part.
        let inner: Vec<_> = inner.iter().copied().filter(|frame| kind(frame) != Kind::Kernel).collect();
        if !inner.is_empty() {
            writeln!(out, "  native frames inside the first:")?;
        }
        write_frames(out, profile, &inner)
    }
}

pub(super) fn frames_as_json(profile: &Profile, stack: StackId) -> Vec<serde_json::Value> {
    profile.leaf_to_root(stack).map(|id| {
                let (frame, function) = (profile.frame(id), profile.function_of(id));
                let file = Some(profile.file_of(frame)).filter(|file| !file.is_empty());
                let (line, kind) = (Some(frame.line).filter(|line| *line != 0), kind_name(function.kind()));
                json!({"name": function.name, "module": function.module, "file": file, "line": line, "kind": kind})
            })
.collect()
}

pub(super) fn write_frames(
    out: &mut dyn std::io::Write,
    profile: &Profile,
    frames: &[FrameId],
) -> std::io::Result<()> {
    for run in frames.chunk_by(|a, b| a == b) {
        let (frame, function) = (profile.frame(run[0]), profile.function_of(run[0]));
        let whereabouts = match (profile.file_of(frame), function.module) {
            ("", "") => String::new(),
            ("", module) => format!(" ({module})"),
            (file, _) => format!(" ({})", place(file, frame.line)),
        };
        let times = if run.len() > 1 { format!(" × {}", run.len()) } else { String::new() };
        writeln!(
            out,
            "    {}{times}",
            printable(&format!("{}{whereabouts}", fold(function.name, function.kind())))
        )?;
    }
    Ok(())
}
