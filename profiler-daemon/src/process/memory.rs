//! Reading what lies in a target's memory. That faults its pages in, and a page on a network or FUSE
//! file system may never arrive, so another thread does it and the engine waits only so long.

use std::cell::RefCell;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, LazyLock, Mutex, mpsc};
use std::time::Duration;

use foldhash::HashMap;
use profiler_common::memory::{Memory, PAGE_BYTES};

use crate::worker::{Lane, SPARES};

const PATIENCE: Duration = Duration::from_secs(1);

static READERS: LazyLock<Option<Lane<()>>> = LazyLock::new(|| Lane::spawn("read-memory", SPARES).ok());
/// The processes that a read is waiting on.
static BUSY: Mutex<Vec<u32>> = Mutex::new(Vec::new());

/// `None` if it takes too long, or if an earlier read of that process still hangs.
pub(crate) fn read_with_patience<T: Send + 'static>(
    pid: u32,
    read: impl FnOnce() -> Option<T> + Send + 'static,
) -> Option<T> {
    BUSY.lock().ok().filter(|busy| !busy.contains(&pid) && busy.len() <= SPARES as usize)?.push(pid);
    let (done, result) = mpsc::channel();
    READERS.as_ref()?.run(move |()| {
        let read = read();
        BUSY.lock().map(|mut busy| busy.retain(|other| *other != pid)).ok();
        let _ = done.send(read);
    });
    result.recv_timeout(PATIENCE).ok()?
}

pub(crate) struct ProcessMemory {
    pid: u32,
    pub(crate) file: Arc<File>,
}

impl ProcessMemory {
    pub(crate) fn open(pid: u32, tid: u32) -> Option<Self> {
        Some(Self { pid, file: Arc::new(File::open(format!("/proc/{tid}/mem")).ok()?) })
    }
}

impl Memory for ProcessMemory {
    fn read(&self, address: u64, into: &mut [u8]) -> bool {
        let (file, mut bytes) = (self.file.clone(), vec![0; into.len()]);
        let read = read_with_patience(self.pid, move || {
            file.read_exact_at(&mut bytes, address).ok().map(|()| bytes)
        });
        read.map(|bytes| into.copy_from_slice(&bytes)).is_some()
    }
}

/// The pages that were last read of a process. They stand in for it once it has exited.
#[derive(Default)]
pub(crate) struct PageCopies {
    /// Each with the reading in which it was last tried.
    pages: RefCell<HashMap<u64, (u64, Vec<u8>)>>,
    reading: u64,
}

impl PageCopies {
    const MOST_PAGES: usize = 1024;

    /// The memory in `file`, of which each page is read once. It may block.
    pub(crate) fn over<'a>(&'a mut self, file: &'a File) -> impl Memory {
        self.reading += 1;
        Reading(self, file)
    }
}

struct Reading<'a>(&'a PageCopies, &'a File);

impl Memory for Reading<'_> {
    fn read(&self, mut address: u64, mut into: &mut [u8]) -> bool {
        let Self(copies, file) = self;
        if into.len() as u64 > PAGE_BYTES {
            return file.read_exact_at(into, address).is_ok();
        }
        let mut pages = copies.pages.borrow_mut();
        if pages.len() > PageCopies::MOST_PAGES {
            pages.clear();
        }
        while !into.is_empty() {
            let (reading, page) = pages.entry(address / PAGE_BYTES).or_default();
            if std::mem::replace(reading, copies.reading) != copies.reading {
                let mut fresh = vec![0; PAGE_BYTES as usize];
                if file.read_exact_at(&mut fresh, address & !(PAGE_BYTES - 1)).is_ok() {
                    *page = fresh;
                }
            }
            let Some(rest @ [_, ..]) = page.get((address % PAGE_BYTES) as usize..) else { return false };
            let (filled, unfilled) = into.split_at_mut(into.len().min(rest.len()));
            filled.copy_from_slice(&rest[..filled.len()]);
            (address, into) = (address.wrapping_add(filled.len() as u64), unfilled);
        }
        true
    }
}
