//! A process's code that has no file, and the perf map in which its JIT may name that.

use std::cell::{OnceCell, RefCell, RefMut};
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use rustix::time::ClockId;

use super::{SiteCache, give_names};
use crate::binary::Origin;
use crate::clock::{self, SECOND};
use crate::worker::{Lane, Request, Worker};

pub(crate) struct GeneratedCode {
    pid: u32,
    sites: RefCell<SiteCache>,
    /// Found at the first sample in such code, so that it can be read once the process has gone.
    map: OnceCell<Option<Arc<MapLocation>>>,
}

struct MapLocation {
    origin: Origin,
    path: PathBuf,
    /// An older map is that of an earlier owner of the pid.
    started_unix_ns: i64,
    /// Kept open, since a container's `/tmp` goes with it.
    file: OnceLock<File>,
}

impl MapLocation {
    fn of(pid: u32) -> Option<Self> {
        let process = procfs::process::Process::new(pid as i32).ok()?;
        let own_pid = *process.status().ok()?.nspid?.last()?;
        let started_ns = process.stat().ok()?.starttime * (SECOND / procfs::ticks_per_second());
        Some(Self {
            origin: Origin::of_process(pid).ok()?,
            file: OnceLock::new(),
            path: format!("/tmp/perf-{own_pid}.map").into(),
            started_unix_ns: clock::unix_ns() - clock::read_ns(ClockId::Boottime) + started_ns as i64,
        })
    }

    /// With an id that tells it from any other map.
    fn open(&self) -> Option<(&File, (u64, u64))> {
        let file = self
            .file
            .get()
            .or_else(|| self.origin.open(&self.path).ok().map(|file| self.file.get_or_init(|| file)))?;
        let stat = file.metadata().ok().filter(|stat| self.origin.trusts(stat))?;
        // The clock of files is coarse.
        let is_fresh = stat.mtime() >= self.started_unix_ns / SECOND as i64 - 1;
        is_fresh.then_some((file, (self.started_unix_ns as u64, stat.ino())))
    }
}

impl GeneratedCode {
    pub(crate) fn new(pid: u32) -> Self {
        Self { pid, sites: RefCell::default(), map: OnceCell::new() }
    }

    pub(super) fn is_new(&self) -> bool {
        self.map.get().is_none()
    }

    pub(super) fn sites(&self) -> RefMut<'_, SiteCache> {
        self.map.get_or_init(|| MapLocation::of(self.pid).map(Arc::new));
        self.sites.borrow_mut()
    }

    pub(super) fn name_fresh(&self, lane: &Lane<Worker>) {
        let (mut sites, location) = (self.sites(), self.map.get().cloned().flatten());
        sites.name_fresh(lane, move |worker, batch| {
            let Some((file, map)) = location.as_deref().and_then(MapLocation::open) else { return };
            let addresses = batch.iter().map(|(address, _)| *address).collect();
            let names = worker.call(&Request::NameGenerated { map, addresses }, file, |_| None);
            give_names(batch.iter().map(|(_, site)| (site, false)), names.unwrap_or_default(), false);
        });
        // A JIT reuses its memory, so a name holds only for a moment.
        sites.clear();
    }
}
