//! Collecting the reasons why counts may be wrong.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use profiler_model::inspection::{Doubt, Plan, ProbeTarget};
use profiler_model::{Function, Kind, Matcher, some_of};

use crate::protocol::Doubts;

fn add_once(list: &mut Vec<String>, text: &str) {
    if !list.iter().any(|other| other == text) {
        list.push(text.into());
    }
}

impl Doubts {
    pub(super) fn note(&mut self, note: &str) {
        add_once(&mut self.notes, note);
    }

    pub(super) fn remark(&mut self, remark: &str) {
        add_once(&mut self.remarks, remark);
    }

    /// `reason` completes a sentence about the process.
    pub(super) fn remark_on_uprobes(&mut self, reason: &str) {
        self.remark(&format!(
            "A process got uprobes, which slow all its Python calls, and no watchpoints: {reason}"
        ));
    }

    /// A trace also probes functions that do not match, for their callers' sake, but says nothing of those. It has no
    /// rows to mark, and so a note for each cause.
    pub(super) fn add_plan(&mut self, binary: &Path, plan: &Plan, traced: Option<&Matcher>) {
        let is_matched = |function: &Function| traced.is_none_or(|matcher| matcher.counts(function));
        let mut compiled = (plan.sites.iter())
            .filter_map(
                |site| if let ProbeTarget::Compiled(frames) = &site.target { frames.last() } else { None },
            )
            .peekable();
        if compiled.peek().is_none() || compiled.any(|(function, ..)| is_matched(function)) {
            plan.notes.iter().for_each(|note| self.note(&format!("{}: {note}", binary.display())));
        }
        let mut names = BTreeMap::<&str, BTreeSet<&str>>::new();
        for (function, reason) in &plan.doubts {
            self.add_about(function, reason);
            if traced.is_some() && is_matched(function) {
                names.entry(reason).or_default().insert(&function.name);
            }
        }
        for (reason, names) in names {
            self.note(&format!("calls of {} may be missing: {reason}", some_of(names.into_iter())));
        }
    }

    pub(super) fn add_about_all(&mut self, reason: &str) {
        add_once(&mut self.about_all, reason);
        self.note(reason);
    }

    pub(super) fn add_about_kind(&mut self, kind: Kind, reason: &str) {
        add_once(self.by_kind.entry(kind).or_default(), reason);
    }

    pub(super) fn add_about(&mut self, function: &Function, reason: &str) {
        self.add(function, &Doubt { reason: reason.into(), unless_recursive: false });
    }

    pub(super) fn add(&mut self, function: &Function, doubt: &Doubt) {
        if !self.by_function.get(function).is_some_and(|doubts| doubts.contains(doubt)) {
            self.by_function.entry(function.clone()).or_default().push(doubt.clone());
        }
    }
}
