//! The trampolines through which CPython calls its evaluator under `-X perf`. They lie in memory without a file, and
//! have one of two forms:
//!
//! ```text
//! 48 83 ec 08  sub $8,%rsp        55        push %rbp
//! ff d1        call *%rcx         48 89 e5  mov %rsp,%rbp
//! 48 83 c4 08  add $8,%rsp        ff d1     call *%rcx
//! c3           ret                5d        pop %rbp
//!                                 c3        ret
//! ```

use super::Registers;
use crate::memory::{Memory, PageCache};

/// Some builds begin either form with it.
const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];

/// What a trampoline has put on the stack, below its return address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trampoline {
    Empty,
    Padding,
    SavedBp,
}

#[inline(always)]
fn starts_with<const N: usize>(code: u64, bytes: [u8; N]) -> bool {
    let mut padded = [0; 8];
    padded[..N].copy_from_slice(&bytes);
    (code ^ u64::from_le_bytes(padded)) << (64 - 8 * N) == 0
}

impl Trampoline {
    /// By the instructions around `pc`. `None` if they are no trampoline's.
    #[inline(always)]
    pub fn at(registers: &Registers, memory: &impl Memory) -> Option<Self> {
        let mut here = memory.word(registers.pc)?;
        if starts_with(here, ENDBR64) {
            here = memory.word(registers.pc.wrapping_add(4))?;
        }
        // The first of a page may have nothing before it.
        let back = |bytes: u64| memory.word(registers.pc.wrapping_sub(bytes)).unwrap_or(0);
        let returned = back(2);
        let plain_call = |code| starts_with(code, [0xff, 0xd1, 0x48, 0x83, 0xc4, 0x08, 0xc3]);
        let framed_call = |code| starts_with(code, [0xff, 0xd1, 0x5d, 0xc3]);
        if plain_call(returned) || plain_call(here) {
            Some(Self::Padding)
        } else if framed_call(returned)
            || framed_call(here)
            || starts_with(here, [0x48, 0x89, 0xe5, 0xff, 0xd1, 0x5d, 0xc3])
        {
            Some(Self::SavedBp)
        } else if plain_call(back(6))
            || framed_call(back(3))
            || starts_with(here, [0x48, 0x83, 0xec, 0x08, 0xff, 0xd1, 0x48, 0x83])
            || starts_with(here, [0x55, 0x48, 0x89, 0xe5, 0xff, 0xd1, 0x5d, 0xc3])
        {
            Some(Self::Empty)
        } else {
            None
        }
    }

    /// Of one that is known to be in its call. It needs no instructions.
    pub fn calling(registers: &Registers) -> Self {
        if registers.bp == registers.sp { Self::SavedBp } else { Self::Padding }
    }

    /// Moves to its caller. It is no function of the program, so it makes no frame.
    #[inline(always)]
    pub fn leave(self, registers: &mut Registers, stack: &impl Memory, pages: &mut PageCache) -> Option<()> {
        let return_slot = registers.sp.wrapping_add(if self == Self::Empty { 0 } else { 8 });
        let caller = pages.word(stack, return_slot)?;
        if self == Self::SavedBp {
            registers.bp = pages.word(stack, registers.sp)?;
        }
        (registers.pc, registers.sp, registers.returning) = (caller, return_slot.wrapping_add(8), 1);
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::Trampoline::{Empty, Padding, SavedBp};
    use super::*;
    use crate::testing::{BASE, Ram, seeded};

    /// Each instruction, and what is on the stack before it runs.
    const FORMS: [&[(&[u8], Trampoline)]; 2] = [
        &[
            (&[0x48, 0x83, 0xec, 0x08], Empty),
            (&[0xff, 0xd1], Padding),
            (&[0x48, 0x83, 0xc4, 0x08], Padding),
            (&[0xc3], Empty),
        ],
        &[
            (&[0x55], Empty),
            (&[0x48, 0x89, 0xe5], SavedBp),
            (&[0xff, 0xd1], SavedBp),
            (&[0x5d], SavedBp),
            (&[0xc3], Empty),
        ],
    ];

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn each_instruction_leads_to_the_caller(around: [u64; 8], start in 0..2u64, form in 0..2usize, has_endbr: bool) {
            let mut ram = Ram::new(4096);
            ram.put(BASE, &around);
            prop_assert_eq!(Trampoline::at(&Registers { pc: BASE + 8, ..Registers::default() }, &ram), None);
            let mut places = Vec::new();
            let mut pc = BASE + start * 16;
            for (bytes, pushed) in has_endbr.then_some(&(&ENDBR64[..], Empty)).into_iter().chain(FORMS[form]) {
                ram.put_bytes(pc, bytes);
                places.push((pc, *pushed));
                pc += bytes.len() as u64;
            }
            ram.put(BASE + 0x100, &[0xb0, 0xca11]);
            for (pc, pushed) in places {
                let sp = BASE + if pushed == Empty { 0x108 } else { 0x100 };
                let bp = if pushed == SavedBp { sp } else { 0xb0 };
                let mut registers = Registers { pc, sp, bp, ..Registers::default() };
                prop_assert_eq!(Trampoline::at(&registers, &ram), Some(pushed));
                prop_assert!(pushed == Empty || Trampoline::calling(&registers) == pushed);
                pushed.leave(&mut registers, &ram, &mut bytemuck::zeroed_box::<PageCache>());
                prop_assert_eq!((registers.pc, registers.sp, registers.bp), (0xca11, BASE + 0x110, 0xb0));
            }
        }
    }
}
