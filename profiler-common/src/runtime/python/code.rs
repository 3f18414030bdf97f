//! Code objects: an id that tells each from a successor at its address, and where its names lie.

use bytemuck::{Pod, Zeroable};

use super::{Interpreter, Layout, at};
use crate::memory::{Memory, PAGE_BYTES};
use crate::record::{CODE_PART_TAG, CodePart, CodePartHeader, PythonEntry, mix};

const HEAD_WORDS: usize = 32;
const RECENT_CODES: usize = 16 * 1024;
/// One walk gains only from recursion, and each slot that it touches is a cache miss.
const PRIVATE_CODES: u64 = 64;

/// The first bytes of an object.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Head([u64; HEAD_WORDS]);

impl Head {
    /// Returns how many bytes it holds: a small object may end just before an unmapped page.
    #[inline(always)]
    fn read(&mut self, memory: &impl Memory, object: u64) -> Option<u64> {
        let bytes: &mut [u8] = bytemuck::must_cast_slice_mut(&mut self.0);
        if memory.read(object, bytes) {
            return Some(bytes.len() as u64);
        }
        let in_page = (PAGE_BYTES - object % PAGE_BYTES) as usize;
        let bytes = bytes.get_mut(..in_page)?;
        memory.read(object, bytes).then_some(in_page as u64)
    }

    #[inline(always)]
    fn field(&self, offset: u32) -> u64 {
        self.0[offset as usize / 8 % HEAD_WORDS] >> (offset % 8 * 8)
    }
}

