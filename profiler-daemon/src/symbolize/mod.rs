//! Naming addresses. Samples are stored by address at once, and named in batches off the hot path.

mod debug_file;
mod demangle;
mod kernel;
mod native;
mod site;

use std::io;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;
use profiler_common::walk::WalkEnd;
use profiler_report::{Function, Kind};

pub(crate) use self::demangle::source_name;
use self::kernel::KernelSymbols;
pub(crate) use self::native::{Call, Counting, Names, NativeSymbols, Symbols};
pub(crate) use self::site::{Site, SiteCache, SiteFrame, Stage};
use crate::binary::Binary;
use crate::engine::{Inbox, Message};
use crate::worker::{Failure, Lane, Request, Worker};

/// Keeps each request to a worker within its time limit.
const BATCH: usize = 4096;

#[derive(Default)]
struct Tools {
    worker: Worker,
    kernel: KernelSymbols,
    /// Binaries that ran out of time once, and would hold up every query again.
    too_slow: Vec<u64>,
}

pub(crate) struct Symbolizer {
    lane: Lane<Tools>,
    inbox: Inbox,
    kernel: SiteCache,
    /// The binaries that have sites without names.
    waiting: Vec<Rc<Binary>>,
    markers: HashMap<WalkEnd, Arc<Site>>,
    pub(crate) no_file: Arc<Site>,
}

impl Symbolizer {
    pub(crate) fn new(inbox: Inbox) -> io::Result<Self> {
        Ok(Self {
            lane: Lane::spawn("symbolize")?,
            inbox,
            kernel: SiteCache::default(),
            waiting: Vec::new(),
            markers: HashMap::default(),
            no_file: Site::named("[code without a file]", Kind::Native),
        })
    }

    pub(crate) fn marker(&mut self, end: WalkEnd) -> Arc<Site> {
        self.markers
            .entry(end)
            .or_insert_with(|| Site::named(&format!("[{}]", end.reason()), Kind::Marker))
            .clone()
    }

    pub(crate) fn kernel_site(&mut self, address: u64) -> Arc<Site> {
        self.kernel.site(address)
    }

    pub(crate) fn native_site(&mut self, binary: &Rc<Binary>, file_offset: u64) -> Arc<Site> {
        let mut sites = binary.sites.borrow_mut();
        let was_waiting = !sites.unnamed.is_empty();
        let site = sites.site(file_offset);
        if !was_waiting && !sites.unnamed.is_empty() {
            self.waiting.push(binary.clone());
        }
        site
    }

    /// Starts naming the sites that are new.
    pub(crate) fn name_new_sites(&mut self) {
        for binary in self.waiting.drain(..) {
            let unnamed = std::mem::take(&mut binary.sites.borrow_mut().unnamed);
            let plumbing = binary.python().is_some();
            let (id, file, inbox) = (binary.id, binary.file.clone(), self.inbox.clone());
            self.lane.run(move |tools| {
                for batch in unnamed.chunks(BATCH) {
                    let file_offsets = batch.iter().map(|(offset, _)| *offset).collect();
                    let request = Request::Symbolize { binary: id, module: file.name(), file_offsets };
                    let names =
                        (!tools.too_slow.contains(&id)).then(|| file.ask(&mut tools.worker, &request));
                    let names = names.transpose().unwrap_or_else(|failure| {
                        tools.too_slow.extend(matches!(failure, Failure::TooSlow).then_some(id));
                        inbox.send(Message::Unnameable(id, failure.to_string()));
                        None
                    });
                    give_names(batch, names.unwrap_or_default(), &file.name(), plumbing);
                }
            });
        }
        let unnamed = std::mem::take(&mut self.kernel.unnamed);
        if !unnamed.is_empty() {
            self.lane.run(move |tools| tools.kernel.give_names(&unnamed));
        }
    }

    /// Calls `then`, on another thread, once every site made so far has its names.
    pub(crate) fn when_named(&mut self, then: impl FnOnce() + Send + 'static) {
        self.name_new_sites();
        self.lane.run(|_| then());
    }

    pub(crate) fn sweep(&mut self, now_ns: u64) {
        self.kernel.sweep(now_ns);
    }
}

fn give_names(sites: &[(u64, Arc<Site>)], names: Names, module: &str, plumbing: bool) {
    let adopt =
        |function: Function| Arc::new(Function { plumbing: function.plumbing || plumbing, ..function });
    let functions: Vec<Arc<Function>> = names.functions.into_iter().map(adopt).collect();
    let mut places = names.places.into_iter();
    for (offset, site) in sites {
        let mut frames: Vec<SiteFrame> = (places.next().unwrap_or_default().into_iter())
            .filter_map(|place| {
                Some(SiteFrame {
                    function: functions.get(place.function)?.clone(),
                    stage: place.stage,
                    file: place.file.into(),
                    line: place.line,
                })
            })
            .collect();
        if frames.is_empty() {
            frames.push(SiteFrame::new(adopt(native::unnamed(module, *offset)), 0));
        }
        site.set(frames);
    }
}
