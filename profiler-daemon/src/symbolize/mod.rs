//! Naming addresses. Samples are stored by address at once, and named in batches off the hot path.

mod cache;
mod debug_file;
mod demangle;
mod generated;
mod kernel;
mod machine;
mod native;
mod perf_map;
mod site;

use std::io;
use std::rc::{Rc, Weak};
use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use profiler_common::runtime::VmFrame;
use profiler_common::walk::WalkEnd;
use profiler_report::{Function, Kind};

pub(crate) use self::cache::SiteCache;
pub(crate) use self::demangle::source_name;
pub(crate) use self::generated::GeneratedCode;
use self::kernel::KernelSymbols;
pub(crate) use self::kernel::kernel_key;
pub(crate) use self::machine::{MachineCode, MachineNames};
pub(crate) use self::native::{Call, Counting, Names, NativeSymbols, Symbols};
pub(crate) use self::perf_map::PerfMaps;
pub(crate) use self::site::{Site, SiteFrame, Stage};
use crate::binary::Binary;
use crate::engine::{Inbox, Message};
use crate::worker::{Lane, Request, SPARES, Worker};

const KERNEL_SITE_BYTES: usize = 4 << 20;
const MACHINE_SITE_BYTES: usize = 24 << 20;
/// Set on an offset whose site stands for all of its function.
const WHOLE_FUNCTION: u64 = 1 << 63;

pub(crate) struct Symbolizer {
    lane: Lane<Worker>,
    /// Its workers are given processes' memory, and so are kept from those that parse files.
    machine_lane: Lane<Worker>,
    /// Those that have sites.
    machines: HashMap<u64, Weak<MachineCode>>,
    kernel_lane: Lane<()>,
    kernel_symbols: Arc<Mutex<KernelSymbols>>,
    inbox: Inbox,
    kernel: SiteCache,
    /// What has sites without names.
    binaries: Vec<Rc<Binary>>,
    generated: Vec<Rc<GeneratedCode>>,
    machine_code: Vec<Rc<MachineCode>>,
    /// Some of that is in its first sample. Its debug file or perf map may be on a mount that goes with it.
    /// The names in a virtual machine go with its process.
    pub(crate) has_newcomer: bool,
    markers: HashMap<WalkEnd, Arc<Site>>,
    no_file: Arc<Function>,
    unknown_kernel: Arc<Function>,
}

impl Symbolizer {
    pub(crate) fn new(inbox: Inbox) -> io::Result<Self> {
        let function = |name: &str, module: &str, kind: Kind| {
            Arc::new(Function {
                name: name.into(),
                module: module.into(),
                kind: kind.into(),
                ..Function::default()
            })
        };
        let (kernel_lane, kernel_symbols) =
            (Lane::spawn("kallsyms", 0)?, Arc::<Mutex<KernelSymbols>>::default());
        let symbols = kernel_symbols.clone();
        kernel_lane.run(move |()| *symbols.lock().expect("a panic ends the daemon") = KernelSymbols::read());
        Ok(Self {
            lane: Lane::spawn("symbolize", SPARES)?,
            machine_lane: Lane::spawn("machines", SPARES)?,
            machines: HashMap::default(),
            machine_code: Vec::new(),
            kernel_lane,
            kernel_symbols,
            inbox,
            kernel: SiteCache::default(),
            binaries: Vec::new(),
            generated: Vec::new(),
            has_newcomer: false,
            markers: HashMap::default(),
            no_file: function("[code without a file]", "", Kind::Native),
            // Never the address: it would tell any client where the kernel lies.
            unknown_kernel: function("[unknown kernel function]", kernel::MODULE, Kind::Kernel),
        })
    }

    pub(crate) fn marker(&mut self, end: WalkEnd) -> Arc<Site> {
        self.markers
            .entry(end)
            .or_insert_with(|| Site::named(&format!("[{}]", end.reason()), Kind::Marker))
            .clone()
    }

    pub(crate) fn kernel_site(&mut self, address: u64, now_ns: u64) -> Arc<Site> {
        self.kernel.site(address, now_ns, || Site::unnamed(self.unknown_kernel.clone(), None)).0
    }

    pub(crate) fn native_site(&mut self, binary: &Rc<Binary>, file_offset: u64, now_ns: u64) -> Arc<Site> {
        self.has_newcomer |= binary.sites.borrow().is_new();
        let new = || Site::unnamed(binary.stand_in(), Some(file_offset & !WHOLE_FUNCTION));
        let (site, is_first) = binary.sites.borrow_mut().site(file_offset, now_ns, new);
        self.binaries.extend(is_first.then(|| binary.clone()));
        site
    }

