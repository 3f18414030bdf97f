//! Telling the kernel about processes: which are chosen, and what they have mapped.

use std::collections::VecDeque;
use std::rc::Rc;

use profiler_common::maps::{MAX_PROCESS_MAPPINGS, Mapping, SESSION_SLOTS, View, choice_key};
use profiler_common::runtime::python::Layout;

use super::{AddressSpace, Process};
use crate::binary::NO_TABLE_SLOT;
use crate::bpf::{Lease, ProcessMaps};
use crate::clock::MILLISECOND;

/// How long a replaced view's mappings stay: a walk may be under way, or a fork have copied it.
const GRACE_NS: u64 = 200 * MILLISECOND;

pub(super) struct Publisher {
    pub(super) maps: ProcessMaps,
    _fixed_machines: Option<Lease>,
    last_serial: u32,
    layouts: Vec<Layout>,
    retired: VecDeque<(u64, Rc<AddressSpace>)>,
}

impl Publisher {
    pub(super) fn new(maps: ProcessMaps) -> Self {
        Self {
            _fixed_machines: maps.machines.store(&super::machine::FIXED),
            maps,
            last_serial: 0,
            layouts: Vec::new(),
            retired: VecDeque::new(),
        }
    }

    /// Without room for the view, the kernel sends the process's stacks as copies. False if the
    /// kernel would ignore it: it notes a fork or an exec a moment after perf does.
    pub(super) fn publish(
        &mut self,
        pid: u32,
        Process { space, machine, .. }: &Process,
        as_of_ns: u64,
    ) -> bool {
        let is_current =
            |maps: &ProcessMaps| maps.starts.get(pid).is_none_or(|start_ns| start_ns <= as_of_ns);
        if !is_current(&self.maps) {
            return false;
        }
        if space.placed.get().is_none() {
            let mappings = space.regions.iter().take(MAX_PROCESS_MAPPINGS as usize).map(|region| Mapping {
                start: region.range.start,
                end: region.range.end,
                file_offset: region.file_offset,
                table: region.binary.as_ref().map_or(NO_TABLE_SLOT, |binary| binary.slot).into(),
            });
            if let Some(lease) = self.maps.mappings.store(&mappings.collect::<Vec<_>>()) {
                self.last_serial = self.last_serial.wrapping_add(1).max(1);
                let _ = space.placed.set((self.last_serial, lease));
            }
        }
        let (serial, mappings) =
            space.placed.get().map_or((0, 0..0), |(serial, lease)| (*serial, lease.range.clone()));
        let (python, python_layout) = space
            .python_with_asyncio()
            .and_then(|(python, layout)| Some((python, self.layout_index(&layout)?)))
            .unwrap_or_default();
        machine.advance(pid, space, &self.maps.machines, as_of_ns);
        let view = View {
            as_of_ns,
            serial,
            first_mapping: mappings.start,
            mapping_count: mappings.len() as u32,
            python_layout,
            python,
            machine: machine.index().into(),
        };
        self.maps.views.insert(pid, view);
        is_current(&self.maps)
    }

    fn layout_index(&mut self, layout: &Layout) -> Option<u32> {
        let index = self.layouts.iter().position(|known| known == layout).unwrap_or(self.layouts.len());
        if index == self.layouts.len() {
            self.maps.layouts.get(index as u32)?;
            self.maps.layouts.set(index as u32, *layout);
            self.layouts.push(*layout);
        }
        Some(index as u32)
    }

    pub(super) fn retire(&mut self, space: Rc<AddressSpace>) {
        if space.placed.get().is_some() {
            self.retired.push_back((crate::clock::monotonic_ns(), space));
        }
    }

    /// `now_ns` is a time up to which every event has been applied and published.
    pub(super) fn free_retired(&mut self, now_ns: u64) {
        while self.retired.pop_front_if(|(retired_ns, _)| *retired_ns + GRACE_NS < now_ns).is_some() {}
    }

    pub(super) fn withdraw(&mut self, pid: u32) {
        self.maps.views.remove(pid);
        self.maps.starts.remove(pid);
        (0..SESSION_SLOTS).for_each(|slot| self.maps.chosen.remove(choice_key(pid, slot)));
    }
}
