//! Languages whose functions are not plain native ones. An interpreter has a folder here and a walker
//! in `profiler-common`. A compiler to C has a folder here, and its native frames are renamed. Virtual
//! machines that generate code are registered in [`machine`].

mod code_points;
mod cython;
mod extension;
mod generated_c;
mod guile;
mod hotspot;
pub(crate) mod machine;
mod mypyc;
pub(crate) mod python;

pub(crate) use self::code_points::decode_code_points;
pub(crate) use self::extension::Extension;
use crate::binary::Elf;
use crate::symbolize::Call;
use crate::worker::Companions;

/// A binary that was compiled from another language. This runs in a worker.
pub(crate) trait CompiledModule {
    /// Turns the native calls at `address`, outermost first, into those of the source.
    fn rename(&mut self, address: u64, calls: &mut Vec<Call>, companions: &Companions);
}

pub(crate) fn is_compiled_module(elf: &Elf) -> bool {
    [mypyc::MARK, cython::MARK].iter().any(|mark| Extension::is_marked(elf, mark))
}

pub(crate) fn compiled_module(elf: &Elf) -> Option<Box<dyn CompiledModule>> {
    if Extension::is_marked(elf, mypyc::MARK) {
        Some(Box::new(mypyc::Library::new(Extension::read(elf)?)))
    } else if Extension::is_marked(elf, cython::MARK) {
        Some(Box::new(cython::Module::new(Extension::read(elf)?)))
    } else {
        None
    }
}
