//! The three formats of line table: from an offset in the bytecode to a source line.

use profiler_model::bytes::Cursor;

const INSTRUCTION_BYTES: u32 = 2;

/// Runs of bytecode, each with the offset at which it ends and its line; zero if it has none.
#[derive(Debug, Default, PartialEq)]
pub(super) struct LineTable(Vec<(u32, u32)>);

impl LineTable {
    /// Decodes as far as `bytes` makes sense; later offsets have no line.
    pub(super) fn decode(bytes: &[u8], first_line: u32, minor_version: u16) -> Self {
        let mut table = match minor_version {
            ..=9 => Self::from_steps(bytes, first_line),
            10 => Self::from_ranges(bytes, first_line),
            _ => Self::from_locations(bytes, first_line),
        };
        table.0.shrink_to_fit();
        table
    }

    fn push(&mut self, end: u32, line: u32) {
        if self.0.last().map_or(0, |last| last.0) < end {
            self.0.pop_if(|last| last.1 == line);
            self.0.push((end, line));
        }
    }

    /// `co_lnotab`: pairs of bytes to advance and lines to step after that.
    fn from_steps(bytes: &[u8], first_line: u32) -> Self {
        let (mut table, mut end, mut line) = (Self::default(), 0, first_line);
        for [length, step] in bytes.as_chunks().0 {
            end += u32::from(*length);
            table.push(end, line);
            line = line.wrapping_add_signed((*step as i8).into());
        }
        table.push(u32::MAX, line);
        table
    }

    /// 3.10: pairs of bytes to cover and lines to step before that. Its frames count in instructions.
    fn from_ranges(bytes: &[u8], first_line: u32) -> Self {
        let (mut table, mut end, mut line) = (Self::default(), 0, first_line);
        for [length, step] in bytes.as_chunks().0 {
            let step = Some(*step as i8).filter(|step| *step != i8::MIN);
            end += u32::from(*length);
            line = line.wrapping_add_signed(step.unwrap_or(0).into());
            table.push(end / INSTRUCTION_BYTES, step.map_or(0, |_| line));
        }
        table
    }

    fn from_locations(bytes: &[u8], first_line: u32) -> Self {
        let mut table = Self::default();
        let (mut bytes, mut end, mut line) = (Cursor(bytes), 0u32, first_line);
        while let Some((instructions, step)) = next_location(&mut bytes) {
            end += instructions * INSTRUCTION_BYTES;
            line = line.wrapping_add_signed(step.unwrap_or(0));
            let line = match step {
                Some(_) if line != 0 => line,
                // What sets up a frame has no line of its own, or line 0, and belongs to the `def`.
                _ if table.0.len() <= 1 && line <= first_line => first_line,
                _ => 0,
            };
            table.push(end, line);
        }
        table
    }

    pub(super) fn line(&self, offset: u32) -> u32 {
        self.0.get(self.0.partition_point(|(end, _)| *end <= offset)).map_or(0, |(_, line)| *line)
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
    use profiler_testing::seeded;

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
            let table = LineTable::decode(&encode(9, &runs), 9, 11);
            let lines = runs.iter().flat_map(|(count, line)| std::iter::repeat_n(line.unwrap_or(0), (*count).into()));
            for (line, index) in lines.chain([0]).zip(0..) {
                prop_assert_eq!(table.line(index * 2), line);
            }
        }

        #[test]
        fn any_bytes_give_sorted_runs(bytes in vec(any::<u8>(), 0..200), first_line: u32, minor in 9..=11u16) {
            prop_assert!(LineTable::decode(&bytes, first_line, minor).0.is_sorted_by(|a, b| a.0 < b.0));
        }
    }

    #[test]
    fn the_older_formats_step_far_and_backwards() {
        let steps = LineTable::decode(&[0, 1, 4, 127, 0, 127, 0, 46, 6, 0xfe], 10, 9);
        assert_eq!([0, 2, 4, 8, 10, 500].map(|offset| steps.line(offset)), [11, 11, 311, 311, 309, 309]);
        let ranges = LineTable::decode(&[4, 1, 0, 127, 6, 73, 2, 0x80, 2, 0xfe], 10, 10);
        assert_eq!([0, 1, 2, 4, 5, 6, 7].map(|index| ranges.line(index)), [11, 11, 211, 211, 0, 209, 0]);
    }

    #[test]
    fn setting_up_a_frame_belongs_to_the_def() {
        let table = LineTable::decode(&encode(7, &[(2, None), (1, Some(7)), (1, Some(8)), (1, None)]), 7, 11);
        assert_eq!([0, 2, 4, 6, 8].map(|offset| table.line(offset)), [7, 7, 7, 8, 0]);
    }
}
