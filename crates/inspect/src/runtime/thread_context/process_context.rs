//! OpenTelemetry's process context (OTEP 4719), of which only the keys of the threads' attributes are read.

use std::fs::File;
use std::io::Read;

use profiler_common::memory::Memory;
use prost::Message;

use crate::files::{Companion, Result, unreadable};
use crate::memory::Peek;

const MAPPING_NAMES: [&str; 3] = ["/memfd:OTEL_CTX", "[anon:OTEL_CTX]", "[anon_shmem:OTEL_CTX]"];
const SIGNATURE: u64 = u64::from_le_bytes(*b"OTEL_CTX");
const VERSION: u32 = 2;
const KEY_MAP: &str = "threadlocal.attribute_key_map";
const MOST_PAYLOAD_BYTES: u64 = 1 << 20;
/// An attribute gives its key's index in one byte.
const MOST_KEYS: usize = 256;
/// The pipeline takes none that is as long.
const LONGEST_KEY_BYTES: usize = 256;

// Of each message, only the fields that lead to the keys.
#[derive(Message)]
struct ProcessContext {
    #[prost(message, repeated, tag = "2")]
    attributes: Vec<Attribute>,
}

#[derive(Message)]
struct Attribute {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(message, optional, tag = "2")]
    value: Option<ListValue>,
}

#[derive(Message)]
struct ListValue {
    #[prost(message, optional, tag = "5")]
    list: Option<List>,
}

#[derive(Message)]
struct List {
    #[prost(message, repeated, tag = "1")]
    values: Vec<TextValue>,
}

#[derive(Message)]
struct TextValue {
    #[prost(string, tag = "1")]
    text: String,
}

/// By index. Empty if the process has published none, or is changing them.
pub(crate) fn attribute_keys(memory: &File, open: &dyn Fn(Companion) -> Option<File>) -> Result<Vec<String>> {
    let (mut file, mut maps) = (open(Companion::Maps).ok_or_else(|| unreadable("it has gone"))?, Vec::new());
    file.read_to_end(&mut maps).map_err(unreadable)?;
    let maps = String::from_utf8_lossy(&maps);
    let payload =
        maps.lines().filter_map(header_address).find_map(|header| payload_at(header, &Live(memory)));
    Ok(payload.and_then(|payload| keys_in(&payload)).unwrap_or_default())
}

/// Not through copies of its pages, since the header is read twice.
struct Live<'a>(&'a File);

impl Memory for Live<'_> {
    fn read(&self, address: u64, into: &mut [u8]) -> bool {
        std::os::unix::fs::FileExt::read_exact_at(self.0, into, address).is_ok()
    }
}

fn header_address(mapping: &str) -> Option<u64> {
    let name = mapping.split_ascii_whitespace().nth(5)?;
    MAPPING_NAMES.iter().find(|start| name.starts_with(*start))?;
    u64::from_str_radix(mapping.split_once('-')?.0, 16).ok()
}

fn payload_at(address: u64, memory: &impl Memory) -> Option<Vec<u8>> {
    let header @ [signature, version_and_size, published_ns, payload]: [u64; 4] = memory.get(address, 0)?;
    (signature == SIGNATURE && version_and_size as u32 == VERSION && published_ns != 0).then_some(())?;
    let bytes = memory.bytes(payload, version_and_size >> 32, MOST_PAYLOAD_BYTES)?;
    (memory.get(address, 0) == Some(header)).then_some(bytes)
}

fn keys_in(payload: &[u8]) -> Option<Vec<String>> {
    let attributes = ProcessContext::decode(payload).ok()?.attributes;
    let keys = attributes.into_iter().find(|attribute| attribute.key == KEY_MAP)?.value?.list?.values;
    let cut = |TextValue { text }| text[..text.floor_char_boundary(LONGEST_KEY_BYTES)].into();
    Some(keys.into_iter().take(MOST_KEYS).map(cut).collect())
}

#[cfg(test)]
mod tests {
    use profiler_testing::{damaged, seeded};
    use proptest::prelude::*;

    use super::*;

    /// A resource, an attribute that is a text, and two keys.
    fn payload() -> Vec<u8> {
        let others = b"\x0a\x00\x12\x08\x0a\x01a\x12\x03\x0a\x01b\x12\x2d\x0a\x1d";
        [others, KEY_MAP.as_bytes(), b"\x12\x0c\x2a\x0a\x0a\x03\x0a\x01x\x0a\x03\x0a\x01y"].concat()
    }

    #[test]
    fn the_keys_are_found_among_other_fields() {
        assert_eq!(keys_in(&payload()).unwrap(), ["x", "y"]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_damaged_payload_gives_no_more_than_it_holds(bytes in damaged(payload())) {
            let keys = keys_in(&bytes).unwrap_or_default();
            prop_assert!(keys.iter().map(|key| 2 + key.len()).sum::<usize>() <= bytes.len());
        }
    }
}
