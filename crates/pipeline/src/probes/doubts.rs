//! Collecting the reasons why counts may be wrong.

use profiler_model::inspection::Doubt;
use profiler_model::{Function, Kind};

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
