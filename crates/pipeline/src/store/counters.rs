//! What became of one timer's samples.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use foldhash::HashMap;
use profiler_common::walk::WalkEnd;
use profiler_model::labels::Fault;
use profiler_model::{Pid, ProcessName, ThreadLabel};

use crate::protocol::SampleCounts;

pub(crate) const RING_FULL: &str = "ring_buffer_full";
pub(super) const STORE_FULL: &str = "store_full";
const REMEMBERED_PROCESSES: usize = 256;
const SHOWN_PROCESSES: usize = 20;

type ByReason = BTreeMap<&'static str, u64>;

pub(crate) struct Counters {
    pub(crate) totals: SampleCounts,
    /// Each with how many samples had been stored when it last had an incomplete one.
    by_process: HashMap<(Pid, ProcessName), (u64, ByReason)>,
}

impl Counters {
    pub(super) fn new() -> Self {
        let lost = [(RING_FULL, 0), (STORE_FULL, 0)].into();
        Self { totals: SampleCounts { lost, ..SampleCounts::default() }, by_process: HashMap::default() }
    }

    pub(crate) fn lost(&self) -> u64 {
        self.totals.lost.values().sum()
    }

    /// The kernel counts a sample before the pipeline gives it another weight, or after, so the sum may pass below zero.
    pub(crate) fn add_taken(&mut self, samples: i64) {
        self.totals.taken = self.totals.taken.wrapping_add_signed(samples);
    }

    pub(super) fn note_incomplete(&mut self, thread: &ThreadLabel, end: WalkEnd, samples: u64) {
        let (last, reasons) = self.by_process.entry((thread.pid, thread.process_name.clone())).or_default();
        *last = self.totals.stored;
        for counts in [reasons, &mut self.totals.incomplete] {
            *counts.entry(end.reason()).or_default() += samples;
        }
        if self.by_process.len() > REMEMBERED_PROCESSES {
            let oldest = self.by_process.values().map(|(last, _)| *last).min();
            self.by_process.retain(|_, (last, _)| Some(*last) != oldest);
        }
    }

    pub(super) fn note_label_fault(&mut self, fault: Option<Fault>, samples: u64) {
        if let Some(fault) = fault.filter(|_| samples > 0) {
            *self.totals.label_faults.entry(fault.name()).or_default() += samples;
        }
    }

    pub(crate) fn report(&self) -> SampleCounts {
        let processes =
            self.by_process.iter().map(|((pid, name), (_, reasons))| (*pid, name.whole(), reasons.clone()));
        let mut incomplete_processes: Vec<_> = processes.collect();
        incomplete_processes.sort_by_key(|(pid, _, reasons)| (Reverse(reasons.values().sum::<u64>()), *pid));
        incomplete_processes.truncate(SHOWN_PROCESSES);
        SampleCounts { incomplete_processes, ..self.totals.clone() }
    }
}
