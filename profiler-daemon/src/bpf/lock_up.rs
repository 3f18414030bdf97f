//! Keeps the daemon off kernels that its sampler could deadlock. See [`profiler_kernel::host::Version::may_lock_up`].

use std::fs::File;
use std::io::{BufRead, BufReader};

use anyhow::{Context, Result, bail, ensure};
use aya::Ebpf;
use aya::programs::{RawTracePoint, RawTracePointRunOptions, TestRun};
use profiler_kernel::host::{ALLOW_UNSAFE_KERNEL, Kernel};

/// The patch makes the first call the second.
const PATCHED: &str = "copy_from_user_nofault";
const NEW_CALLEE: &str = "nmi_uaccess_okay";
const MOST_CODE_BYTES: u64 = 1024;
const CALL: u8 = 0xe8;

pub(super) fn refuse_if_unpatched(kernel: &Kernel, programs: &mut Ebpf) -> Result<()> {
    let finding = match kernel.version.may_lock_up().then(|| has_patch(programs)) {
        None | Some(Ok(true)) => return Ok(()),
        Some(Ok(false)) => "it lacks the patch".into(),
        Some(Err(error)) => format!("its patch cannot be looked for ({error:#})"),
    };
    bail!(
        "sampling can lock up kernel {kernel}, and {finding}: install 6.1.36, 6.3.10 or a later one, \
         or take the risk with {ALLOW_UNSAFE_KERNEL}=true"
    )
}

fn has_patch(programs: &mut Ebpf) -> Result<bool> {
    let lines = BufReader::new(File::open("/proc/kallsyms").context("/proc/kallsyms")?).lines();
    let symbols: Vec<(u64, String)> = lines
        .map_while(Result::ok)
        .filter_map(|line| {
            let mut fields = line.split_ascii_whitespace();
            Some((u64::from_str_radix(fields.next()?, 16).ok()?, fields.nth(1)?.into()))
        })
        .collect();
    let address_of = |wanted: &str| {
        let found = symbols.iter().find(|(_, name)| name == wanted).map(|(address, _)| *address);
        found.with_context(|| format!("it has no symbol {wanted}"))
    };
    let (start, callee) = (address_of(PATCHED)?, address_of(NEW_CALLEE)?);
    ensure!(start != 0, "its addresses are hidden: see `profctl doctor`");
    let later = symbols.iter().map(|(address, _)| *address).filter(|address| *address > start);
    let end = later.fold(start.saturating_add(MOST_CODE_BYTES), u64::min);

    let reader: &mut RawTracePoint =
        programs.program_mut("read_kernel").context("read_kernel")?.try_into()?;
    reader.load()?;
    let mut code = Vec::new();
    for address in (start..end).step_by(size_of::<u32>()) {
        let mut options = RawTracePointRunOptions::new();
        options.args[0] = address;
        code.extend(reader.test_run(options)?.return_value.to_ne_bytes());
    }
    reader.unload()?;
    Ok(code.array_windows::<5>().zip(start + 5..).any(|(&[opcode, ref distance @ ..], next)| {
        opcode == CALL && u64::wrapping_add_signed(next, i32::from_le_bytes(*distance).into()) == callee
    }))
}
