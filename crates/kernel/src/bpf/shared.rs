//! BPF arrays that are mapped into the daemon, so that writing to them takes no system call.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};

use aya::maps::{Map, MapData};
use bytemuck::Pod;
use memmap2::{MmapOptions, MmapRaw};
use range_alloc::RangeAllocator;
use rustix::mm::{MapFlags, ProtFlags, mmap};

use super::chunks::Chunks;
use super::error::{Error, Result};

/// Each word of an entry is read and written atomically. `T` must be made of whole, aligned words.
pub(super) struct SharedArray<T> {
    memory: MmapRaw,
    len: u32,
    chunks: Option<RefCell<Chunks>>,
    /// A program that is loaded later refers to it by this descriptor.
    _map: Option<MapData>,
    entry: PhantomData<T>,
}

impl<T: Pod> SharedArray<T> {
    /// It takes the kernel's memory only as it is filled. What is not yet reads as zeros. The chunks are mapped side by side.
    pub(super) fn growing(chunks: Chunks, len: u32) -> Result<Self> {
        let reserved = len.next_multiple_of(chunks.entries_each()) as usize * size_of::<T>();
        let memory = MmapOptions::new().len(reserved).no_reserve_swap().map_anon()?.into();
        let array = Self { memory, len, chunks: Some(chunks.into()), _map: None, entry: PhantomData };
        array.grow_to(1).map(|()| array)
    }

    fn grow_to(&self, len: u32) -> Result<()> {
        let Some(mut chunks) = self.chunks.as_ref().map(RefCell::borrow_mut) else { return Ok(()) };
        let (entries_each, bytes) = (chunks.entries_each(), chunks.entries_each() as usize * size_of::<T>());
        for index in chunks.len()..len.min(self.len).div_ceil(entries_each) {
            let chunk = chunks.create(entries_each)?;
            // SAFETY: it replaces a part of our own reservation, to which nothing has been written.
            unsafe {
                let (place, access) = (
                    self.memory.as_mut_ptr().add(index as usize * bytes),
                    ProtFlags::READ | ProtFlags::WRITE,
                );
                mmap(place.cast(), bytes, access, MapFlags::SHARED | MapFlags::FIXED, chunk.fd(), 0)
                    .map_err(std::io::Error::from)?;
            }
            chunks.set(index, chunk)?;
        }
        Ok(())
    }

    pub(super) fn new(map: Map) -> Result<Self> {
        let Map::Array(map) = map else { return Err(Error::object("a shared map is not an array")) };
        let info = map.info()?;
        if info.value_size() as usize != size_of::<T>() {
            return Err(Error::object("a shared map has entries of another size"));
        }
        let len = info.max_entries();
        let memory =
            MmapOptions::new().len(len as usize * size_of::<T>()).map_raw(map.fd().as_fd().as_raw_fd())?;
        Ok(Self { memory, len, chunks: None, _map: Some(map), entry: PhantomData })
    }

    pub(super) fn len(&self) -> u32 {
        self.len
    }

    fn words(&self, index: u32) -> Option<&[AtomicU64]> {
        // SAFETY: the mapping is page-aligned, lives as long as `self`, and is only used as atomics.
        let all: &[AtomicU64] =
            unsafe { std::slice::from_raw_parts(self.memory.as_ptr().cast(), self.memory.len() / 8) };
        all.chunks_exact(size_of::<T>() / 8).nth(index as usize)
    }

    pub(super) fn get(&self, index: u32) -> Option<T> {
        let mut entry = [T::zeroed()];
        for (word, shared) in
            bytemuck::must_cast_slice_mut::<T, u64>(&mut entry).iter_mut().zip(self.words(index)?)
        {
            *word = shared.load(Ordering::Acquire);
        }
        Some(entry[0])
    }

    pub(super) fn set(&self, index: u32, entry: T) {
        let shared = self.words(index).expect("the index came from this array's allocator");
        for (word, shared) in bytemuck::must_cast_slice::<T, u64>(&[entry]).iter().zip(shared) {
            shared.store(*word, Ordering::Release);
        }
    }
}

/// A shared array that is handed out in runs.
pub(super) struct Arena<T> {
    pub(super) array: SharedArray<T>,
    free: Rc<RefCell<RangeAllocator<u32>>>,
}

/// A run of an [`Arena`], which is free again when this is dropped.
pub(super) struct Run {
    pub(super) range: Range<u32>,
    free: Rc<RefCell<RangeAllocator<u32>>>,
}

impl Drop for Run {
    fn drop(&mut self) {
        self.free.borrow_mut().free_range(self.range.clone());
    }
}

impl<T: Pod> Arena<T> {
    pub(super) fn new(array: SharedArray<T>) -> Self {
        Self { free: Rc::new(RefCell::new(RangeAllocator::new(0..array.len))), array }
    }

    /// `None` if there is no room, or nothing to store.
    pub(super) fn store(&self, entries: &[T]) -> Option<Run> {
        let len = u32::try_from(entries.len()).ok().filter(|len| *len > 0)?;
        let range = self.free.borrow_mut().allocate_range(len).ok()?;
        let run = Run { range, free: self.free.clone() };
        self.array
            .grow_to(run.range.end)
            .inspect_err(|error| tracing::error!("a map cannot grow: {}", error.describe()))
            .ok()?;
        run.range.clone().zip(entries).for_each(|(index, entry)| self.array.set(index, *entry));
        Some(run)
    }

    pub(super) fn has_room(&self, len: u32) -> bool {
        let mut free = self.free.borrow_mut();
        free.allocate_range(len).map(|range| free.free_range(range)).is_ok()
    }

    pub(super) fn used_bytes(&self) -> u64 {
        u64::from(self.array.len - self.free.borrow().total_available()) * size_of::<T>() as u64
    }
}
