//! The programs that follow waits. They are loaded when first wanted, and attached only while they are.

use std::fs::File;
use std::io;

use anyhow::{Context, Result, anyhow};
use aya::programs::raw_trace_point::RawTracePointLink;
use aya::programs::{Iter, RawTracePoint};
use aya::{Btf, Ebpf};
use profiler_common::wait::{ThreadWait, WaitControl, thread_slot};

use super::{Kernel, KernelMap, SharedArray, verdict};

/// In this order, so that no thread is added that would not be removed.
const TRACEPOINTS: [(&str, &str); 4] = [
    ("on_free", "sched_process_free"),
    ("on_exit", "sched_process_exit"),
    ("on_wakeup", "sched_wakeup"),
    ("on_switch", "sched_switch"),
];

pub(crate) struct Scheduler {
    pub(crate) control: SharedArray<WaitControl>,
    pub(super) slots: SharedArray<ThreadWait>,
    pub(super) threads: KernelMap<u64, ThreadWait>,
    pub(crate) lost_ends: SharedArray<u64>,
    pub(super) links: Vec<RawTracePointLink>,
}

fn census(programs: &mut Ebpf) -> Result<&mut Iter> {
    Ok(programs.program_mut("on_census").context("on_census")?.try_into()?)
}

impl Scheduler {
    pub(crate) fn is_attached(&self) -> bool {
        !self.links.is_empty()
    }

    pub(crate) fn attach(&mut self, kernel: &mut Kernel) -> Result<()> {
        let refused = |name: &str, error: aya::programs::ProgramError| {
            anyhow!("the kernel refused the program {name}: {}", verdict(&error.to_string()))
        };
        let census = census(&mut kernel.programs)?;
        if census.fd().is_err() {
            census.load("task", &Btf::from_sys_fs()?).map_err(|error| refused("on_census", error))?;
        }
        // A program that was running as it was detached may have written since.
        self.detach();
        let attach = |(name, tracepoint)| {
            let program: &mut RawTracePoint = kernel.programs.program_mut(name).context(name)?.try_into()?;
            if program.fd().is_err() {
                program.load().map_err(|error| refused(name, error))?;
            }
            let link =
                program.attach(tracepoint).with_context(|| format!("cannot attach to {tracepoint}"))?;
            Ok(program.take_link(link)?)
        };
        self.links = TRACEPOINTS.into_iter().map(attach).collect::<Result<_>>()?;
        Ok(())
    }

    pub(crate) fn thread(&self, task: u64) -> Option<ThreadWait> {
        self.slots.get(thread_slot(task)).filter(|slot| slot.task == task).or_else(|| self.threads.get(task))
    }

    /// Forgets every thread.
    pub(crate) fn detach(&mut self) {
        self.links.clear();
        (0..self.slots.len()).for_each(|slot| self.slots.set(slot, ThreadWait::default()));
        self.threads.keys().into_iter().for_each(|task| self.threads.remove(task));
    }

    pub(crate) fn begin_census(&self, kernel: &mut Kernel) -> Result<Census> {
        let census = census(&mut kernel.programs)?;
        let link = census.attach()?;
        Ok(Census(census.take_link(link)?.into_file()?))
    }
}

/// A pass over every thread. Its records come through the ring buffer.
pub(crate) struct Census(File);

impl Census {
    /// False if it has paused for the ring buffer to be drained.
    pub(crate) fn go_on(&mut self) -> Result<bool> {
        match io::copy(&mut self.0, &mut io::sink()) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
            result => Ok(result.map(|_| true)?),
        }
    }
}
