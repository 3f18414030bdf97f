//! The programs' object file, for what aya's loader cannot make of it.

use std::mem::offset_of;
use std::os::fd::OwnedFd;

use aya_obj::Object;
use aya_obj::generated::{bpf_attr, bpf_map_type};
use aya_obj::maps::bpf_map_def;
use object::{Object as _, ObjectSection};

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

/// A copy, aligned as aya wants it, in which each hash map has lost its one flag: the one against preallocation.
pub(super) fn preallocating() -> Result<Vec<u64>> {
    let file = object::File::parse(PROGRAMS).map_err(Error::object)?;
    let section = file.section_by_name("maps").and_then(|section| section.file_range());
    let (start, len) = section.ok_or_else(|| Error::missing("maps"))?;
    let mut copy: Vec<u64> = bytemuck::pod_collect_to_vec(PROGRAMS);
    let words: &mut [u32] = bytemuck::cast_slice_mut(&mut copy);
    let definitions = &mut words[start as usize / 4..][..len as usize / 4];
    for definition in definitions.chunks_exact_mut(size_of::<bpf_map_def>() / 4) {
        if definition[offset_of!(bpf_map_def, map_type) / 4] == bpf_map_type::BPF_MAP_TYPE_HASH as u32 {
            definition[offset_of!(bpf_map_def, map_flags) / 4] = 0;
        }
    }
    Ok(copy)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_hash_maps_lose_their_flag() {
        let flags = |bytes: &[u8]| {
            let maps = Object::parse(bytes).unwrap().maps;
            ["WAITS", "VIEWS", "FILES", "TABLES"].map(|name| maps[name].map_flags() != 0)
        };
        assert_eq!(flags(PROGRAMS), [true; 4]);
        assert_eq!(flags(bytemuck::cast_slice(&preallocating().unwrap())), [false, false, false, true]);
    }
}
