//! BPF hash maps of plain data.

use aya::maps::{HashMap, Map, MapData};
use profiler_common::maps::MAX_PROCESSES;

use super::error::Result;

/// Gives aya a value that is plain data by bytemuck's rules.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Plain<T>(pub(super) T);

// SAFETY: `bytemuck::Pod` promises all that `aya::Pod` asks.
unsafe impl<T: bytemuck::Pod> aya::Pod for Plain<T> {}

/// A hash map whose failures are not errors: a missing entry only makes the kernel do less.
pub(super) struct KernelMap<K, V>(HashMap<MapData, Plain<K>, Plain<V>>);

impl<K: bytemuck::Pod, V: bytemuck::Pod> KernelMap<K, V> {
    pub(super) fn new(map: Map) -> Result<Self> {
        Ok(Self(map.try_into()?))
    }

    pub(super) fn insert(&mut self, key: K, value: V) -> bool {
        self.0.insert(Plain(key), Plain(value), 0).is_ok()
    }

    pub(super) fn get(&self, key: K) -> Option<V> {
        self.0.get(&Plain(key), 0).ok().map(|value| value.0)
    }

    pub(super) fn keys(&self) -> Vec<K> {
        self.0.keys().take(2 * MAX_PROCESSES as usize).filter_map(|key| Some(key.ok()?.0)).collect()
    }

    pub(super) fn remove(&mut self, key: K) {
        let _ = self.0.remove(&Plain(key));
    }
}
