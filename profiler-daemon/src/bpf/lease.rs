//! The maps through which a probing session is ended without the daemon, and what watches for tracers.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use anyhow::{Context, Result};
use aya::maps::{Map, MapData};
use aya::programs::RawTracePoint;
use aya::programs::raw_trace_point::RawTracePointLink;
use profiler_common::maps::{Counters, SessionKey};
use profiler_common::probe::{ProbeLease, ProbeStop};

use super::{Kernel, ProbeMaps, SharedArray, UprobeProgram, sum_of_cpus};

pub(crate) struct LeaseMaps {
    pub(crate) leases: SharedArray<ProbeLease>,
    pub(crate) stops: SharedArray<ProbeStop>,
    counters: SharedArray<Counters>,
}

impl LeaseMaps {
    const NAMES: [&str; 3] = ["PROBE_LEASES", "PROBE_STOPS", "COUNTERS"];

    fn files(all: &HashMap<String, OwnedFd>) -> Result<[File; 3]> {
        let [leases, stops, counters] = Self::NAMES.map(|name| all[name].try_clone());
        Ok([leases?, stops?, counters?].map(File::from))
    }

    pub(super) fn among(all: &HashMap<String, OwnedFd>) -> Result<Self> {
        Self::open(Self::files(all)?)
    }

    fn open(files: [File; 3]) -> Result<Self> {
        let [leases, stops, counters] = files.map(|file| MapData::from_fd(file.into()).map(Map::Array));
        Ok(Self {
            leases: SharedArray::new(leases?)?,
            stops: SharedArray::new(stops?)?,
            counters: SharedArray::new(counters?)?,
        })
    }

    pub(crate) fn stop_of(&self, session: SessionKey) -> Option<ProbeStop> {
        // Read again, since the session is written last and read last.
        self.stops.get(session.slot()).filter(|stop| stop.session == session.0)?;
        self.stops.get(session.slot())
    }

    /// Those of its slot, since the programs were loaded.
    pub(crate) fn ticks(&self, session: SessionKey) -> u64 {
        sum_of_cpus(&self.counters, session.slot()).taken
    }
}

/// What a keeper of probes is sent: the uprobe program, and then the [`LeaseMaps`].
pub(crate) struct KeeperFiles {
    pub(crate) is_multi: bool,
    pub(crate) files: [File; 4],
}

impl KeeperFiles {
    pub(crate) fn open(self) -> Result<(UprobeProgram, LeaseMaps)> {
        let [program, maps @ ..] = self.files;
        Ok((UprobeProgram { program: program.into(), is_multi: self.is_multi }, LeaseMaps::open(maps)?))
    }
}

/// While one exists, the kernel looks at each thread that leaves a CPU.
pub(crate) type TracerWatch = Rc<RawTracePointLink>;

impl ProbeMaps {
    pub(crate) fn keeper_files(&mut self) -> Result<KeeperFiles> {
        let [leases, stops, counters] = LeaseMaps::files(&self.all)?;
        let UprobeProgram { program, is_multi } = self.program()?;
        Ok(KeeperFiles { is_multi: *is_multi, files: [program.try_clone()?.into(), leases, stops, counters] })
    }

    pub(crate) fn watch_for_tracers(&mut self, kernel: &mut Kernel) -> Result<TracerWatch> {
        if let Some(watch) = self.tracer_watch.upgrade() {
            return Ok(watch);
        }
        let program: &mut RawTracePoint =
            kernel.programs.program_mut("on_tracer").context("on_tracer")?.try_into()?;
        if program.fd().is_err() {
            program.load().context("the kernel refused the program on_tracer")?;
        }
        let link = program.attach("sched_switch").context("cannot attach to sched_switch")?;
        let watch = Rc::new(program.take_link(link)?);
        self.tracer_watch = Rc::downgrade(&watch);
        Ok(watch)
    }
}
