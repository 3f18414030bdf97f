//! The programs' object file, for what aya's loader cannot make of it.

use std::os::fd::OwnedFd;

use aya_obj::Object;
use aya_obj::generated::bpf_attr;
use aya_obj::maps::bpf_map_def;
use object::{Object as _, ObjectSection, ObjectSymbol};

use super::error::{Error, Result};
use super::perf::bpf_open;

pub(super) const PROGRAMS: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/programs.o"));
const BPF_BTF_LOAD: libc::c_long = 18;

/// With its types, loaded into the kernel.
pub(super) fn parse() -> Result<(Object, OwnedFd)> {
    let mut object = Object::parse(PROGRAMS).map_err(Error::object)?;
    let features = aya::features().btf().ok_or(Error::TakesNoBtf)?;
    let btf = object.fixup_and_sanitize_btf(features)?.ok_or_else(|| Error::missing("BTF"))?.to_bytes();
    // SAFETY: zero is a valid `bpf_attr`, the command reads the member that is filled, and `btf` outlives it.
    let types = unsafe {
        let mut attr: bpf_attr = std::mem::zeroed();
        (attr.__bindgen_anon_7.btf, attr.__bindgen_anon_7.btf_size) = (btf.as_ptr() as u64, btf.len() as u32);
        bpf_open(BPF_BTF_LOAD, &attr)
    };
    Ok((object, types.map_err(Error::TypesRefused)?))
}

/// A copy, aligned as aya wants it, in which a hash map has lost its one flag: the one against preallocation.
pub(super) fn preallocating(map: &str) -> Result<Vec<u64>> {
    let file = object::File::parse(PROGRAMS).map_err(Error::object)?;
    let position = || {
        let symbol = file.symbol_by_name(map)?;
        let (start, _) = file.section_by_index(symbol.section_index()?).ok()?.file_range()?;
        Some((start + symbol.address()) as usize)
    };
    let flags = position().ok_or_else(|| Error::missing(map))? + std::mem::offset_of!(bpf_map_def, map_flags);
    let mut copy: Vec<u64> = bytemuck::pod_collect_to_vec(PROGRAMS);
    bytemuck::cast_slice_mut::<_, u8>(&mut copy)[flags..flags + size_of::<u32>()].fill(0);
    Ok(copy)
}
