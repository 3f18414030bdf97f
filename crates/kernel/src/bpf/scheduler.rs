//! The programs that follow waits. They are loaded when first wanted, and attached only while they are.

use std::io;

use aya::Btf;
use aya::maps::Map;
use aya::programs::Iter;
use aya::programs::raw_trace_point::RawTracePointLink;
use profiler_common::wait::{ThreadWait, WaitControl, thread_slot};
use profiler_model::TaskId;

use super::error::{Error, Result};
use super::hash_map::KernelMap;
use super::programs::{Programs, refused};
use super::shared::SharedArray;
use crate::clock;

const CENSUS: &str = "on_census";
/// Enough for as many threads as the kernel follows.
const MOST_CENSUS_PAUSES: usize = 32;
/// In this order, so that no thread is added that would not be removed.
const TRACEPOINTS: [(&str, &str); 4] = [
    ("on_free", "sched_process_free"),
    ("on_exit", "sched_process_exit"),
    ("on_wakeup", "sched_wakeup"),
    ("on_switch", "sched_switch"),
];

pub struct Scheduler {
    programs: Programs,
    control: SharedArray<WaitControl>,
    slots: SharedArray<ThreadWait>,
    threads: KernelMap<u64, ThreadWait>,
    lost_ends: SharedArray<u64>,
    links: Vec<RawTracePointLink>,
}

impl Scheduler {
    pub(super) fn new(programs: Programs, take: impl Fn(&str) -> Result<Map>) -> Result<Self> {
        Ok(Self {
            programs,
            control: SharedArray::new(take("WAIT_CONTROL")?)?,
            slots: SharedArray::new(take("WAIT_SLOTS")?)?,
            threads: KernelMap::new(take("WAITS")?)?,
            lost_ends: SharedArray::new(take("LOST_WAIT_ENDS")?)?,
            links: Vec::new(),
        })
    }

    fn is_attached(&self) -> bool {
        !self.links.is_empty()
    }

    /// Tells the kernel which sessions want waits, and fills in `attached_ns`. If the programs had to be attached, gives
    /// a time from just before that, at which the kernel's table of threads was empty.
    pub fn follow(&mut self, mut control: WaitControl) -> Result<Option<u64>> {
        let current = self.control.get(0).filter(|_| self.is_attached());
        control.attached_ns = current.map_or(u64::MAX, |current| current.attached_ns);
        // The generation last, so that no thread is chosen by the old rules under the new number.
        self.control.set(0, WaitControl { generation: control.generation.wrapping_sub(1), ..control });
        self.control.set(0, control);
        if self.is_attached() {
            return Ok(None);
        }
        self.with_census(|census| match census.fd() {
            Ok(_) => Ok(()),
            Err(_) => census.load("task", &Btf::from_sys_fs()?).map_err(|error| refused(CENSUS, error)),
        })?;
        // A program that was running as it was detached may have written since.
        self.detach();
        let cleared_ns = clock::monotonic_ns();
        let attach = |(name, tracepoint)| self.programs.attach(name, tracepoint);
        self.links = TRACEPOINTS.into_iter().map(attach).collect::<Result<_>>()?;
        self.control.set(0, WaitControl { attached_ns: clock::monotonic_ns(), ..control });
        Ok(Some(cleared_ns))
    }

    /// Forgets every thread.
    pub fn detach(&mut self) {
        self.links.clear();
        (0..self.slots.len()).for_each(|slot| self.slots.set(slot, ThreadWait::default()));
        self.threads.keys().into_iter().for_each(|task| self.threads.remove(task));
    }

    pub fn thread(&self, TaskId(task): TaskId) -> Option<ThreadWait> {
        self.slots.get(thread_slot(task)).filter(|slot| slot.task == task).or_else(|| self.threads.get(task))
    }

    /// How many ends of waits have found the ring buffer full.
    pub fn lost_ends(&self) -> u64 {
        self.lost_ends.get(0).unwrap_or(0)
    }

    /// Passes over every thread. Its records come through the ring buffer, and `drain` is called to take them.
    pub fn take_census(&self, mut drain: impl FnMut()) -> Result<()> {
        if !self.is_attached() {
            return Ok(());
        }
        let mut census = self.with_census(|census| {
            let link = census.attach()?;
            Ok(census.take_link(link)?.into_file()?)
        })?;
        for _ in 0..MOST_CENSUS_PAUSES {
            let read = io::copy(&mut census, &mut io::sink());
            drain();
            if !read.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
                return Ok(read.map(drop)?);
            }
        }
        Err(Error::RingFull)
    }

    fn with_census<T>(&self, action: impl FnOnce(&mut Iter) -> Result<T>) -> Result<T> {
        action((&mut *self.programs.get(CENSUS)?).try_into()?)
    }
}
