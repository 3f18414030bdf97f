//! Reading a target's memory. That faults its pages in, and a page on a network or FUSE file system may never arrive.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::FileExt;

use foldhash::HashMap;
use profiler_common::memory::{Memory, PAGE_BYTES, Snapshot};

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

/// The memory in a file, as it is at each read.
pub(crate) struct Uncopied<'a>(pub(crate) &'a File);

impl Memory for Uncopied<'_> {
    fn read(&self, address: u64, into: &mut [u8]) -> bool {
        self.0.read_exact_at(into, address).is_ok()
    }
}

/// Reads a little more than is asked for, which is mostly the rest of an object. What it gives is only a few reads old.
pub(crate) struct ReadAhead<M> {
    memory: M,
    /// Each with its address, from the oldest.
    pieces: RefCell<VecDeque<(u64, Vec<u8>)>>,
}

impl<M> ReadAhead<M> {
    const PIECES: usize = 4;
    const BYTES_BEFORE: u64 = 16;
    const BYTES: u64 = 384;

    pub(crate) fn new(memory: M) -> Self {
        Self { memory, pieces: RefCell::default() }
    }

    pub(crate) fn forget(&self) {
        self.pieces.borrow_mut().iter_mut().for_each(|(_, bytes)| bytes.clear());
    }
}

impl<M: Memory> Memory for ReadAhead<M> {
    fn read(&self, address: u64, into: &mut [u8]) -> bool {
        let mut pieces = self.pieces.borrow_mut();
        if pieces.iter().any(|(start, bytes)| Snapshot { address: *start, bytes }.read(address, into)) {
            return true;
        }
        let before = (address % PAGE_BYTES).min(Self::BYTES_BEFORE);
        let (start, len) = (address - before, Self::BYTES.min(PAGE_BYTES - (address - before) % PAGE_BYTES));
        if before + into.len() as u64 > len {
            return self.memory.read(address, into);
        }
        let (_, mut bytes) =
            if pieces.len() < Self::PIECES { None } else { pieces.pop_front() }.unwrap_or_default();
        bytes.resize(len as usize, 0);
        let is_read = self.memory.read(start, &mut bytes)
            && Snapshot { address: start, bytes: &bytes }.read(address, into);
        pieces.extend(is_read.then_some((start, bytes)));
        is_read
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
