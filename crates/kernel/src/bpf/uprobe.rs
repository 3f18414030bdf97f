//! Loading and attaching the uprobe program. aya has no `uprobe_multi`, which attaches thousands of
//! probes at once, and without which detaching takes a tenth of a second for each.

use std::collections::{HashMap, HashSet};
use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use aya_obj::generated::{bpf_attr, bpf_prog_type};
use perf_event_open_sys::{bindings as sys, perf_event_open};
use profiler_common::probe::Probe;
use profiler_model::bytes::text_until_nul;

use super::error::{Error, Result};
use super::perf::{BPF_LINK_CREATE, bpf_open, checked, link};

const BPF_PROG_LOAD: libc::c_long = 5;
const BPF_TRACE_UPROBE_MULTI: u32 = 48;

pub struct UprobeProgram {
    pub(super) program: OwnedFd,
    pub(super) is_multi: bool,
}

/// Probes that stay attached until this is dropped, which waits for the kernel's grace periods.
pub struct Attached(Vec<OwnedFd>);

#[repr(C)]
#[derive(Default)]
struct MultiLink {
    program: i32,
    target: u32,
    attach_type: u32,
    flags: u32,
    path: u64,
    offsets: u64,
    reference_counters: u64,
    cookies: u64,
    count: u32,
    multi_flags: u32,
    pid: u32,
    padding: u32,
}

impl UprobeProgram {
    /// `maps` holds the descriptor of each map that the other programs use.
    pub(super) fn load(maps: &HashMap<String, OwnedFd>) -> Result<Self> {
        let load_uprobe =
            |attach_type| load("on_probe", (bpf_prog_type::BPF_PROG_TYPE_KPROBE, attach_type), maps);
        let multi = Self { program: load_uprobe(BPF_TRACE_UPROBE_MULTI)?, is_multi: true };
        // A kernel that has the link refuses a folder with EBADF. One whose pid filter covers every
        // thread, as 6.6 to 6.9 did not at first, refuses a negative pid before that.
        let refusal = |pid| {
            multi
                .attach_multi(c"/".into(), pid, &[(0, Probe(0))])
                .err()
                .and_then(|error| error.raw_os_error())
        };
        if refusal(0) == Some(libc::EBADF) && refusal(u32::MAX) == Some(libc::EINVAL) {
            return Ok(multi);
        }
        Ok(Self { program: load_uprobe(0)?, is_multi: false })
    }

    /// Attaches at offsets in the file at `path`, for one process alone.
    pub fn attach(&self, path: &str, pid: u32, probes: &[(u64, Probe)]) -> io::Result<Attached> {
        let path = CString::new(path)?;
        if self.is_multi {
            return Ok(Attached(vec![self.attach_multi(path, pid, probes)?]));
        }
        let event_type = std::fs::read_to_string("/sys/bus/event_source/devices/uprobe/type")?;
        let mut attached = Attached(Vec::new());
        for (offset, probe) in probes {
            let mut attr = sys::perf_event_attr::default();
            attr.size = size_of_val(&attr) as u32;
            attr.type_ = event_type.trim().parse().map_err(io::Error::other)?;
            attr.__bindgen_anon_3.uprobe_path = path.as_ptr() as u64;
            attr.__bindgen_anon_4.probe_offset = *offset;
            // SAFETY: `attr` is whole and its path outlives the call, and the new descriptor is ours alone.
            let event = unsafe {
                OwnedFd::from_raw_fd(checked(
                    perf_event_open(&mut attr, pid as i32, -1, -1, sys::PERF_FLAG_FD_CLOEXEC.into()).into(),
                )?)
            };
            attached.0.push(link(self.program.as_fd(), event.as_fd(), probe.0)?);
        }
        Ok(attached)
    }

    fn attach_multi(&self, path: CString, pid: u32, probes: &[(u64, Probe)]) -> io::Result<OwnedFd> {
        let (offsets, cookies): (Vec<u64>, Vec<u64>) =
            probes.iter().map(|(offset, probe)| (*offset, probe.0)).unzip();
        let attr = MultiLink {
            program: self.program.as_raw_fd(),
            attach_type: BPF_TRACE_UPROBE_MULTI,
            path: path.as_ptr() as u64,
            offsets: offsets.as_ptr() as u64,
            cookies: cookies.as_ptr() as u64,
            count: probes.len() as u32,
            pid,
            ..MultiLink::default()
        };
        // SAFETY: `attr` is `bpf_attr`'s `link_create`, and its arrays outlive the call.
        unsafe { bpf_open(BPF_LINK_CREATE, &attr) }
    }
}

/// Unlike aya, it gives the program the maps as they are now.
pub(super) fn load(
    name: &str,
    (program_type, attach_type): (bpf_prog_type, u32),
    maps: &HashMap<String, OwnedFd>,
) -> Result<OwnedFd> {
    let (mut object, btf) = super::object::parse()?;
    let definitions = std::mem::take(&mut object.maps);
    let text: HashSet<usize> = object.functions.keys().map(|(section, _)| *section).collect();
    let shared =
        definitions.iter().filter_map(|(name, map)| Some((name.as_str(), maps.get(name)?.as_raw_fd(), map)));
    object.relocate_maps(shared, &text).map_err(Error::object)?;
    object.relocate_calls(&text).map_err(Error::object)?;
    object.sanitize_functions(aya::features());
    let program = &object.programs[name];
    let function = &object.functions[&program.function_key()];
    let (functions, mut log) = (function.func_info.func_info_bytes(), Vec::<u8>::new());

    // SAFETY: zero is a valid `bpf_attr`, the command reads the member that is filled for it, and
    // every buffer outlives the call.
    unsafe {
        let mut attr: bpf_attr = std::mem::zeroed();
        let load = &mut attr.__bindgen_anon_3;
        load.prog_type = program_type as u32;
        load.expected_attach_type = attach_type;
        (load.insns, load.insn_cnt) =
            (function.instructions.as_ptr() as u64, function.instructions.len() as u32);
        load.license = program.license.as_ptr() as u64;
        load.prog_btf_fd = btf.as_raw_fd() as u32;
        (load.func_info, load.func_info_cnt) = (functions.as_ptr() as u64, function.func_info.len() as u32);
        load.func_info_rec_size = function.func_info_rec_size as u32;
        bpf_open(BPF_PROG_LOAD, &attr).map_err(|error| {
            log.resize(16 << 20, 0);
            let load = &mut attr.__bindgen_anon_3;
            (load.log_buf, load.log_size, load.log_level) = (log.as_mut_ptr() as u64, log.len() as u32, 1);
            let _ = bpf_open(BPF_PROG_LOAD, &attr);
            Error::refused(format!("the program {name} ({error})"), &text_until_nul(&log))
        })
    }
}
