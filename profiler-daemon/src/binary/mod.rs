//! The files that processes run: one record for each, shared by all who map it.

mod debuginfod;
mod disassembly;
mod eh_frame;
mod elf;
mod file;
mod frame_analysis;
mod frame_state;
#[cfg(test)]
mod fuzz;
mod gaps;
mod go;
mod open;
mod plt;
mod probe_site;
mod tables;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;
use profiler_common::maps::MAX_TABLES;
use profiler_common::native::{Row, Table};
use profiler_common::runtime::python::Layout;
use profiler_report::Function;
use profiler_report::text::printable;

pub(crate) use self::debuginfod::Debuginfod;
pub(crate) use self::disassembly::{Disassembly, Routine, decode, piece_at};
pub(crate) use self::eh_frame::{compile_table, function_ranges};
pub(crate) use self::elf::{Elf, Facts, Segments, bytes_at, exported, inspect, with_elf};
pub(crate) use self::file::BinaryFile;
pub(crate) use self::go::GoTable;
pub(crate) use self::open::Origin;
pub(crate) use self::probe_site::{addresses_in_probe, quick_probe_site};
use self::tables::Residence;
pub(crate) use self::tables::Tables;
use crate::bpf::TableMaps;
use crate::clock::{Now, SECOND};
use crate::engine::{Inbox, Message};
use crate::process::Mapped;
use crate::runtime::{machine, python};
use crate::symbolize::SiteCache;
use crate::worker::{Failure, Lane, Request, SPARES, Worker};

/// The slot of the table for code that has no file.
pub(crate) const NO_TABLE_SLOT: u32 = 0;
/// An open file pins its mount and its disk space, so one that nobody maps is not kept for long.
const KEEP_UNUSED_NS: u64 = 60 * SECOND;
const MAX_UNUSED: usize = 128;
const SITE_BYTES: usize = 24 << 20;
const MAX_UNOPENED: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct FileKey {
    device: u64,
    inode: u64,
    size: u64,
    changed: (i64, i64),
}

pub(crate) struct Known {
    pub(crate) segments: Segments,
    python: Option<(python::Build, Layout)>,
    machine: Option<machine::Build>,
    launches_python: bool,
    pub(crate) is_greenlet: bool,
    pub(crate) asyncio: Option<python::Asyncio>,
    pub(crate) is_generated: bool,
}

pub(crate) struct Binary {
    /// Never reused.
    pub(crate) id: u64,
    key: FileKey,
    pub(crate) file: Arc<BinaryFile>,
    /// Its index in the kernel's array of tables.
    pub(crate) slot: u32,
    /// Unset until a worker has inspected the file.
    pub(crate) facts: OnceCell<Known>,
    pub(crate) sites: RefCell<SiteCache>,
    /// When a sample last had a frame in it.
    pub(crate) sampled_ns: Cell<u64>,
    mapped_ns: Cell<u64>,
    residence: RefCell<Residence>,
    stand_in: OnceCell<Arc<Function>>,
    problem: OnceCell<String>,
}

impl Binary {
    /// The interpreter in it, if that is one whose frames can be walked.
    pub(crate) fn python(&self) -> Option<&(python::Build, Layout)> {
        self.facts.get()?.python.as_ref()
    }

    pub(crate) fn machine(&self) -> Option<&machine::Build> {
        self.facts.get()?.machine.as_ref()
    }

    /// Whether the kernel walks a process differently for having it.
    pub(crate) fn is_of_a_runtime(&self) -> bool {
        self.python().is_some()
            || self.machine().is_some()
            || self.facts.get().is_some_and(|facts| facts.asyncio.is_some())
    }

    /// Whether the mixed view hides all its frames.
    pub(crate) fn is_plumbing(&self) -> bool {
        self.python().is_some() || self.machine().is_some_and(machine::Build::is_plumbing)
    }

    /// Where in the file its Python's evaluator begins.
    pub(crate) fn evaluator_offset(&self) -> Option<u64> {
        self.facts.get()?.segments.file_offset(self.python()?.0.evaluator)
    }

    /// What its addresses are shown with while they have no names.
    pub(crate) fn stand_in(&self) -> Arc<Function> {
        let new =
            || Function { module: self.file.name(), plumbing: self.is_plumbing(), ..Function::default() };
        self.stand_in.get_or_init(|| Arc::new(new())).clone()
    }

