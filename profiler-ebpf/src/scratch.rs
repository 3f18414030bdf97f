//! The memory in which a stack is walked and its record is made.

use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use profiler_common::maps::View;
use profiler_common::memory::PageCache;
use profiler_common::native::{NativeWalk, RuleCache};
use profiler_common::record::{CodePartHeader, MAX_CODE_PART_BYTES, SampleHeader, Words};
use profiler_common::runtime::python::PythonWalk;
use profiler_common::runtime::{Thread, VmWalk};
use profiler_common::wait::WaitHeader;

/// One CPU's working memory. The stack has only 512 bytes.
#[repr(C)]
pub(crate) struct Scratch {
    pub(crate) view: View,
    pub(crate) native: NativeWalk,
    pub(crate) thread: Thread,
    pub(crate) python: PythonWalk,
    pub(crate) vm: VmWalk,
    pub(crate) pages: PageCache,
    pub(crate) rules: RuleCache,
    /// The index of the layout that `python` has, plus one.
    pub(crate) layout_number: u64,
    pub(crate) has_sampled: u64,
    /// Set while a probe uses it.
    pub(crate) claimed: u64,
    /// Whether the daemon must act on this sample at once.
    pub(crate) is_urgent: u64,
    /// Whether it is the first hit to leave the reading of some code object to the daemon.
    pub(crate) has_unread_code: u64,
    /// Why parts of the last code object were not sent, or zero.
    pub(crate) unsent_parts: u64,
    /// How much the sample has put in the ring buffer ahead of its record.
    pub(crate) sent_bytes: u64,
    /// Whether it is to go without its stack, for want of room in the ring buffer.
    pub(crate) is_over_share: u64,
    /// A wait's record begins here.
    pub(crate) wait: WaitHeader,
    /// The sample's record: this header and the words after it.
    pub(crate) header: SampleHeader,
    pub(crate) words: Words,
    /// A code part's record: this header and the bytes after it.
    pub(crate) part_header: CodePartHeader,
    pub(crate) part: [u8; MAX_CODE_PART_BYTES],
    pub(crate) cgroup: crate::cgroup::Description,
}

// The daemon sets the sizes.
/// One for each CPU's timer. A per-CPU map's values cannot exceed 32 KiB.
#[map]
pub(crate) static SCRATCH: Array<Scratch> = Array::with_max_entries(1, 0);
#[map]
pub(crate) static PROBE_SCRATCH: Array<Scratch> = Array::with_max_entries(1, 0);
