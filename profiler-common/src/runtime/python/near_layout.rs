//! The offsets that builtins, fingerprints, contexts, tasks and counting calls need. Each lies near one that the walker has.

use super::Layout;

impl Layout {
    /// `co_consts`, which `co_names` follows.
    #[inline(always)]
    pub fn code_constants(&self) -> u32 {
        if self.minor_version <= 10 { self.code_first_line + 16 } else { self.object_length + 8 }
    }

    /// `co_code`, up to 3.10.
    #[inline(always)]
    pub fn code_instructions(&self) -> u32 {
        self.code_first_line + 8
    }

    /// `co_exceptiontable`, from 3.11.
    #[inline(always)]
    pub fn code_handlers(&self) -> u32 {
        self.object_length + 24
    }

    /// `co_nlocalsplus`, from 3.11.
    #[inline(always)]
    pub fn code_locals(&self) -> u32 {
        self.code_first_line + 4
    }

    /// `f_valuestack`, up to 3.10.
    #[inline(always)]
    pub fn frame_stack(&self) -> u32 {
        self.frame_code + 32
    }

    /// `localsplus`, from 3.11.
    #[inline(always)]
    pub fn frame_locals(&self) -> u32 {
        (self.frame_owner | 7) + 1
    }

    /// `ob_item`. From 3.14 a tuple keeps its hash before that.
    #[inline(always)]
    pub fn tuple_items(&self) -> u32 {
        self.object_length + if self.minor_version <= 13 { 8 } else { 16 }
    }

    /// `tp_name`, which `tp_basicsize` and `tp_itemsize` follow.
    #[inline(always)]
    pub fn type_name(&self) -> u32 {
        self.object_length + 8
    }

    #[inline(always)]
    pub fn type_flags(&self) -> u32 {
        self.object_length + 152
    }

    /// `tp_methods`. The third field after it is `tp_base`.
    #[inline(always)]
    pub fn type_methods(&self) -> u32 {
        self.object_length + 216
    }

    #[inline(always)]
    pub fn type_base(&self) -> u32 {
        self.type_methods() + 24
    }

    /// The size of `PyObject`, and so the offset of any object's first field.
    #[inline(always)]
    pub fn object_head(&self) -> u32 {
        self.object_length
    }

    /// `ctx_vars`
    #[inline(always)]
    pub fn context_variables(&self) -> u32 {
        self.object_head() + 8
    }

    /// `func_qualname`, from 3.11.
    #[inline(always)]
    pub fn function_name(&self) -> u32 {
        self.object_head() + 24
    }

    /// `func_closure`, from 3.11.
    #[inline(always)]
    pub fn function_closure(&self) -> u32 {
        self.object_head() + 56
    }

    /// `cr_iframe`, from 3.11.
    #[inline(always)]
    pub fn coroutine_frame(&self) -> u32 {
        self.coroutine_name + 40
    }

    /// From 3.11 to 3.13, neither a thread's state nor a task's says who runs or awaits it.
    #[inline(always)]
    pub fn has_unlisted_tasks(&self) -> bool {
        self.minor_version.wrapping_sub(11) <= 2
    }

    /// `fut_callback0`
    #[inline(always)]
    pub fn future_first_callback(&self) -> u32 {
        self.object_head() + 8
    }

    /// `fut_callbacks`
    #[inline(always)]
    pub fn future_callbacks(&self) -> u32 {
        self.object_head() + 24
    }

    /// `task_fut_waiter`
    #[inline(always)]
    pub fn task_awaited_future(&self) -> u32 {
        self.task_coroutine.wrapping_sub(8)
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
