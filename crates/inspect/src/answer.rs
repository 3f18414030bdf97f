//! A worker's answer to each request.

use std::fs::File;
use std::io::Read;

use profiler_model::RuntimeId;
use profiler_model::inspection::{Facts, Failure, Reply, Request};
use profiler_model::runtime::{Build, Walker};

use crate::binary::{compile_table, segments, with_elf};
use crate::call::names;
use crate::files::{Companion, Companions, ReadErrors, Result, unreadable};
use crate::memory::PageCopies;
use crate::runtime::{RUNTIMES, by_id, damaged_instance};
use crate::symbolize::{NativeSymbols, PerfMaps, VmNames};
use crate::{probe, walk};

/// An interpreter's options and its script fit in this.
const COMMAND_LINE_BYTES: u64 = 16 * 1024;

/// What a worker keeps from one request to the next.
#[derive(Default)]
pub(crate) struct Caches {
    symbols: NativeSymbols,
    perf_maps: PerfMaps,
    vms: VmNames,
}

/// `open` supplies any other file.
pub(crate) fn answer(
    request: Request,
    file: Option<File>,
    open: &dyn Fn(Companion) -> Option<File>,
    caches: &mut Caches,
) -> Result<Reply> {
    let file = file.ok_or_else(|| unreadable("its descriptor did not reach the parser"));
    let mut pages = PageCopies::default();
    Ok(match request {
        Request::Inspect => Reply::Facts(inspect(&file?)?),
        Request::CompileTable => Reply::Rows(compile_table(&file?)?),
        Request::NameOffsets { binary, module, offsets } => {
            let file = file?;
            let companions = Companions::of(&file, open)?;
            Reply::Names(caches.symbols.name(binary, &module, file, &offsets, &companions)?)
        }
        Request::PlanProbes { module, spec } => {
            let file = file?;
            Reply::Plan(probe::plan(&file, &module, &spec, &Companions::of(&file, open)?)?)
        }
        Request::NameGenerated { program, addresses } => {
            Reply::Names(caches.perf_maps.name(program, &file?, &addresses)?)
        }
        Request::NameScript { runtime } => Reply::Script(by_id(runtime)?.name_script(&command_line(&file?)?)),
        Request::NameCode { runtime, codes } => {
            let runtime = by_id(runtime)?;
            Reply::Names(names(codes.iter().flat_map(|code| runtime.name_code(code))))
        }
        Request::Attach { runtime, builds } => {
            Reply::Attach(by_id(runtime)?.attach_from_memory(&builds, &pages.over(&file?)))
        }
        Request::NameVmFrames { program, instance, frames } => {
            Reply::Names(caches.vms.name(program, *instance, &file?, &frames)?)
        }
        Request::ReadCode { instance, salt, entries } => {
            let read = by_id(instance.runtime)?.read_code(&instance, salt, &entries, &pages.over(&file?));
            let (codes, parts) = read.ok_or_else(damaged_instance)?;
            Reply::Code(codes, parts)
        }
        Request::WalkThreads { instances, threads } => {
            let (samples, parts) = walk::walk_threads(&instances, threads, &file?);
            Reply::Samples(samples, parts)
        }
        Request::StepThroughVm { instance, mut samples } => {
            let Walker::Vm(vm) = &instance.walker else { return Err(damaged_instance()) };
            walk::step_through_vm(vm, &mut samples, &pages.over(&file?));
            Reply::Samples(samples, Vec::new())
        }
        Request::CheckCounting { instances } => {
            let file = file?;
            let (memory, mut uncounted) = (pages.over(&file), Vec::new());
            for instance in &instances {
                let runtime = by_id(instance.runtime)?;
                uncounted.extend(
                    runtime
                        .check_counting(instance, &memory)
                        .map(|reason| (runtime.language(), reason.into())),
                );
            }
            Reply::Uncounted(uncounted)
        }
    })
}

pub(crate) fn inspect(file: &File) -> Result<Facts> {
    with_elf(file, |elf| {
        let mut facts = Facts { segments: segments(elf), ..Facts::default() };
        for (runtime, id) in RUNTIMES.iter().zip(0..) {
            let build = runtime.recognise(elf, &mut facts.problems);
            facts.builds.extend(build.map(|build| Build { runtime: RuntimeId(id), ..build }.into()));
        }
        Ok(facts)
    })
}

fn command_line(file: &File) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match ReadErrors::default().reader(file, 0).take(COMMAND_LINE_BYTES).read_to_end(&mut bytes) {
        Ok(0) => Err(Failure::Unavailable("its command line is empty".into())),
        read => read.map(|_| bytes).map_err(unreadable),
    }
}
