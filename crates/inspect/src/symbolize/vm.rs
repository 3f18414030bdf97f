//! The frames of a VM, named from its process's memory.

use std::collections::VecDeque;
use std::fs::File;

use profiler_common::runtime::VmFrame;
use profiler_model::ProgramId;
use profiler_model::inspection::Names;
use profiler_model::runtime::Instance;

use crate::call::{Call, Doubt, names};
use crate::files::Result;
use crate::memory::PageCopies;
use crate::runtime::{self, Namer, damaged_instance};

const KEPT_PROGRAMS: usize = 4;
const UNNAMED: Doubt = Doubt::new("its names could not be read from the process");

/// What has been read of the programs that were named last.
#[derive(Default)]
pub(crate) struct VmNames(VecDeque<Program>);

struct Program {
    id: ProgramId,
    /// Those of the instance that `namer` is for.
    details: Vec<u8>,
    namer: Box<dyn Namer>,
    pages: PageCopies,
}

impl VmNames {
    pub(crate) fn name(
        &mut self,
        id: ProgramId,
        instance: Instance,
        memory: &File,
        frames: &[[u64; 2]],
    ) -> Result<Names> {
        let runtime = runtime::by_id(instance.runtime)?;
        let unknown = runtime.open(&instance).ok_or_else(damaged_instance)?.unknown_function();
        let kept = self.0.iter().position(|program| program.id == id).and_then(|index| self.0.remove(index));
        let mut program = match kept.filter(|program| program.details == instance.details) {
            Some(program) => program,
            None => {
                let namer = runtime.namer(&instance).ok_or_else(damaged_instance)?;
                Program { id, details: instance.details, namer, pages: PageCopies::default() }
            }
        };
        let memory = program.pages.over(memory);
        let unnamed = || vec![Call { doubt: Some(UNNAMED), ..Call::new(unknown.clone(), 0) }];
        let names = names(
            frames.iter().map(|frame| program.namer.calls(VmFrame(*frame), &memory).unwrap_or_else(unnamed)),
        );
        self.0.push_front(program);
        self.0.truncate(KEPT_PROGRAMS);
        Ok(names)
    }
}
