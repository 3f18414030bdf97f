//! Where things lie in one build of CPython.

use bytemuck::{Pod, Zeroable};

/// Addresses of an interpreter's globals in one process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Interpreter {
    /// `_PyRuntime`
    pub runtime: u64,
    /// `PyCode_Type`
    pub code_type: u64,
    /// How far from `_PyRuntime` 3.12 counts the code objects that it makes, or zero. It differs in every build.
    pub made_code_distance: i64,
    pub callables: CallableTypes,
}

/// How far each type lies from `PyCode_Type`, or zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct CallableTypes {
    /// `PyCFunction_Type`
    pub function: i32,
    /// `PyCMethod_Type`
    pub function_with_class: i32,
    /// `PyMethodDescr_Type`
    pub method_descriptor: i32,
    /// `PyMethod_Type`
    pub bound_method: i32,
    /// `PyFunction_Type`
    pub python_function: i32,
    pub unused: i32,
}

/// How a thread leads to its frames, and how the frames of one evaluator call end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct FrameStyle(u32);

impl FrameStyle {
    /// Up to 3.10: directly, and each frame is an evaluator call of its own.
    pub const PER_CALL: Self = Self(0);
    /// 3.11: through a `_PyCFrame`, down to a frame flagged `is_entry`.
    pub const ENTRY_FLAGS: Self = Self(1);
    /// 3.12: through a `_PyCFrame`, down to a shim on the C stack.
    pub const C_FRAME_AND_SHIMS: Self = Self(2);
    /// From 3.13: directly, down to a shim on the C stack.
    pub const SHIMS: Self = Self(3);
}

/// Byte offsets, each named for its structure and field. An optional one is zero where absent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C, align(8))]
pub struct Layout {
    pub frame_style: FrameStyle,
    /// It tells the daemon the format of line tables.
    pub minor_version: u32,
    /// `autoTSSkey`. Optional.
    pub runtime_thread_key: u32,
    pub runtime_interpreters: u32,
    pub interpreter_next: u32,
    pub interpreter_threads: u32,
    /// `optimizer` or `jit`, which is not zero while the JIT is on. Optional.
    pub interpreter_jit: u32,
    /// `_code_object_generation`, which counts the code objects that have been freed. Optional.
    pub interpreter_freed_code: u32,
    /// `func_state.next_version`, which in 3.13 counts those that have been made. Optional.
    pub interpreter_made_code: u32,
    /// `id`, where an interpreter has one of those counts.
    pub interpreter_id: u32,
    pub thread_interpreter: u32,
    /// Up to 3.11 the GIL itself; after that, a pointer to it. One is set.
    pub runtime_gil: u32,
    pub interpreter_gil: u32,
    /// `last_holder`, which `locked` follows.
    pub gil_holder: u32,
    /// `gc.collecting`. One is set.
    pub runtime_collecting: u32,
    pub interpreter_collecting: u32,
    /// `_status`, in a free-threaded build, whose GIL begins with whether it is enabled. Optional.
    pub thread_status: u32,
    pub thread_next: u32,
    pub thread_id: u32,
    /// `frame`, `cframe` or `current_frame`
    pub thread_frame: u32,
    /// `datastack_top`, which `datastack_limit` follows. Optional.
    pub thread_free_frames: u32,
    pub thread_context: u32,
    /// Of a context variable.
    pub variable_hash: u32,
    pub c_frame_current: u32,
    pub c_frame_previous: u32,
    pub frame_previous: u32,
    pub frame_code: u32,
    pub frame_instruction: u32,
    /// `f_stacktop`, or in 3.10 `f_stackdepth`. The evaluator clears it while it runs the frame.
    pub frame_stack_top: u32,
    /// `tlbc_index`: which copy of the bytecode a free-threaded frame runs. Optional.
    pub frame_bytecode_index: u32,
    pub frame_owner: u32,
    pub frame_is_entry: u32,
    pub object_type: u32,
    /// The length of a `str` or `bytes`.
    pub object_length: u32,
    pub code_name: u32,
    pub code_file: u32,
    pub code_line_table: u32,
    pub code_first_line: u32,
    /// `co_flags`, where a generator may run a `RESUME` before it is made. Optional.
    pub code_flags: u32,
    /// `co_version`. Optional.
    pub code_version: u32,
    pub code_bytecode: u32,
    /// `_co_firsttraceable`, from 3.11.
    pub code_first_resume: u32,
    /// `_co_instrumentation_version`. Optional.
    pub code_instrumentation: u32,
    /// `co_tlbc`: the array of those copies.
    pub code_thread_bytecodes: u32,
    pub bytes_data: u32,
    pub str_state: u32,
    /// Where `kind` lies in the state, with `compact` and `ascii` after it.
    pub str_kind_bit: u32,
    pub str_ascii_data: u32,
    pub str_wide_data: u32,
    /// Optional. It serves for asyncio.
    pub coroutine_name: u32,
    /// `asyncio_running_task`, and the fields of a task, from the `_asyncio` module. Optional.
    /// From 3.11 to 3.13 only the name and the coroutine are set.
    pub thread_task: u32,
    pub task_name: u32,
    pub task_coroutine: u32,
    pub task_is_task: u32,
    pub task_awaited_by: u32,
    pub task_awaited_by_is_set: u32,
}

// The kernel pads the entries of an array to whole words.
const _: () = assert!(size_of::<Layout>().is_multiple_of(8));
