//! `co_linetable`: from an offset in the bytecode to a source line.

use crate::cursor::Cursor;

const INSTRUCTION_BYTES: u32 = 2;

/// Runs of bytecode, each with the offset at which it ends and its line; zero if it has none.
#[derive(Debug, Default, PartialEq)]
pub(super) struct LineTable(Vec<(u32, u32)>);

impl LineTable {
    /// Decodes as far as `bytes` makes sense; later offsets have no line.
    pub(super) fn decode(bytes: &[u8], first_line: u32) -> Self {
        let mut runs: Vec<(u32, u32)> = Vec::new();
        let (mut bytes, mut end, mut line) = (Cursor(bytes), 0u32, first_line);
        while let Some((instructions, step)) = next_location(&mut bytes) {
            end += instructions * INSTRUCTION_BYTES;
            line = line.wrapping_add_signed(step.unwrap_or(0));
            let line = match step {
                Some(_) if line != 0 => line,
                // What sets up a frame has no line of its own, or line 0, and belongs to the `def`.
                _ if runs.len() <= 1 && line <= first_line => first_line,
                _ => 0,
            };
            runs.pop_if(|last| last.1 == line);
            runs.push((end, line));
        }
        runs.shrink_to_fit();
        Self(runs)
    }

    pub(super) fn line(&self, offset: u32) -> u32 {
        self.0.get(self.0.partition_point(|(end, _)| *end <= offset)).map_or(0, |(_, line)| *line)
    }

    pub(super) fn bytes(&self) -> usize {
        size_of_val(&self.0[..])
    }
}

/// One entry of the format of 3.11 and later: its length, and how the line changes if it has one.
fn next_location(bytes: &mut Cursor) -> Option<(u32, Option<i32>)> {
    let first = bytes.read::<u8>().filter(|first| first & 0x80 != 0)?;
    let step = match first >> 3 & 15 {
        15 => None,
        13 | 14 => Some(signed_varint(bytes)?),
        form @ 10..=12 => Some(i32::from(form) - 10),
        _ => Some(0),
    };
    // The rest of the entry is columns.
    bytes.take(bytes.0.iter().take_while(|byte| *byte & 0x80 == 0).count());
    Some((u32::from(first & 7) + 1, step))
}

fn signed_varint(bytes: &mut Cursor) -> Option<i32> {
    let mut value = 0u32;
    for shift in (0..32).step_by(6) {
        let byte = bytes.read::<u8>()?;
        value |= u32::from(byte & 63) << shift;
        if byte & 64 == 0 {
            let magnitude = (value >> 1) as i32;
            return Some(if value & 1 == 0 { magnitude } else { -magnitude });
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    /// Each run in its shortest form, as the compiler chooses.
    fn encode(first_line: u32, runs: &[(u8, Option<u32>)]) -> Vec<u8> {
        let (mut bytes, mut current) = (Vec::new(), first_line as i32);
        for (instructions, line) in runs {
            let head = |form: u8| 0x80 | form << 3 | (instructions - 1);
            let Some(line) = line.map(|line| line as i32) else {
                bytes.push(head(15));
                continue;
            };
            match line - std::mem::replace(&mut current, line) {
                0 => bytes.extend([head(3), 0x11]),
                step @ 1..=2 => bytes.extend([head(10 + step as u8), 4, 9]),
                step => {
                    bytes.push(head(14));
                    let mut value = step.unsigned_abs() << 1 | u32::from(step < 0);
                    while value >= 64 {
                        bytes.push(64 | (value & 63) as u8);
                        value >>= 6;
                    }
                    bytes.extend([value as u8, 0, 5, 9]);
                }
            }
        }
        bytes
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn gives_each_instruction_its_line(
            runs in vec((1..=8u8, prop::option::weighted(0.9, prop_oneof![10..14u32, 10..100_000u32])), 0..40),
        ) {
            let runs = [&[(1, Some(9)), (1, Some(10))][..], &runs].concat();
            let table = LineTable::decode(&encode(9, &runs), 9);
            let lines = runs.iter().flat_map(|(count, line)| std::iter::repeat_n(line.unwrap_or(0), (*count).into()));
            for (line, index) in lines.chain([0]).zip(0..) {
                prop_assert_eq!(table.line(index * 2), line);
            }
        }

        #[test]
        fn any_bytes_give_sorted_runs(bytes in vec(any::<u8>(), 0..200), first_line: u32) {
            prop_assert!(LineTable::decode(&bytes, first_line).0.is_sorted_by(|a, b| a.0 < b.0));
        }
    }

    #[test]
    fn setting_up_a_frame_belongs_to_the_def() {
        let table = LineTable::decode(&encode(7, &[(2, None), (1, Some(7)), (1, Some(8)), (1, None)]), 7);
        assert_eq!([0, 2, 4, 6, 8].map(|offset| table.line(offset)), [7, 7, 7, 8, 0]);
    }
}
