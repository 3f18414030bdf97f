//! Lists of BPF arrays, which take the kernel's memory only as arrays are added.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use aya::maps::{ArrayOfMaps, Map, MapData};
use aya_obj::Object;

use super::error::{Error, Result};

pub(super) struct Chunks {
    list: ArrayOfMaps<MapData>,
    definition: aya_obj::Map,
    /// Kernel 6.1 takes a chunk only if it has types, as the one that aya showed it had.
    types: Arc<OwnedFd>,
    made: Vec<MapData>,
}

impl Chunks {
    pub(super) fn new(list: Map, name: &str, (object, types): (&Object, &Arc<OwnedFd>)) -> Result<Self> {
        let definition = object.maps[name].inner();
        let definition =
            definition.ok_or_else(|| Error::object("a list of maps does not say what they are"))?;
        Ok(Self { list: list.try_into()?, definition, types: types.clone(), made: Vec::new() })
    }

    pub(super) fn len(&self) -> u32 {
        self.made.len() as u32
    }

    /// As the programs declare it.
    pub(super) fn entries_each(&self) -> u32 {
        self.definition.max_entries()
    }

    pub(super) fn create(&self, entries: u32) -> Result<MapData> {
        let mut definition = self.definition.clone();
        definition.set_max_entries(entries);
        Ok(MapData::create(definition, "chunk", Some(self.types.as_fd()))?)
    }

    /// It waits for a grace period of the kernel's: some tens of milliseconds.
    pub(super) fn set(&mut self, index: u32, chunk: MapData) -> Result<()> {
        self.list.set(index, &chunk, 0)?;
        self.made.push(chunk);
        Ok(())
    }
}

/// The programs' working memory. It follows the CPUs that have been online, and not the slots that could hold one.
pub(super) struct CpuScratch {
    chunks: Chunks,
    covered: Vec<u32>,
}

impl CpuScratch {
    /// The CPUs below `first_cpus` share one array, since adding each would wait.
    pub(super) fn new(mut chunks: Chunks, first_cpus: u32) -> Result<Self> {
        chunks.set(0, chunks.create(first_cpus)?)?;
        Ok(Self { chunks, covered: (0..first_cpus).collect() })
    }

    pub(super) fn cover(&mut self, cpu: u32) -> Result<()> {
        if !self.covered.contains(&cpu) {
            self.chunks.set(cpu, self.chunks.create(1)?)?;
            self.covered.push(cpu);
        }
        Ok(())
    }
}