    /// Its inode, if it is a program whose command line is Python's.
    pub(crate) fn python_launcher(&self) -> Option<u64> {
        self.facts.get()?.launches_python.then_some(self.key.inode)
    }

    /// Notes why the file cannot be fully profiled. `cause` completes a sentence about it.
    pub(crate) fn report(&self, cause: &str) {
        let problem = describe_problem(&self.file.path, cause);
        if self.problem.set(problem.clone()).is_ok() {
            tracing::warn!("{problem}");
        }
    }
}

/// Anonymous memory that is shared has an inode, and no program in it.
fn is_shared_memory(path: &Path) -> bool {
    ["/dev/zero", "/SYSV", "/anon_hugepage"].iter().any(|name| path.to_string_lossy().starts_with(name))
}

fn describe_problem(path: &Path, cause: &str) -> String {
    printable(&format!("{} cannot be fully profiled: {cause}", path.display())).into_owned()
}

pub(crate) struct Binaries {
    by_key: HashMap<FileKey, Rc<Binary>>,
    /// By the device, inode and path of a mapping: for when its process and its mount have gone.
    by_mapping: HashMap<(u64, u64, PathBuf), FileKey>,
    debuginfod: Arc<Debuginfod>,
    free_slots: Vec<u32>,
    last_id: u64,
    /// The latest problems with files that could not be opened.
    unopened: VecDeque<String>,
    vdso: Option<Rc<Binary>>,
    inspector: Lane<Worker>,
    inbox: Inbox,
    pub(crate) tables: Tables,
}

impl Binaries {
    pub(crate) fn new(maps: TableMaps, inbox: Inbox, debuginfod: Debuginfod) -> io::Result<Self> {
        maps.tables.set(NO_TABLE_SLOT, Table::NONE);
        let mut binaries = Self {
            by_key: HashMap::default(),
            by_mapping: HashMap::default(),
            debuginfod: Arc::new(debuginfod),
            free_slots: (NO_TABLE_SLOT + 1..MAX_TABLES).rev().collect(),
            last_id: 0,
            unopened: VecDeque::new(),
            vdso: None,
            inspector: Lane::spawn("inspect", SPARES)?,
            tables: Tables::new(maps, inbox.clone())?,
            inbox,
        };
        binaries.vdso =
            open::vdso().and_then(|file| binaries.register(file, Path::new(open::VDSO), None)).ok();
        Ok(binaries)
    }

    /// The file behind a mapping of thread `tid`'s process.
    pub(crate) fn open(&mut self, tid: u32, mapped: &Mapped, now_ns: u64) -> Option<Rc<Binary>> {
        // A 32-bit process has another vDSO, at a low address.
        if mapped.path.as_os_str() == open::VDSO && mapped.range.start > u64::from(u32::MAX) {
            return self.vdso.clone();
        }
        if mapped.inode == 0 || is_shared_memory(&mapped.path) {
            return None;
        }
        let mapping = (mapped.device, mapped.inode, mapped.path.clone());
        let opened = open::mapped_file(tid, mapped, Now::read().to_unix_ns(now_ns))
            .and_then(|file| self.register(file, &mapped.path, Some(tid)));
        // We hold that file open, so no other can have taken its inode.
        let seen = || self.by_key.get(self.by_mapping.get(&mapping)?).filter(|seen| seen.file.is_intact());
        match opened.or_else(|error| seen().cloned().ok_or(error)) {
            Ok(binary) => {
                if self.by_mapping.len() < MAX_TABLES as usize {
                    self.by_mapping.insert(mapping, binary.key);
                }
                binary.mapped_ns.set(now_ns);
                Some(binary)
            }
            Err(error) => {
                let problem = describe_problem(&mapped.path, &format!("opening it failed: {error}"));
                self.unopened.retain(|other| *other != problem);
                self.unopened.push_front(problem);
                self.unopened.truncate(MAX_UNOPENED);
                None
            }
        }
    }

