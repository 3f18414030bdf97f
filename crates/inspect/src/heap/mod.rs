//! A process's own memory: what it uses, its ceiling, and what it can give back.

mod allocator;
mod free_lists;

use std::io;

use procfs::FromRead;
use procfs::process::StatM;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub use self::free_lists::renew_free_lists;

#[derive(Default)]
pub(crate) struct Usage {
    /// Of its own, and not of files.
    pub(crate) resident_bytes: u64,
    /// What `RLIMIT_DATA` counts, and the stack.
    pub(crate) allocated_bytes: u64,
}

impl Usage {
    pub(crate) fn of(pid: u32) -> Self {
        StatM::from_file(format!("/proc/{pid}/statm")).map_or(Self::default(), |pages| Self {
            resident_bytes: pages.resident.saturating_sub(pages.shared) * procfs::page_size(),
            allocated_bytes: pages.data * procfs::page_size(),
        })
    }
}

/// Makes an allocation beyond the ceiling end this process.
pub(crate) fn limit(ceiling_bytes: Option<u64>) -> io::Result<()> {
    let maximum = getrlimit(Resource::Data).maximum;
    let current = ceiling_bytes.into_iter().chain(maximum).min();
    allocator::abort_on_failure_below(ceiling_bytes.and(maximum).unwrap_or(0));
    Ok(setrlimit(Resource::Data, Rlimit { current, maximum })?)
}

/// Takes a file in memory, which `RLIMIT_DATA` does not count, out of this request's allowance.
pub(crate) fn set_aside(bytes: u64) -> io::Result<()> {
    let Rlimit { current, maximum } = getrlimit(Resource::Data);
    let Some(ceiling_bytes) = current.filter(|_| current != maximum) else { return Ok(()) };
    if Usage::of(std::process::id()).allocated_bytes + bytes > ceiling_bytes {
        std::process::abort();
    }
    limit(Some(ceiling_bytes - bytes))
}

/// glibc keeps what is freed below the top of a heap, such as all that parsing a large file took.
#[expect(unsafe_code, reason = "no crate wraps this call")]
pub fn give_back_heap() {
    // SAFETY: it takes only a number, and locks each heap itself.
    unsafe { libc::malloc_trim(0) };
}
