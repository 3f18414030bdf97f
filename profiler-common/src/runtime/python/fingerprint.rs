//! What tells a code object from another that has the same name, file and first line.

use super::{LONG_SUBCLASS, Layout, UNICODE_SUBCLASS, at};
use crate::memory::Memory;
use crate::record::mix;

/// Of each of its tuples.
const MOST_ITEMS: u64 = 8;

/// A hash of its first names and constants, which is the same in every process. It is zero where the line table is enough,
/// as it is for code from a file once that has columns, and for code whose name is enough.
#[inline(always)]
pub(super) fn of_code(layout: &Layout, memory: &impl Memory, code: u64) -> Option<u64> {
    let begins = |field| ascii_start(layout, memory, memory.word(at(code, field))?);
    let is_made_up = |start: u64, but: &[u8; 8]| start as u8 == b'<' && start != u64::from_le_bytes(*but);
    let is_needed = is_made_up(begins(layout.code_file)?, b"<frozen ")
        || (layout.minor_version <= 10 && is_made_up(begins(layout.code_name)?, b"<module>"));
    if !is_needed {
        return Some(0);
    }
    let mut hash = 1;
    for index in 0..2 * MOST_ITEMS {
        // Read anew in each round, since all that is kept takes some of BPF's small stack.
        let layout = core::hint::black_box(layout);
        let tuple = memory.word(at(code, layout.code_constants()).wrapping_add(index / MOST_ITEMS * 8))?;
        let index = index % MOST_ITEMS;
        if index < memory.word(at(tuple, layout.object_length))? {
            let item = memory.word(at(tuple, layout.tuple_items()).wrapping_add(8 * index))?;
            hash = mix(hash, value_of(layout, memory, item)?);
        }
    }
    Some(hash)
}

/// The first eight bytes of a string, with zeros after its end. Zero unless it is ASCII.
#[inline(always)]
fn ascii_start(layout: &Layout, memory: &impl Memory, string: u64) -> Option<u64> {
    let length = memory.word(at(string, layout.object_length))?;
    let text = super::code::str_contents(layout, string, length, memory.word(at(string, layout.str_state))?);
    let data = at(string, layout.str_ascii_data);
    if text.is_none_or(|text| text.address != data) {
        return Some(0);
    }
    Some(memory.word(data)? & if length < 8 { (1 << (8 * length)) - 1 } else { u64::MAX })
}

/// Of a string or a number. Any other constant holds addresses, and counts as zero.
#[inline(always)]
fn value_of(layout: &Layout, memory: &impl Memory, object: u64) -> Option<u64> {
    let class = memory.word(at(object, layout.object_type))?;
    let (flags, body) = (memory.word(at(class, layout.type_flags()))?, at(object, layout.object_length));
    if flags & UNICODE_SUBCLASS != 0 {
        return Some(mix(memory.word(body)?, ascii_start(layout, memory, object)?));
    }
    if flags & LONG_SUBCLASS != 0 {
        let [size, digit] = memory.pair(body)?;
        // Zero may have no digit.
        return Some(if size == 0 { 0 } else { mix(size, digit & u64::from(u32::MAX)) });
    }
    // Of all constants only a float is one word and no more.
    let sizes = memory.pair(at(class, layout.type_name() + 8))?;
    if sizes == [u64::from(layout.object_length) + 8, 0] { memory.word(body) } else { Some(0) }
}
