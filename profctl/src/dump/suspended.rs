//! A process's suspended tasks and greenlets, with those that wait at the same place together.

use std::collections::BTreeMap;
use std::io::{self, Write};

use profiler_report::text::printable;
use profiler_report::{GREENLETS, Profile, StackId, State, Task, is_awaiting};
use serde_json::json;

use super::show::{frames_as_json, write_frames};

/// So many of a group's tasks are named in its heading.
const NAMES_SHOWN: usize = 3;

pub(super) struct Group {
    is_greenlet: bool,
    stack: StackId,
    count: u64,
    /// Each task with those that await it, and how many go by those names.
    members: Vec<(Vec<Task>, u64)>,
}

/// From the smallest, since the odd one out is mostly what is looked for.
pub(super) fn groups(profile: &Profile, pid: u32) -> Vec<Group> {
    let mut by_place = BTreeMap::new();
    for (thread, stack, weight) in profile.samples() {
        let thread = profile.thread(thread);
        if thread.pid == pid && is_awaiting(thread) {
            let is_greenlet = thread.name == GREENLETS;
            let new = Group { is_greenlet, stack, count: 0, members: Vec::new() };
            let group = by_place.entry((is_greenlet, stack.0)).or_insert(new);
            group.count += weight.samples;
            group
                .members
                .extend((!is_greenlet).then(|| (profiler_report::task_chain(thread), weight.samples)));
        }
    }
    let mut groups = Vec::from_iter(by_place.into_values());
    groups.sort_by_key(|group| group.count);
    for group in &mut groups {
        // So that `Task-9` comes before `Task-10`.
        group
            .members
            .sort_by_cached_key(|(chain, _)| chain.first().map(|task| (task.name.len(), task.name.clone())));
    }
    groups
}

impl Group {
    pub(super) fn as_json(&self, profile: &Profile) -> serde_json::Value {
        let tasks = self.members.iter().filter_map(|(chain, count)| {
            let (task, awaiters) = chain.split_first()?;
            let awaiters = Vec::from_iter(awaiters.iter().map(|task| &task.name));
            Some(json!({"name": task.name, "coroutine": task.coroutine, "awaited_by": awaiters, "count": count}))
        });
        json!({
            "kind": if self.is_greenlet { "greenlet" } else { "task" }, "count": self.count,
            "tasks": Vec::from_iter(tasks), "frames": frames_as_json(profile, self.stack),
        })
    }

    pub(super) fn write(&self, out: &mut dyn Write, profile: &Profile) -> io::Result<()> {
        let shown = &self.members[..self.members.len().min(NAMES_SHOWN)];
        let names =
            Vec::from_iter(shown.iter().filter_map(|(chain, _)| Some(&*chain.first()?.name))).join(", ");
        let more = if shown.len() < self.members.len() { ", …" } else { "" };
        let heading = match (self.is_greenlet, self.count) {
            (true, 1) => "Greenlet".into(),
            (true, count) => format!("{count} greenlets"),
            (false, 1) => format!("Task {names}"),
            (false, count) => format!("{count} tasks ({names}{more})"),
        };
        writeln!(out, "\n{}: {}", printable(&heading), State::Awaiting.name())?;
        let awaiters = self.members.first().and_then(|(chain, _)| chain.get(1..)).unwrap_or_default();
        if self.members.iter().all(|(chain, _)| chain.get(1..) == Some(awaiters)) {
            for Task { name, coroutine } in awaiters {
                writeln!(out, "  awaited by {}", printable(format!("{name} {coroutine}").trim_end()))?;
            }
        }
        write_frames(out, profile, &Vec::from_iter(profile.leaf_to_root(self.stack)))
    }
}
