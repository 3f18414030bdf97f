//! The worker's side: give up every privilege, then answer requests until the daemon goes.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::process::{Gid, Resource, Rlimit, Uid, setrlimit};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use serde::Serialize;

use super::allowance::Usage;
use super::{Companion, NOBODY, Reply, Request, allocator, wire};
use crate::binary::{compile_table, inspect};
use crate::symbolize::{MachineNames, NativeSymbols, PerfMaps};

const MEMORY_LIMIT_BYTES: u64 = 4 << 30;

pub fn serve() -> io::Result<()> {
    confine()?;
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (mut symbols, mut perf_maps) = (NativeSymbols::default(), PerfMaps::default());
    let mut machines = MachineNames::default();
    while let Some(file) = wire::receive_file(&socket)? {
        let companions = Companions { socket: &socket, binary_written: file.metadata()?.modified()? };
        let (ceiling_bytes, request) = wire::receive(&socket)?;
        limit_memory(ceiling_bytes)?;
        match request {
            Request::Inspect => answer(&socket, inspect(&file)),
            Request::CompileTable => answer(&socket, compile_table(&file).map(bytemuck::cast_vec::<_, u64>)),
            Request::PlanProbes { module, wish } => {
                answer(&socket, crate::probe::plan(&file, &module, &wish, &companions))
            }
            Request::NameGenerated { map, addresses } => {
                answer(&socket, perf_maps.name(map, &file, &addresses))
            }
            Request::NameInMachine { process, instance, frames } => {
                answer(&socket, Ok(machines.name(process, &instance, &file, &frames)))
            }
            Request::Symbolize { binary, module, file_offsets } => {
                answer(&socket, symbols.name(binary, &module, file, &file_offsets, &companions))
            }
        }?;
        crate::heap::give_back();
    }
    Ok(())
}

/// A worker opens no path itself. The daemon does, inside the target's root and with its permissions.
pub(crate) struct Companions<'a> {
    socket: &'a UnixStream,
    pub(crate) binary_written: std::time::SystemTime,
}

impl Companions<'_> {
    /// A relative path starts from the binary's folder.
    pub(crate) fn open(&self, path: &Path) -> Option<File> {
        self.ask(Companion::Path(path.into()))
    }

    pub(crate) fn download(&self, build_id: &[u8]) -> Option<File> {
        self.ask(Companion::BuildId(build_id.into()))
    }

    fn ask(&self, companion: Companion) -> Option<File> {
        wire::send(self.socket, &Reply::<()>::Open(companion)).ok()?;
        wire::receive_file(self.socket).ok()?
    }
}

fn limit_memory(ceiling_bytes: Option<u64>) -> io::Result<()> {
    let maximum = rustix::process::getrlimit(Resource::Data).maximum;
    let current = ceiling_bytes.into_iter().chain(maximum).min();
    allocator::abort_on_failure_below(ceiling_bytes.and(maximum).unwrap_or(0));
    Ok(setrlimit(Resource::Data, Rlimit { current, maximum })?)
}

/// Takes a file in memory, which `RLIMIT_DATA` does not count, out of this request's allowance.
pub(crate) fn set_aside(bytes: u64) -> io::Result<()> {
    let Rlimit { current, maximum } = rustix::process::getrlimit(Resource::Data);
    let Some(ceiling_bytes) = current.filter(|_| current != maximum) else { return Ok(()) };
    if Usage::of(std::process::id()).allocated_bytes + bytes > ceiling_bytes {
        std::process::abort();
    }
    limit_memory(Some(ceiling_bytes - bytes))
}

fn answer(socket: &UnixStream, result: anyhow::Result<impl Serialize>) -> io::Result<()> {
    wire::send(socket, &Reply::Answer(result.map_err(|error| format!("{error:#}"))))
}

/// These calls act on one thread, which is all that a worker has.
fn confine() -> io::Result<()> {
    thread::set_name(c"profilerd-parse")?;
    // Before Linux 6.4 its first use reads /proc/self/auxv, which changing the user forbids.
    procfs::page_size();
    if rustix::process::geteuid().is_root() {
        let (uid, gid) = (Uid::from_raw(NOBODY), Gid::from_raw(NOBODY));
        thread::set_thread_groups(&[])?;
        thread::set_thread_res_gid(gid, gid, gid)?;
        thread::set_thread_res_uid(uid, uid, uid)?;
    }
    let none = CapabilitySet::empty();
    thread::set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    thread::set_no_new_privs(true)?;
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    for (resource, limit) in [(Resource::Data, MEMORY_LIMIT_BYTES), (Resource::Nproc, 0), (Resource::Core, 0)]
    {
        let limit = Some(rustix::process::getrlimit(resource).maximum.map_or(limit, |most| most.min(limit)));
        setrlimit(resource, Rlimit { current: limit, maximum: limit })?;
    }
    Ok(())
}
