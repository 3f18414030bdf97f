//! Strings as interpreters hold them.

/// Code points of one width. Lone surrogates, which UTF-8 lacks, become U+FFFD.
pub(crate) fn decode_code_points(bytes: &[u8], char_width: u16) -> Option<String> {
    let width = [1, 2, 4].contains(&char_width).then_some(char_width as usize)?;
    let point = |unit: &[u8]| unit.iter().rev().fold(0, |point, byte| point << 8 | u32::from(*byte));
    Some(
        bytes
            .chunks_exact(width)
            .map(|unit| char::from_u32(point(unit)).unwrap_or(char::REPLACEMENT_CHARACTER))
            .collect(),
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn decodes_every_width(text in prop_oneof!["[ -ÿ]*", "[ -я]*", "\\PC*"]) {
            let width = match text.chars().max().map_or(0, u32::from) {
                ..0x100 => 1,
                0x100..0x1_0000 => 2,
                _ => 4,
            };
            let bytes: Vec<u8> = text.chars().flat_map(|c| u32::from(c).to_le_bytes().into_iter().take(width)).collect();
            prop_assert_eq!(decode_code_points(&bytes, width as u16), Some(text));
        }
    }
}
