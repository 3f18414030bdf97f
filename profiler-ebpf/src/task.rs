//! What is read from the kernel's `task_struct`.

use aya_ebpf::helpers::generated as bpf;
use profiler_common::arch::Registers;
use profiler_common::record::Access;

use crate::arch::{self, UserRegisters};
use crate::helpers::kernel_field;
use crate::maps::{PID_NAMESPACE, offset};
use crate::typed::Typed;

/// `MAX_PID_NS_LEVEL`
const DEEPEST_NAMESPACE: u32 = 32;

/// `PROC_PID_INIT_INO`
const FIRST_NAMESPACE: u32 = 0xefff_fffc;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Task(pub(crate) u64);

pub(crate) enum UserMode {
    /// A kernel thread, or a process that is between two programs or has let go of its memory.
    None,
    Not64Bit,
    InProbe,
    Running {
        first_sp: u64,
    },
}

impl Task {
    #[inline(always)]
    pub(crate) fn current() -> Self {
        // SAFETY: the helper takes no arguments.
        Self(unsafe { bpf::bpf_get_current_task() })
    }

    #[inline(always)]
    pub(crate) fn leader(self) -> Self {
        Self(kernel_field(self.0, offset!(task_group_leader)))
    }

    /// The thread's id in the daemon's PID namespace, or zero if it is not visible there.
    /// `bpf_get_ns_current_pid_tgid` will not do: it fails for namespaces nested in ours.
    #[inline(never)]
    pub(crate) fn id(self) -> u32 {
        let pid: u64 = kernel_field(self.0, offset!(task_thread_pid));
        let deepest: u32 = kernel_field(pid, offset!(pid_level));
        let mut number = pid.wrapping_add(u64::from(offset!(pid_numbers)));
        for level in 0..=DEEPEST_NAMESPACE {
            let namespace = kernel_field(number, offset!(upid_ns));
            if kernel_field::<u32>(namespace, offset!(pid_namespace_inode)) == PID_NAMESPACE.load() {
                return kernel_field(number, 0);
            }
            if level == deepest {
                break;
            }
            number = number.wrapping_add(u64::from(offset!(upid_size)));
        }
        0
    }

    #[inline(always)]
    pub(crate) fn root_mount(self) -> u64 {
        mount_id(kernel_field(kernel_field(self.0, offset!(task_fs)), offset!(fs_root_mount)))
    }

    #[inline(always)]
    pub(crate) fn blocks(self, signal: i32) -> bool {
        kernel_field::<u64>(self.0, offset!(task_blocked)) >> (signal - 1) & 1 != 0
    }

    #[inline(always)]
    pub(crate) fn thread_pointer(self) -> u64 {
        arch::thread_pointer(self.0)
    }
}

#[inline(always)]
fn mount_id(mount: u64) -> u64 {
    kernel_field::<u32>(mount.wrapping_add_signed((offset!(vfsmount_id) as i32).into()), 0).into()
}

/// The current process's id and its thread's, as [`Task::id`] gives them.
#[inline(always)]
pub(crate) fn current_ids() -> (u32, u32) {
    if PID_NAMESPACE.load() == FIRST_NAMESPACE {
        // SAFETY: the helper takes no arguments.
        let ids = unsafe { bpf::bpf_get_current_pid_tgid() };
        return ((ids >> 32) as u32, ids as u32);
    }
    let task = Task::current();
    let leader = task.leader();
    let pid = leader.id();
    (pid, if task == leader || pid == 0 { pid } else { task.id() })
}

/// Read with each stack, since a process can change its user or its root at any time, or be gone before the daemon looks.
#[inline(always)]
pub(crate) fn read_access(task: Typed, access: &mut Access) -> Option<()> {
    *access = bytemuck::zeroed();
    let cred = task.follow(offset!(task_cred))?;
    (access.uid, access.gid) = (cred.field(offset!(cred_uid)), cred.field(offset!(cred_gid)));
    let fs = task.follow(offset!(task_fs))?;
    access.root_mount = mount_id(fs.follow(offset!(fs_root_mount))?.address());
    let inode = fs.follow(offset!(fs_root_dentry))?.follow(offset!(dentry_inode))?;
    access.root_inode = inode.field(offset!(inode_number));
    Some(())
}

/// Reads the registers with which a task left user mode.
#[inline(always)]
pub(crate) fn user_mode(task: Typed, registers: &mut Registers) -> UserMode {
    // An exec sets `end_code` last, just before the new registers.
    let Some(mm) = task.follow(offset!(task_mm)).filter(|mm| mm.field::<u64>(offset!(mm_end_code)) != 0)
    else {
        return UserMode::None;
    };
    let saved = UserRegisters::of(task);
    *registers = saved.for_walk();
    if registers.pc == 0 {
        // A worker that the kernel runs on the process's behalf, as for io_uring.
        return UserMode::None;
    }
    if !saved.is_64_bit() {
        return UserMode::Not64Bit;
    }
    if saved.is_single_stepping() {
        return UserMode::InProbe;
    }
    UserMode::Running { first_sp: mm.field(offset!(mm_start_stack)) }
}