/// The contents of a `str` or `bytes`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Text {
    pub address: u64,
    pub bytes: u64,
    pub char_width: u16,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Recent {
    /// Its address, mixed with the epoch in which it was read.
    tag: u64,
    id: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct CodeReader {
    code: Head,
    text: Head,
    recent: [Recent; RECENT_CODES],
    /// Stands for a time in which no code object can have been replaced. A new one empties `recent`.
    epoch: u64,
    private_epochs: u64,
    torn_walks: u64,
    /// One less than how much of `recent` the epoch uses.
    slot_mask: u64,
    pub(super) process: u64,
    just_read: u64,
    just_read_address: u64,
    fingerprint: u64,
    /// Neighbouring frames mostly share a file.
    last_file: u64,
    last_file_digest: u64,
}

impl CodeReader {
    #[inline(always)]
    pub fn start(&mut self, process: u64) {
        self.begin_private_epoch();
        self.process = process;
        self.last_file = 0;
    }

    /// One that ends with this walk.
    #[inline(always)]
    fn begin_private_epoch(&mut self) {
        self.private_epochs += 1;
        (self.epoch, self.slot_mask) = (mix(self.private_epochs, 0), PRIVATE_CODES - 1);
    }

    /// Trusts what was read by the process's earlier walks that had the same `state`.
    #[inline(always)]
    pub(super) fn share_epoch(&mut self, state: u64) {
        (self.epoch, self.slot_mask) =
            (mix(mix(self.process, state), self.torn_walks), RECENT_CODES as u64 - 1);
    }

    /// A torn walk may have followed a stale link to code that was freed already.
    #[inline(always)]
    pub(super) fn distrust(&mut self) {
        self.torn_walks += 1;
    }

    /// Has the next walk read the code object just read again, and this one know it as `id`.
    #[inline(always)]
    pub(super) fn keep_for_this_walk(&mut self, id: u64) {
        let address = self.just_read_address;
        self.recent[self.slot(address)].tag = 0;
        self.begin_private_epoch();
        self.recent[self.slot(address)] = Recent { tag: address ^ self.epoch, id };
    }

    #[inline(always)]
    pub(super) fn forget_last(&mut self) {
        self.just_read = 0;
    }

    /// The id of the code object that the last step read, unless this epoch had met it already.
    #[inline(always)]
    pub fn just_read(&self) -> Option<u64> {
        (self.just_read != 0).then_some(self.just_read)
    }

    /// Of the code object just read, for the headers of its parts.
    #[inline(always)]
    pub fn take_fingerprint(&mut self, layout: &Layout, memory: &impl Memory) {
        self.fingerprint = super::fingerprint::of_code(layout, memory, self.just_read_address).unwrap_or(0);
    }

    #[inline(always)]
    fn header(&self, layout: &Layout, part: CodePart, text: &Text) -> CodePartHeader {
        CodePartHeader {
            tag: CODE_PART_TAG,
            part: part as u32,
            code: self.just_read,
            fingerprint: self.fingerprint,
            first_line: self.first_line(layout),
            char_width: text.char_width,
            minor_version: layout.minor_version as u16,
        }
    }

    /// A checksum, never zero, of the head of the code object just read.
    #[inline(always)]
    pub fn check(&self, layout: &Layout) -> u32 {
        let parts = mix(self.object(layout, CodePart::Name), self.object(layout, CodePart::LineTable));
        mix(mix(parts, u64::from(self.first_line(layout))), u64::from(self.version(layout))) as u32 | 1
    }

    /// The instrumentation that the code object just read has been given.
    #[inline(always)]
    pub(super) fn instrumentation(&self, layout: &Layout) -> u64 {
        if layout.code_instrumentation == 0 { 0 } else { self.code.field(layout.code_instrumentation) }
    }

    /// Whether the code object just read is a generator's, as far as the layout tells.
    #[inline(always)]
    pub(super) fn is_generator(&self, layout: &Layout) -> bool {
        const GENERATOR_OR_ASYNC_GENERATOR: u64 = 0x20 | 0x200;
        layout.code_flags != 0 && self.code.field(layout.code_flags) & GENERATOR_OR_ASYNC_GENERATOR != 0
    }

    /// Makes the rest of this walk give the address of the code object just read, not its id.
    #[inline(always)]
    pub(super) fn leave_to_daemon(&mut self) -> u64 {
        let address = self.just_read_address;
        self.keep_for_this_walk(address);
        address
    }

    #[inline(always)]
    fn version(&self, layout: &Layout) -> u32 {
        if layout.code_version == 0 { 0 } else { self.code.field(layout.code_version) as u32 }
    }

    #[inline(always)]
    fn first_line(&self, layout: &Layout) -> u32 {
        self.code.field(layout.code_first_line) as u32
    }

    /// Where a part of the code object just read lies, and the header of its record.
    #[inline(always)]
    pub fn locate(
        &mut self,
        layout: &Layout,
        memory: &impl Memory,
        part: CodePart,
    ) -> Option<(CodePartHeader, Text)> {
        let object = self.object(layout, part);
        self.text.read(memory, object)?;
        self.contents(layout, object, part).map(|text| (self.header(layout, part, &text), text))
    }

    /// A code object is over 128 bytes, so neighbours never share one.
    #[inline(always)]
    fn slot(&self, address: u64) -> usize {
        ((address >> 7 ^ address >> 21) & self.slot_mask) as usize % RECENT_CODES
    }

    /// The id of the code object at `address`, if it has been read in this epoch.
    #[inline(always)]
    pub(super) fn recall(&self, address: u64) -> Option<u64> {
        let recent = &self.recent[self.slot(address)];
        (recent.tag == address ^ self.epoch).then_some(recent.id)
    }

    /// The id of the code object at `address`; the address itself if it is unreadable; `None` if
    /// something else lies there.
    #[inline(always)]
    pub fn identify(
        &mut self,
        layout: &Layout,
        interpreter: &Interpreter,
        memory: &impl Memory,
        address: u64,
    ) -> Option<u64> {
        if let Some(id) = self.recall(address) {
            return Some(id);
        }
        if self.code.read(memory, address).is_none() {
            return (address != 0 && address < PythonEntry::BUILTIN_BIT).then_some(address);
        }
        if self.code.field(layout.object_type) != interpreter.code_type {
            return None;
        }
        let mut id = mix(mix(self.process, address), u64::from(self.first_line(layout)));
        id = mix(id, self.object(layout, CodePart::Name));
        id = mix(id, self.object(layout, CodePart::LineTable));
        let version = self.version(layout);
        if version != 0 {
            id = mix(id, u64::from(version));
        } else {
            // With no serial number only contents will do: a successor's strings reuse addresses too.
            let file = self.object(layout, CodePart::File);
            if file != self.last_file {
                self.last_file_digest = self.digest(layout, memory, CodePart::File);
                self.last_file = file;
            }
            id = mix(id, self.last_file_digest);
            id = mix(id, self.digest(layout, memory, CodePart::Name));
            id = mix(id, self.digest(layout, memory, CodePart::LineTable));
        }
        id = id & !PythonEntry::BUILTIN_BIT | PythonEntry::ID_BIT;
        self.recent[self.slot(address)] = Recent { tag: address ^ self.epoch, id };
        (self.just_read, self.just_read_address) = (id, address);
        Some(id)
    }

    #[inline(always)]
    fn object(&self, layout: &Layout, part: CodePart) -> u64 {
        self.code.field(match part {
            CodePart::Name => layout.code_name,
            CodePart::File => layout.code_file,
            CodePart::LineTable => layout.code_line_table,
        })
    }

    /// Decodes the head in `text`.
    #[inline(always)]
    fn contents(&self, layout: &Layout, object: u64, part: CodePart) -> Option<Text> {
        let length = self.text.field(layout.object_length);
        if part == CodePart::LineTable {
            return Some(Text { address: at(object, layout.bytes_data), bytes: length, char_width: 1 });
        }
        str_contents(layout, object, length, self.text.field(layout.str_state))
    }

    /// Hashes a part's length and as much of it as its head holds; zero if it is unreadable.
    #[inline(always)]
    fn digest(&mut self, layout: &Layout, memory: &impl Memory, part: CodePart) -> u64 {
        let object = self.object(layout, part);
        let Some(held) = self.text.read(memory, object) else { return 0 };
        let Some(text) = self.contents(layout, object, part) else { return 0 };
        let mut offset = text.address.wrapping_sub(object);
        let end = offset.wrapping_add(text.bytes).min(held);
        let mut digest = text.bytes;
        for _ in 0..HEAD_WORDS {
            if offset.wrapping_add(8) > end {
                break;
            }
            digest = mix(digest, self.text.0[offset as usize / 8 % HEAD_WORDS]);
            offset += 8;
        }
        // What follows the last byte belongs to another object, and changes.
        let tail_mask = (1u64 << (end % 8 * 8)) - 1;
        mix(digest, self.text.0[end as usize / 8 % HEAD_WORDS] & tail_mask)
    }
}

#[inline(always)]
pub fn str_contents(layout: &Layout, object: u64, length: u64, state: u64) -> Option<Text> {
    const COMPACT: u64 = 1 << 3;
    const ASCII: u64 = 1 << 4;
    let state = state >> (layout.str_kind_bit % 32);
    let char_width = state & 7;
    let data = if state & ASCII != 0 { layout.str_ascii_data } else { layout.str_wide_data };
    (state & COMPACT != 0).then_some(Text {
        address: at(object, data),
        bytes: length.wrapping_mul(char_width),
        char_width: char_width as u16,
    })
}
