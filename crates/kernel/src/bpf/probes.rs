//! The maps of the uprobe program, the program once it is needed, and what watches for tracers.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::{Rc, Weak};

use aya::maps::{Map, MapData};
use aya::programs::raw_trace_point::RawTracePointLink;
use aya_obj::generated::bpf_prog_type;
use profiler_common::maps::SessionKey;
use profiler_common::probe::{MAX_COUNTED_STACKS, Probe, ProbeControl, ProbeCounters};
use profiler_common::runtime::python::{KNOWN_FRAME_SLOTS, Readers};
use profiler_common::watch::WatchControl;

use super::error::Result;
use super::hash_map::KernelMap;
use super::lease::{KeeperFiles, LeaseMaps};
use super::programs::Programs;
use super::shared::SharedArray;
use super::uprobe::UprobeProgram;

/// While one exists, the kernel looks at each thread that leaves a CPU.
pub struct TracerWatch {
    _link: Rc<RawTracePointLink>,
}

pub struct ProbeMaps {
    pub leases: LeaseMaps,
    programs: Programs,
    control: SharedArray<ProbeControl>,
    counters: SharedArray<ProbeCounters>,
    hits: KernelMap<u64, u64>,
    tracer_watch: Weak<RawTracePointLink>,
    /// The descriptor of each map of every program.
    all: HashMap<String, OwnedFd>,
    probes_at_once: u32,
    program: Option<UprobeProgram>,
    watch_control: SharedArray<WatchControl>,
    watch_readers: SharedArray<Readers>,
    watch_program: Option<OwnedFd>,
}

impl ProbeMaps {
    pub(super) fn new(
        programs: Programs,
        take: impl Fn(&str) -> Result<Map>,
        all: HashMap<String, OwnedFd>,
        probes_at_once: u32,
    ) -> Result<Self> {
        Ok(Self {
            leases: LeaseMaps::among(&all)?,
            programs,
            control: SharedArray::new(take("PROBE_CONTROL")?)?,
            counters: SharedArray::new(take("PROBE_COUNTERS")?)?,
            hits: KernelMap::new(take("HITS")?)?,
            tracer_watch: Weak::new(),
            all,
            probes_at_once,
            program: None,
            watch_control: SharedArray::new(take("WATCH_CONTROL")?)?,
            watch_readers: SharedArray::new(take("WATCH_READERS")?)?,
            watch_program: None,
        })
    }

    pub fn set_control(&self, session: SessionKey, control: ProbeControl) {
        self.control.set(session.slot(), control);
    }

    pub fn counters(&self, slot: u32) -> ProbeCounters {
        self.counters.get(slot).unwrap_or_default()
    }

    pub fn set_watch_control(&self, session: SessionKey, control: WatchControl) {
        self.watch_control.set(session.slot(), control);
    }

    pub fn clear_watch_control(&self, session: SessionKey) {
        self.set_watch_control(session, bytemuck::zeroed());
    }

    /// For all watchpoints of that one's session and build.
    pub fn set_readers(&self, watchpoint: Probe, readers: Readers) {
        self.watch_readers.set(watchpoint.readers(), readers);
    }

    pub fn watch_program(&mut self) -> Result<File> {
        self.program()?;
        let program = match &mut self.watch_program {
            Some(program) => program,
            empty => empty.insert(super::uprobe::load(
                "on_watchpoint",
                (bpf_prog_type::BPF_PROG_TYPE_PERF_EVENT, 0),
                &self.all,
            )?),
        };
        Ok(program.try_clone()?.into())
    }

    /// How often the kernel has counted a stack.
    pub fn hits(&self, stack: u64) -> u64 {
        self.hits.get(stack).unwrap_or(0)
    }

    pub fn forget_hits(&mut self, stack: u64) {
        self.hits.remove(stack);
    }

    pub fn keeper_files(&mut self) -> Result<KeeperFiles> {
        let [leases, stops, counters, watch] = LeaseMaps::files(&self.all)?;
        let UprobeProgram { program, is_multi } = self.program()?;
        Ok(KeeperFiles {
            is_multi: *is_multi,
            files: [program.try_clone()?.into(), leases, stops, counters, watch],
        })
    }

    pub fn watch_for_tracers(&mut self) -> Result<TracerWatch> {
        let link = match self.tracer_watch.upgrade() {
            Some(link) => link,
            None => Rc::new(self.programs.attach("on_tracer", "sched_switch")?),
        };
        self.tracer_watch = Rc::downgrade(&link);
        Ok(TracerWatch { _link: link })
    }

    fn program(&mut self) -> Result<&UprobeProgram> {
        match &mut self.program {
            Some(program) => Ok(program),
            empty => {
                // Until now these had one entry, since most daemons never probe.
                enlarge(&mut self.all, "PROBE_SCRATCH", self.probes_at_once)?;
                enlarge(&mut self.all, "KNOWN_FRAMES", KNOWN_FRAME_SLOTS)?;
                self.hits =
                    KernelMap::new(Map::HashMap(enlarge(&mut self.all, "HITS", MAX_COUNTED_STACKS)?))?;
                Ok(empty.insert(UprobeProgram::load(&self.all)?))
            }
        }
    }
}

/// Replaces a map that no loaded program uses.
fn enlarge(all: &mut HashMap<String, OwnedFd>, name: &str, entries: u32) -> Result<MapData> {
    let small = MapData::from_fd(all[name].try_clone()?)?.info()?;
    let large = aya_obj::Map::new_from_params(
        small.map_type()? as u32,
        small.key_size(),
        small.value_size(),
        entries,
        0,
    );
    let large = MapData::create(large, name, None)?;
    all.insert(name.into(), large.fd().as_fd().try_clone_to_owned()?);
    Ok(large)
}
