//! Finding a binary's separate debug file.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use object::{Object, ReadRef};

use crate::binary::{Elf, with_elf};
use crate::files::Companions;

pub(super) fn find(elf: &Elf, companions: &Companions) -> Option<File> {
    let build_id = elf.build_id().ok().flatten();
    let link = elf.gnu_debuglink().ok().flatten();
    let mut paths: Vec<PathBuf> = Vec::new();
    if let Some([first, rest @ ..]) = build_id {
        let rest: String = rest.iter().map(|byte| format!("{byte:02x}")).collect();
        paths.push(format!("/usr/lib/debug/.build-id/{first:02x}/{rest}.debug").into());
    }
    if let Some((name, _)) = link {
        let name = Path::new(OsStr::from_bytes(name));
        paths.extend([name.into(), Path::new(".debug").join(name)]);
    }
    let is_its = |debug: &Elf| match build_id {
        Some(_) => debug.build_id().ok().flatten() == build_id,
        None => checksum(debug) == link.map(|(_, checksum)| checksum),
    };
    let download = || companions.download(build_id.filter(|_| elf.section_by_name(".debug_info").is_none())?);
    let mut candidates =
        paths.iter().filter_map(|path| companions.open(path)).chain(std::iter::once_with(download).flatten());
    candidates
        .find(|file| companions.errors.tolerate(with_elf(file, |debug| Ok(is_its(debug)))) == Some(true))
}

/// Whether reading its DWARF opens no other file. blazesym would follow a link by itself, to a FIFO
/// or out of the target's root.
pub(super) fn stands_alone(elf: &Elf) -> bool {
    [".gnu_debuglink", ".gnu_debugaltlink", ".debug_sup"]
        .iter()
        .all(|name| elf.section_by_name(name).is_none())
}

fn checksum(elf: &Elf) -> Option<u32> {
    Some(crc32fast::hash(elf.data().read_bytes_at(0, elf.data().len().ok()?).ok()?))
}
