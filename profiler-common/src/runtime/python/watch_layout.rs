//! The offsets that only counting calls needs. Each lies near one that the walker has.

use super::Layout;

impl Layout {
    /// `co_consts`, up to 3.11.
    #[inline(always)]
    pub fn code_constants(&self) -> u32 {
        if self.minor_version <= 10 { self.code_first_line + 16 } else { self.object_length + 8 }
    }

    /// `co_flags`, from 3.11.
    #[inline(always)]
    pub fn code_kind(&self) -> u32 {
        self.code_first_line.wrapping_sub(if self.minor_version == 11 { 24 } else { 20 })
    }

    /// `monitoring_version`, in 3.12.
    #[inline(always)]
    pub fn interpreter_monitoring(&self) -> u32 {
        self.interpreter_threads.wrapping_sub(24)
    }

    /// `eval_breaker`, from 3.13.
    #[inline(always)]
    pub fn thread_breaker(&self) -> u32 {
        self.thread_interpreter + 8
    }

    /// `tracing`, from 3.13.
    #[inline(always)]
    pub fn thread_tracing(&self) -> u32 {
        self.thread_frame.wrapping_sub(if self.minor_version <= 14 { 12 } else { 8 })
    }
}
