//! The offsets of each supported version on x86-64.

use profiler_common::python::{FrameStyle, Layout};

pub(super) fn of_version(major: u8, minor: u8) -> Option<Layout> {
    match (major, minor) {
        (3, 11) => Some(V3_11),
        (3, 12) => Some(V3_12),
        (3, 13) => Some(V3_13),
        _ => None,
    }
}

const V3_11: Layout = Layout {
    frame_style: FrameStyle::ENTRY_FLAGS,
    runtime_thread_key: 592,
    runtime_interpreters: 40,
    interpreter_next: 0,
    interpreter_threads: 16,
    thread_next: 8,
    thread_id: 152,
    thread_frame: 56,
    thread_free_frames: 304,
    c_frame_current: 8,
    c_frame_previous: 16,
    frame_previous: 48,
    frame_code: 32,
    frame_instruction: 56,
    frame_owner: 69,
    frame_is_entry: 68,
    object_type: 8,
    object_length: 16,
    code_name: 128,
    code_file: 112,
    code_line_table: 136,
    code_first_line: 72,
    code_version: 0,
    code_bytecode: 184,
    bytes_data: 32,
    str_state: 32,
    str_ascii_data: 48,
    str_wide_data: 72,
};

const V3_12: Layout = Layout {
    frame_style: FrameStyle::C_FRAME_AND_SHIMS,
    runtime_thread_key: 1544,
    interpreter_threads: 72,
    thread_id: 136,
    thread_free_frames: 240,
    c_frame_current: 0,
    c_frame_previous: 8,
    frame_previous: 8,
    frame_code: 0,
    frame_owner: 70,
    frame_is_entry: 0,
    code_first_line: 68,
    code_version: 92,
    code_bytecode: 192,
    str_ascii_data: 40,
    str_wide_data: 56,
    ..V3_11
};

const V3_13: Layout = Layout {
    frame_style: FrameStyle::SHIMS,
    runtime_thread_key: 2160,
    runtime_interpreters: 632,
    interpreter_next: 7264,
    interpreter_threads: 7344,
    thread_id: 152,
    thread_frame: 72,
    c_frame_previous: 0,
    code_bytecode: 200,
    ..V3_12
};
