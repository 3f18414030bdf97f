//! A VM's frames, and the spans of code in which they lie.

use bytemuck::{Pod, Zeroable};

/// A frame of a VM's, in place of a native frame's address and stack pointer. Its first word has a
/// tag of the VM's choice, in bits that no address has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct VmFrame(pub [u64; 2]);

impl VmFrame {
    const MARK: u64 = 0x10;
    const TAG_SHIFT: u32 = 59;
    const ADDRESS_BITS: u32 = 56;

    #[inline(always)]
    pub fn new(tag: u64, address: u64, detail: u64) -> Self {
        Self([
            Self::MARK << Self::TAG_SHIFT | tag << Self::ADDRESS_BITS | Self([address, 0]).address(),
            detail,
        ])
    }

    #[inline]
    pub fn among_native(words: [u64; 2]) -> Option<Self> {
        (words[0] >> Self::TAG_SHIFT == Self::MARK).then_some(Self(words))
    }

    /// Its tag, address and detail.
    pub fn parts(self) -> (u64, u64, u64) {
        (self.0[0] >> Self::ADDRESS_BITS & 7, self.address(), self.0[1])
    }

    #[inline(always)]
    fn address(self) -> u64 {
        self.0[0] & ((1 << Self::ADDRESS_BITS) - 1)
    }
}

/// Addresses from `start`, up to but not including `end`.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Span {
    pub start: u64,
    pub end: u64,
}

impl Span {
    #[inline(always)]
    pub fn holds(&self, address: u64) -> bool {
        address.wrapping_sub(self.start) < self.end.wrapping_sub(self.start)
    }
}
