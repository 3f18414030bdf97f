//! A builtin function or method: its id, and where its names lie.

use bytemuck::{Contiguous, Pod, Zeroable};

use super::{Layout, Text, UNICODE_SUBCLASS, at};
use crate::memory::Memory;
use crate::record::{CODE_PART_TAG, CodePart, CodePartHeader, PythonEntry, mix};

const LONGEST_NAME_BYTES: usize = 256;

/// What a builtin belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Contiguous)]
#[repr(u32)]
pub enum Owner {
    /// The name of one, or any other object, or none.
    Module,
    Class,
}

/// Its parts are its name and, in place of a file, its owner's. Their `first_line` is an [`Owner`].
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Builtin {
    pub id: u64,
    /// Its C function.
    pub function: u64,
    name: u64,
    /// Its `PyMethodDef`.
    definition: u64,
    /// An address, with an [`Owner`] in its low bits.
    owner: u64,
    text: [u8; LONGEST_NAME_BYTES],
}

impl Builtin {
    /// `process` tells apart those of different programs.
    #[inline(always)]
    pub(super) fn read(
        &mut self,
        memory: &impl Memory,
        process: u64,
        [definition, owner]: [u64; 2],
    ) -> Option<()> {
        [self.name, self.function] = memory.pair(definition)?;
        (self.definition, self.owner) = (definition, owner);
        self.id = mix(mix(mix(mix(process, definition), self.name), self.function), owner)
            | PythonEntry::ID_BIT
            | PythonEntry::BUILTIN_BIT;
        Some(())
    }

    /// For when its names cannot be copied. A forked process has yet to touch the pages that they lie in.
    #[inline(always)]
    pub(super) fn unread_entry(&self) -> [u64; 2] {
        [self.definition & (PythonEntry::BUILTIN_BIT - 1) | PythonEntry::BUILTIN_BIT, self.owner]
    }

    pub fn of_unread_entry(memory: &impl Memory, process: u64, entry: &PythonEntry) -> Option<Self> {
        let mut builtin = Self::zeroed();
        builtin.read(memory, process, [entry.code & !PythonEntry::BUILTIN_BIT, entry.position])?;
        Some(builtin)
    }

    /// Where a part lies, and the header of its record.
    #[inline(always)]
    pub fn locate(
        &mut self,
        layout: &Layout,
        memory: &impl Memory,
        part: CodePart,
    ) -> Option<(CodePartHeader, Text)> {
        let address = match part {
            CodePart::Name => self.name,
            CodePart::File => self.owners_name(layout, memory)?,
            CodePart::LineTable => 0,
        };
        let bytes = if address == 0 { 0 } else { memory.read_string(address, &mut self.text)? };
        Some((self.header(layout, part), Text { address, bytes, char_width: 1 }))
    }

    /// The address of a C string, or zero.
    #[inline(always)]
    fn owners_name(&self, layout: &Layout, memory: &impl Memory) -> Option<u64> {
        let object = self.owner & !7;
        if object == 0 {
            return Some(0);
        }
        if self.owner % 8 != Owner::Module as u64 {
            return memory.word(at(object, layout.type_name()));
        }
        let flags = memory.word(at(memory.word(at(object, layout.object_type))?, layout.type_flags()))?;
        if flags & UNICODE_SUBCLASS == 0 {
            return Some(0);
        }
        // Only ASCII is a C string as it lies.
        let ascii = at(object, layout.str_ascii_data);
        let text = super::code::str_contents(layout, object, 0, memory.word(at(object, layout.str_state))?);
        Some(if text.is_some_and(|text| text.address == ascii) { ascii } else { 0 })
    }

    #[inline(always)]
    fn header(&self, layout: &Layout, part: CodePart) -> CodePartHeader {
        CodePartHeader {
            tag: CODE_PART_TAG,
            part: part as u32,
            code: self.id,
            fingerprint: 0,
            first_line: self.owner as u32 % 8,
            char_width: 1,
            minor_version: layout.minor_version as u16,
        }
    }
}
