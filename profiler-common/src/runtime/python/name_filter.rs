//! Whether a new code object may match a session's globs. The kernel asks this of each, so that few reach the daemon.
//!
//! The globs run as one shift-and automaton over `.FILE.NAME`. A module's name is made of parts of its file's path, so a dot
//! in a glob may stand for more of the path. It passes all that matches, and a little more.

use bytemuck::{Pod, Zeroable};

use super::code::str_contents;
use super::{Layout, at};
use crate::memory::Memory;

const STATES: usize = u64::BITS as usize;
/// A longer name or path passes.
const TEXT_BYTES: usize = 1024;
/// What a part of a dotted name may follow: in a name, in a path, and in `<frozen os>`.
const SEPARATORS: [u8; 3] = *b"./ ";

/// Each bit is one literal character of a glob.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct NameFilter {
    firsts: u64,
    lasts: u64,
    /// Anything may follow these.
    before_gaps: u64,
    by_character: [u64; 128],
}

impl NameFilter {
    pub fn new(globs: &[impl AsRef<str>]) -> Self {
        let Some(states_each @ 1..) = STATES.checked_div(globs.len()) else { return Self::new(&["*"]) };
        let mut filter = Self::zeroed();
        for (index, glob) in globs.iter().enumerate() {
            filter.add(glob.as_ref(), index * states_each..(index + 1) * states_each);
        }
        filter
    }

    /// Of a glob that needs more states it takes the end.
    fn add(&mut self, glob: &str, states: core::ops::Range<usize>) {
        let (mut states, mut is_before_gap, mut first) = (states.rev(), false, 0);
        for byte in glob.bytes().rev().chain(*b".") {
            if byte == b'*' || byte == b'?' || !byte.is_ascii() {
                is_before_gap = true;
                continue;
            }
            let Some(bit) = states.next().map(|state| 1 << state) else { break };
            let accepted = if SEPARATORS.contains(&byte) { &SEPARATORS[..] } else { &[byte] };
            accepted.iter().for_each(|byte| self.by_character[usize::from(*byte)] |= bit);
            self.lasts |= if first == 0 { bit } else { 0 };
            self.before_gaps |= if is_before_gap { bit } else { 0 };
            (first, is_before_gap) = (bit, byte == b'.');
        }
        self.firsts |= first;
    }

    /// Any other character may pass for the ASCII one that has its low bits.
    #[inline(always)]
    fn after(&self, state: u64, byte: u8) -> u64 {
        (state << 1 | self.firsts) & self.by_character[usize::from(byte % 128)] | state & self.before_gaps
    }
}

/// A run of a [`NameFilter`] over a code object's file and then its name.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct NameScan {
    state: u64,
    /// The states before any parenthesis. A function also goes by its name up to there.
    shortened: u64,
    next: u64,
    end: u64,
    char_width: u64,
    text: [u8; TEXT_BYTES],
}

impl NameScan {
    pub const MAX_STEPS: u32 = TEXT_BYTES as u32;

    #[inline(always)]
    pub fn start(&mut self) {
        (self.state, self.shortened) = (0, 0);
    }

    /// Begins the string that lies in one field of a code object. `None` if it cannot be read.
    #[inline(always)]
    pub fn load(
        &mut self,
        field: u64,
        filter: &NameFilter,
        layout: &Layout,
        memory: &impl Memory,
    ) -> Option<()> {
        let string = memory.word(field)?;
        let (length, state) =
            (memory.word(at(string, layout.object_length))?, memory.word(at(string, layout.str_state))?);
        let text =
            str_contents(layout, string, length, state).filter(|text| text.bytes < TEXT_BYTES as u64)?;
        (self.next, self.end, self.char_width) = (0, text.bytes, text.char_width.into());
        self.state = filter.after(self.state, b'.');
        // Bounded by a mask, since 6.1 forgets a bound that a comparison gives a value on the stack.
        let bytes = core::hint::black_box(text.bytes) as usize % TEXT_BYTES;
        memory.read(text.address, &mut self.text[..bytes]).then_some(())
    }

    /// Takes a character. False at the string's end.
    #[inline(always)]
    pub fn step(&mut self, filter: &NameFilter) -> bool {
        if self.next >= self.end {
            return false;
        }
        let byte = self.text[core::hint::black_box(self.next) as usize % TEXT_BYTES];
        if byte == b'(' {
            self.shortened |= self.state;
        }
        (self.state, self.next) = (filter.after(self.state, byte), self.next + self.char_width);
        true
    }

    #[inline(always)]
    pub fn passes(&self, filter: &NameFilter) -> bool {
        (self.state | self.shortened) & filter.lasts != 0
    }
}
