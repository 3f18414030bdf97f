//! What became of one timer's samples.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use foldhash::HashMap;
use profiler_common::walk::WalkEnd;
use profiler_proto::v1::IncompleteProcess;
use profiler_report::text::total;

use crate::process::ProcessName;
use crate::store::ThreadLabel;

const REMEMBERED_PROCESSES: usize = 256;
const SHOWN_PROCESSES: usize = 20;

#[derive(Default)]
pub(super) struct Books {
    pub(super) taken: u64,
    pub(super) stored: u64,
    pub(super) lost: BTreeMap<String, u64>,
    pub(super) incomplete: BTreeMap<String, u64>,
    pub(super) throttled: u64,
    /// Each with how many samples had been stored when it last had an incomplete one.
    by_process: HashMap<(u32, ProcessName), (u64, BTreeMap<String, u64>)>,
}

impl Books {
    pub(super) fn new(reasons_for_loss: impl IntoIterator<Item = &'static str>) -> Self {
        Self {
            lost: reasons_for_loss.into_iter().map(|reason| (reason.into(), 0)).collect(),
            ..Self::default()
        }
    }

    pub(super) fn note_incomplete(&mut self, thread: &ThreadLabel, end: WalkEnd, count: u64) {
        let (last, reasons) = self.by_process.entry((thread.pid, thread.process_name.clone())).or_default();
        *last = self.stored;
        for counts in [reasons, &mut self.incomplete] {
            *counts.entry(end.reason().into()).or_default() += count;
        }
        if self.by_process.len() > REMEMBERED_PROCESSES {
            let oldest = self.by_process.values().map(|(last, _)| *last).min();
            self.by_process.retain(|_, (last, _)| Some(*last) != oldest);
        }
    }

    pub(super) fn incomplete_processes(&self) -> Vec<IncompleteProcess> {
        let processes = self.by_process.iter().map(|((pid, name), (_, reasons))| IncompleteProcess {
            pid: *pid,
            name: name.whole(),
            incomplete: reasons.clone(),
        });
        let mut processes: Vec<_> = processes.collect();
        processes.sort_by_key(|process| (Reverse(total(&process.incomplete)), process.pid));
        processes.truncate(SHOWN_PROCESSES);
        processes
    }
}
