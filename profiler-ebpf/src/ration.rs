//! Holds walks to [`profiler_common::ration`].

use aya_ebpf::helpers::generated as bpf;
use profiler_common::maps::SessionKey;
use profiler_common::ration::ACCOUNTS_OF_EACH_KIND;
use profiler_common::record::SampleHeader;

use crate::helpers::{entry_mut, now_ns};
use crate::maps::{ACCOUNTS, RATIONS};

#[inline(always)]
fn applies(header: &SampleHeader) -> bool {
    RATIONS.get(SessionKey(header.session).slot()).is_some_and(|ration| {
        // A probe's hit has a budget of its own.
        ration.is_rationed != 0 && header.probe == 0 && u64::from(header.access.uid) != ration.exempt_uid
    })
}

/// A CPU's account bounds what many threads cost it, and a thread's what it pays on many CPUs.
#[inline(always)]
fn accounts(header: &SampleHeader) -> [u32; 2] {
    // SAFETY: the helper takes no arguments.
    let cpu = unsafe { bpf::bpf_get_smp_processor_id() };
    [cpu % ACCOUNTS_OF_EACH_KIND, ACCOUNTS_OF_EACH_KIND + header.tid % ACCOUNTS_OF_EACH_KIND]
}

#[inline(never)]
pub(crate) fn refuses(header: &SampleHeader) -> bool {
    if !applies(header) {
        return false;
    }
    let allows = |index| ACCOUNTS.get(index).is_some_and(|account| account.allows(header.time_ns));
    let [cpu, thread] = accounts(header);
    !(allows(cpu) && allows(thread))
}

/// For the time since the record was begun.
#[inline(never)]
pub(crate) fn charge(header: &SampleHeader) {
    if !applies(header) {
        return;
    }
    let now = now_ns();
    for index in accounts(header) {
        // SAFETY: an account is one word, and CPUs that share it can only lose one charge.
        if let Some(account) = unsafe { entry_mut(&ACCOUNTS, index) } {
            account.charge(header.time_ns, now);
        }
    }
}
