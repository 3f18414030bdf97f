//! The maps through which a probing session is ended without the daemon.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::OwnedFd;

use aya::maps::{Map, MapData};
use profiler_common::maps::{Counters, SessionKey};
use profiler_common::probe::{ProbeLease, ProbeStop};

use super::error::Result;
use super::shared::SharedArray;
use super::timers::sum_of_cpus;
use super::uprobe::UprobeProgram;

pub struct LeaseMaps {
    leases: SharedArray<ProbeLease>,
    stops: SharedArray<ProbeStop>,
    counters: SharedArray<Counters>,
}

impl LeaseMaps {
    const NAMES: [&str; 3] = ["PROBE_LEASES", "PROBE_STOPS", "COUNTERS"];

    pub(super) fn files(all: &HashMap<String, OwnedFd>) -> Result<[File; 3]> {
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

    /// `None` once the daemon has ended it.
    pub fn lease(&self, session: SessionKey) -> Option<ProbeLease> {
        self.leases.get(session.slot()).filter(|lease| lease.session == session.0)
    }

    pub fn set_lease(&self, session: SessionKey, lease: ProbeLease) {
        self.leases.set(session.slot(), lease);
    }

    /// How the kernel or a keeper last ended a session of this slot.
    pub fn last_stop(&self, slot: u32) -> ProbeStop {
        // The session is written last and read last, so the rest is known to be its own only at the second reading.
        let read = || self.stops.get(slot).unwrap_or_default();
        let mut stop = read();
        while std::mem::replace(&mut stop, read()).session != stop.session {}
        stop
    }

    pub fn set_stop(&self, stop: ProbeStop) {
        self.stops.set(SessionKey(stop.session).slot(), stop);
    }

    /// Those of its slot, since the programs were loaded.
    pub fn ticks(&self, session: SessionKey) -> u64 {
        sum_of_cpus(&self.counters, session.slot()).taken
    }
}

/// What a keeper of probes is sent: the uprobe program, and then the [`LeaseMaps`].
pub struct KeeperFiles {
    pub is_multi: bool,
    pub files: [File; 4],
}

impl KeeperFiles {
    pub fn open(self) -> Result<(UprobeProgram, LeaseMaps)> {
        let [program, maps @ ..] = self.files;
        Ok((UprobeProgram { program: program.into(), is_multi: self.is_multi }, LeaseMaps::open(maps)?))
    }
}