    fn register(&mut self, file: File, path: &Path, tid: Option<u32>) -> io::Result<Rc<Binary>> {
        let stat = file.metadata()?;
        let key = FileKey {
            device: stat.dev(),
            inode: stat.ino(),
            size: stat.len(),
            changed: (stat.ctime(), stat.ctime_nsec()),
        };
        if let Some(known) = self.by_key.get(&key) {
            return Ok(known.clone());
        }
        self.last_id += 1;
        let origin = tid.and_then(|tid| Origin::of_binary(tid).ok());
        let binary = Rc::new(Binary {
            id: self.last_id,
            key,
            file: Arc::new(BinaryFile::new(file, path, origin, self.debuginfod.clone())?),
            slot: self.free_slots.pop().ok_or_else(|| io::Error::other("too many files are mapped"))?,
            facts: OnceCell::new(),
            sites: RefCell::default(),
            sampled_ns: Cell::new(0),
            mapped_ns: Cell::new(0),
            residence: RefCell::default(),
            stand_in: OnceCell::new(),
            problem: OnceCell::new(),
        });
        let (file, inbox) = (binary.file.clone(), self.inbox.clone());
        self.inspector
            .run(move |worker| inbox.send(Message::Inspected(key, file.ask(worker, &Request::Inspect))));
        self.by_key.insert(key, binary.clone());
        Ok(binary)
    }

    pub(crate) fn is_inspecting(&self) -> bool {
        self.by_key.values().any(|binary| binary.facts.get().is_none())
    }

    /// Blocks, for a short while at most, until the answers about the files opened so far are in the inbox.
    pub(crate) fn await_inspections(&self) {
        let (done, wait) = std::sync::mpsc::channel::<()>();
        self.inspector.run(|_| drop(done));
        let _ = wait.recv_timeout(std::time::Duration::from_secs(2));
    }

    pub(crate) fn inspected(&self, key: FileKey, facts: Result<Facts, Failure>) -> Option<&Rc<Binary>> {
        let binary = self.by_key.get(&key)?;
        // As .NET and others map their generated code.
        let is_generated = matches!(facts, Err(Failure::Refused(_)))
            && binary.file.path.to_string_lossy().starts_with("/memfd:");
        if is_generated {
            self.tables.leave_empty(binary);
        }
        let facts = facts
            .inspect_err(|failure| {
                if !is_generated {
                    binary.report(&failure.to_string())
                }
            })
            .unwrap_or_default();
        let python = facts.python.interpreter.and_then(|build| {
            let layout = build.layout().inspect_err(|cause| binary.report(cause)).ok()?;
            Some((build, layout))
        });
        binary
            .facts
            .set(Known {
                segments: facts.segments,
                python,
                machine: facts.machine.and_then(|build| build.inspect_err(|cause| binary.report(cause)).ok()),
                launches_python: facts.python.is_launcher,
                is_generated,
                is_greenlet: facts.python.is_greenlet,
                asyncio: facts.python.asyncio,
            })
            .ok()
            .map(|()| binary)
    }

    pub(crate) fn compiled(&self, key: FileKey, rows: Result<Vec<Row>, Failure>, now_ns: u64) {
        if let Some(binary) = self.by_key.get(&key) {
            self.tables.install(binary, rows, self.by_key.values(), now_ns);
        }
    }

    pub(crate) fn report(&self, id: u64, cause: &str) {
        self.by_key.values().filter(|binary| binary.id == id).for_each(|binary| binary.report(cause));
    }

    pub(crate) fn problems(&self) -> Vec<String> {
        let mut problems: Vec<String> =
            self.by_key.values().filter_map(|binary| binary.problem.get().cloned()).collect();
        problems.extend(self.unopened.iter().cloned());
        problems.sort();
        problems.dedup();
        problems
    }

    /// Closes files that nobody has mapped for a while.
    pub(crate) fn sweep(&mut self, now_ns: u64) {
        let mut unused = Vec::new();
        for binary in self.by_key.values() {
            self.tables.retry_if_refused(binary, now_ns);
            if Rc::strong_count(binary) == 1 {
                unused.push((now_ns.saturating_sub(binary.mapped_ns.get()), binary.key));
            } else {
                binary.mapped_ns.set(now_ns);
            }
        }
        unused.sort_by_key(|(unused_ns, _)| *unused_ns);
        let kept = unused.partition_point(|(unused_ns, _)| *unused_ns < KEEP_UNUSED_NS).min(MAX_UNUSED);
        for binary in unused[kept..].iter().filter_map(|(_, key)| self.by_key.remove(key)) {
            self.tables.unload(&binary);
            self.free_slots.push(binary.slot);
        }
        self.by_mapping.retain(|_, key| self.by_key.contains_key(key));
        SiteCache::trim(self.by_key.values().map(|binary| binary.sites.borrow_mut()).collect(), SITE_BYTES);
    }
}