    /// The function at that offset, with no line and no inlined calls.
    pub(crate) fn function_site(&mut self, binary: &Rc<Binary>, file_offset: u64, now_ns: u64) -> Arc<Site> {
        self.native_site(binary, file_offset | WHOLE_FUNCTION, now_ns)
    }

    pub(crate) fn generated_site(&mut self, code: &Rc<GeneratedCode>, address: u64) -> Arc<Site> {
        self.has_newcomer |= code.is_new();
        let (site, is_first) = code.sites().site(address, 0, || Site::unnamed(self.no_file.clone(), None));
        self.generated.extend(is_first.then(|| code.clone()));
        site
    }

    pub(crate) fn machine_site(&mut self, code: &Rc<MachineCode>, frame: VmFrame, now_ns: u64) -> Arc<Site> {
        let (site, is_first) = code.site(frame, now_ns);
        if is_first {
            self.has_newcomer = true;
            self.machine_code.push(code.clone());
            self.machines.insert(code.id(), Rc::downgrade(code));
        }
        site
    }

    /// Runs `then` once the names that were asked of processes' memory have been read, or are slow to be.
    pub(crate) fn after_reading_memory(&self, then: impl FnOnce() + Send + 'static) {
        if self.machines.is_empty() { then() } else { self.machine_lane.run(|_| then()) }
    }

    /// Starts naming the sites that are new.
    pub(crate) fn name_new_sites(&mut self) {
        self.has_newcomer = false;
        for binary in self.binaries.drain(..) {
            let plumbing = binary.is_plumbing();
            let (id, file, inbox) = (binary.id, binary.file.clone(), self.inbox.clone());
            binary.sites.borrow_mut().name_fresh(&self.lane, move |worker, batch| {
                let file_offsets = batch.iter().map(|(offset, _)| *offset & !WHOLE_FUNCTION).collect();
                match file.ask(worker, &Request::Symbolize { binary: id, module: file.name(), file_offsets })
                {
                    Ok(names) => give_names(
                        batch.iter().map(|(offset, site)| (site, offset & WHOLE_FUNCTION != 0)),
                        names,
                        plumbing,
                    ),
                    Err(failure) => inbox.send(Message::Unnameable(id, failure.to_string())),
                }
            });
        }
        self.generated.drain(..).for_each(|code| code.name_fresh(&self.lane));
        self.machine_code.drain(..).for_each(|code| code.name_fresh(&self.machine_lane));
        let symbols = self.kernel_symbols.clone();
        self.kernel.name_fresh(&self.kernel_lane, move |(), batch| {
            symbols.lock().expect("a panic ends the daemon").give_names(batch);
        });
    }

    pub(crate) fn sweep(&mut self, now_ns: u64) {
        self.machines.retain(|_, code| code.strong_count() > 0);
        let machines: Vec<_> = self.machines.values().filter_map(Weak::upgrade).collect();
        machines.iter().for_each(|code| code.check(&self.machine_lane, now_ns));
        SiteCache::trim(machines.iter().map(|code| code.sites.borrow_mut()).collect(), MACHINE_SITE_BYTES);
        SiteCache::trim(vec![&mut self.kernel], KERNEL_SITE_BYTES);
    }
}

/// Each site comes with whether it stands for all of its function.
fn give_names<'a>(sites: impl Iterator<Item = (&'a Arc<Site>, bool)>, names: Names, plumbing: bool) {
    let adopt =
        |function: Function| Arc::new(Function { plumbing: function.plumbing || plumbing, ..function });
    let functions: Vec<Arc<Function>> = names.functions.into_iter().map(adopt).collect();
    for ((site, is_whole_function), places) in sites.zip(names.places) {
        let frames = places.into_iter().filter_map(|place| {
            let function = functions.get(place.function)?.clone();
            Some(SiteFrame {
                function,
                stage: place.stage,
                file: place.file.into(),
                line: place.line,
                doubt: place.doubt,
            })
        });
        let frames: Vec<SiteFrame> = if is_whole_function {
            frames.take(1).map(|frame| SiteFrame::new(frame.function, 0)).collect()
        } else {
            frames.collect()
        };
        if !frames.is_empty() {
            site.set(frames);
        }
    }
}
