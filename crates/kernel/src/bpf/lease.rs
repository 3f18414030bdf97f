//! The maps through which a probing session is ended without the daemon.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::OwnedFd;

use aya::maps::{Map, MapData};
use bytemuck::Pod;
use profiler_common::maps::{Counters, SessionKey};
use profiler_common::probe::{ProbeLease, ProbeStop};
use profiler_common::watch::WatchCounters;

use super::error::Result;
use super::shared::SharedArray;
use super::timers::sum_of_cpus;
use super::uprobe::UprobeProgram;

pub struct LeaseMaps {
    leases: SharedArray<ProbeLease>,
    stops: SharedArray<ProbeStop>,
    counters: SharedArray<Counters>,
    watch_counters: SharedArray<WatchCounters>,
}

impl LeaseMaps {
    const NAMES: [&str; 4] = ["PROBE_LEASES", "PROBE_STOPS", "COUNTERS", "WATCH_COUNTERS"];

    pub(super) fn files(all: &HashMap<String, OwnedFd>) -> Result<[File; 4]> {
        let [leases, stops, counters, watch] = Self::NAMES.map(|name| all[name].try_clone());
        Ok([leases?, stops?, counters?, watch?].map(File::from))
    }

    pub(super) fn among(all: &HashMap<String, OwnedFd>) -> Result<Self> {
        Self::open(Self::files(all)?)
    }

    fn open(files: [File; 4]) -> Result<Self> {
        let [leases, stops, counters, watch] =
            files.map(|file| MapData::from_fd(file.into()).map(Map::Array));
        Ok(Self {
            leases: SharedArray::new(leases?)?,
            stops: SharedArray::new(stops?)?,
            counters: SharedArray::new(counters?)?,
            watch_counters: SharedArray::new(watch?)?,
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
        read_whole(&self.stops, slot, |stop| stop.session)
    }

    pub fn set_stop(&self, stop: ProbeStop) {
        self.stops.set(SessionKey(stop.session).slot(), stop);
    }

    /// Those of its slot, since the programs were loaded.
    pub fn ticks(&self, session: SessionKey) -> u64 {
        sum_of_cpus(&self.counters, session.slot()).taken
    }

    pub fn watch_counters(&self, slot: u32) -> WatchCounters {
        read_whole(&self.watch_counters, slot, |counters| counters.audited)
    }

    /// The slot must have no watchpoints.
    pub fn set_watch_counters(&self, slot: u32, counters: WatchCounters) {
        self.watch_counters.set(slot, counters);
    }
}

/// The session is written last and read last, so the rest is known to be its own only at the second reading.
fn read_whole<T: Pod + Default>(array: &SharedArray<T>, slot: u32, session_of: fn(&T) -> u64) -> T {
    let read = || array.get(slot).unwrap_or_default();
    let mut entry = read();
    while session_of(&std::mem::replace(&mut entry, read())) != session_of(&entry) {}
    entry
}

/// What a keeper of probes is sent: the uprobe program, and then the [`LeaseMaps`].
pub struct KeeperFiles {
    pub is_multi: bool,
    pub files: [File; 5],
}

impl KeeperFiles {
    pub fn open(self) -> Result<(UprobeProgram, LeaseMaps)> {
        let [program, maps @ ..] = self.files;
        Ok((UprobeProgram { program: program.into(), is_multi: self.is_multi }, LeaseMaps::open(maps)?))
    }
}
