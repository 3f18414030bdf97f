//! A process's virtual machine, from when its library is mapped.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;

use profiler_common::runtime::Vm;

use super::{AddressSpace, PageCopies, ProcessMemory, read_with_patience};
use crate::bpf::{Arena, Lease};
use crate::clock::SECOND;
use crate::runtime::machine::Attach;
use crate::symbolize::MachineCode;

/// The kernel's array begins with these.
pub(super) const FIXED: [Vm; 2] = [Vm::NONE, Vm::STARTING];
const LONGEST_REST_NS: u64 = 10 * SECOND;

#[derive(Default)]
pub(crate) struct Attachment {
    attached: OnceCell<Attached>,
    /// While it starts: when it was first tried, and when it is next.
    tries_ns: Cell<Option<(u64, u64)>>,
    is_refused: Cell<bool>,
}

struct Attached {
    code: Rc<MachineCode>,
    layout: Box<Vm>,
    lease: Lease,
}

impl Attachment {
    pub(crate) fn code(&self) -> Option<&Rc<MachineCode>> {
        self.attached.get().map(|attached| &attached.code)
    }

    pub(crate) fn is_starting(&self) -> bool {
        self.tries_ns.get().is_some()
    }

    /// As the kernel has it.
    pub(crate) fn layout(&self) -> &Vm {
        self.attached.get().map_or(&FIXED[usize::from(self.is_starting())], |attached| &attached.layout)
    }

    pub(super) fn index(&self) -> u32 {
        self.attached.get().map_or(self.is_starting().into(), |attached| attached.lease.range.start)
    }

    pub(super) fn advance(&self, pid: u32, space: &AddressSpace, machines: &Arena<Vm>, now_ns: u64) {
        let (first_ns, next_ns) = self.tries_ns.get().unwrap_or((now_ns, now_ns));
        if self.attached.get().is_some() || self.is_refused.get() || now_ns < next_ns {
            return;
        }
        let Some((binary, build, bias)) = space.machine() else { return };
        // One that is loaded and never started is tried ever more seldom.
        self.tries_ns.set(Some((first_ns, now_ns + ((now_ns - first_ns) / 16).min(LONGEST_REST_NS))));
        let Some(memory) = ProcessMemory::open(pid, pid) else { return };
        let (build, file) = (build.clone(), memory.file.clone());
        let attach =
            read_with_patience(pid, move || Some(build.attach(bias, &PageCopies::default().over(&file))));
        let refusal = match attach {
            None | Some(Attach::NotYet) => return,
            Some(Attach::Refused(cause)) => Some(cause),
            Some(Attach::Done(instance, layout)) => match machines.store(&[*layout]) {
                Some(lease) => {
                    let _ = self.attached.set(Attached {
                        code: Rc::new(MachineCode::new(instance, memory)),
                        layout,
                        lease,
                    });
                    None
                }
                None => {
                    Some("too many processes run virtual machines, so some show native stacks only".into())
                }
            },
        };
        refusal.iter().for_each(|cause| binary.report(cause));
        self.is_refused.set(refusal.is_some());
        self.tries_ns.set(None);
    }
}
