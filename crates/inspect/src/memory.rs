//! Reading a target's memory. That faults its pages in, and a page on a network or FUSE file system may never arrive.

use std::cell::RefCell;
use std::fs::File;
use std::os::unix::fs::FileExt;

use foldhash::HashMap;
use profiler_common::memory::{Memory, PAGE_BYTES};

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
    pub(crate) fn over<'a>(&'a mut self, file: &'a File) -> ProcessMemory<'a> {
        self.reading += 1;
        ProcessMemory(self, file)
    }
}

pub(crate) struct ProcessMemory<'a>(&'a PageCopies, &'a File);

impl Memory for ProcessMemory<'_> {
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

/// Reading values and texts.
pub(crate) trait Peek: Memory {
    fn get<T: bytemuck::Pod>(&self, base: u64, offset: u64) -> Option<T> {
        let mut value = T::zeroed();
        self.read(base.wrapping_add(offset), bytemuck::bytes_of_mut(&mut value)).then_some(value)
    }

    fn pointer(&self, base: u64, offset: u64) -> Option<u64> {
        self.get(base, offset)
    }

    /// `None` if `len` is over `most`.
    fn bytes(&self, address: u64, len: u64, most: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; Some(len).filter(|len| *len <= most)? as usize];
        self.read(address, &mut bytes).then_some(bytes)
    }

    /// Up to a NUL, or to 200 bytes.
    fn text(&self, address: u64) -> Option<String> {
        let bytes = (0..200).map(|index| self.get::<u8>(address, index)).take_while(|byte| *byte != Some(0));
        Some(String::from_utf8_lossy(&bytes.collect::<Option<Vec<u8>>>()?).into())
    }
}

impl<M: Memory> Peek for M {}
