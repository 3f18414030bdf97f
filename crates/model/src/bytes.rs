//! Values and texts in raw bytes.

use bytemuck::Pod;

pub struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    pub fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    pub fn read<T: Pod>(&mut self) -> Option<T> {
        self.take(size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }
}

/// The bytes before the first NUL.
pub fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|byte| *byte == 0).next().unwrap_or_default()
}

pub fn text_until_nul(bytes: &[u8]) -> String {
    String::from_utf8_lossy(until_nul(bytes)).into_owned()
}

/// For `#[serde(with = "pod")]`: plain data travels as its bytes.
pub mod pod {
    use bytemuck::Pod;
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<T: Pod, S: Serializer>(value: &T, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_bytes(bytemuck::bytes_of(value))
    }

    pub fn deserialize<'de, T: Pod, D: Deserializer<'de>>(from: D) -> Result<T, D::Error> {
        bytemuck::try_pod_read_unaligned(&serde_bytes::ByteBuf::deserialize(from)?).map_err(D::Error::custom)
    }
}

/// As [`pod`], for a list.
pub mod pods {
    use bytemuck::Pod;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<T: Pod, S: Serializer>(values: &[T], out: S) -> Result<S::Ok, S::Error> {
        out.serialize_bytes(bytemuck::cast_slice(values))
    }

    pub fn deserialize<'de, T: Pod, D: Deserializer<'de>>(from: D) -> Result<Vec<T>, D::Error> {
        Ok(bytemuck::pod_collect_to_vec(&serde_bytes::ByteBuf::deserialize(from)?))
    }
}

/// Code points of one width. Lone surrogates, which UTF-8 lacks, become U+FFFD.
pub fn decode_code_points(bytes: &[u8], char_width: u16) -> Option<String> {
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
        #![proptest_config(profiler_testing::seeded())]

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
