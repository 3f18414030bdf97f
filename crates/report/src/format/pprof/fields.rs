//! The fields of a protobuf message, one at a time. Decoding all at once would take up to 44 bytes of
//! memory for each byte of a repeated field.

use prost::encoding::{WireType, decode_key, decode_varint};

use crate::format::unpacked::pieces;
use crate::profile::Corrupt;

/// Ample for the deepest stack.
const MAX_FIELD_BYTES: usize = 2 << 20;
/// A key and a length.
const MAX_HEAD_BYTES: usize = 20;

pub(super) enum Stop {
    NotPprof,
    Refused(Corrupt),
}

impl From<Corrupt> for Stop {
    fn from(cause: Corrupt) -> Self {
        Self::Refused(cause)
    }
}

impl From<prost::DecodeError> for Stop {
    fn from(_: prost::DecodeError) -> Self {
        Self::NotPprof
    }
}

pub(super) struct Field<'a> {
    pub(super) number: u32,
    /// With its key, which makes it a message of one field.
    pub(super) whole: &'a [u8],
    value: &'a [u8],
    wire_type: WireType,
}

impl<'a> Field<'a> {
    /// A message or a string.
    pub(super) fn bytes(&self) -> Result<&'a [u8], Stop> {
        if self.wire_type == WireType::LengthDelimited { Ok(self.value) } else { Err(Stop::NotPprof) }
    }
}

/// Until `take` gives false.
pub(super) fn take_while(file: &[u8], mut take: impl FnMut(Field) -> Result<bool, Stop>) -> Result<(), Stop> {
    let mut unread = Vec::new();
    for piece in pieces(file) {
        unread.extend(piece?);
        let mut rest = &unread[..];
        while let Some(field) = first(rest)? {
            rest = &rest[field.whole.len()..];
            if !take(field)? {
                return Ok(());
            }
        }
        unread.drain(..unread.len() - rest.len());
    }
    if unread.is_empty() { Ok(()) } else { Err(Stop::NotPprof) }
}

/// `None` if more bytes may complete it.
fn first(bytes: &[u8]) -> Result<Option<Field<'_>>, Stop> {
    let mut rest = bytes;
    let head = decode_key(&mut rest).ok().and_then(|(number, wire_type)| {
        let len = match wire_type {
            WireType::Varint => decode_varint(&mut rest).map(|_| 0).ok()?,
            WireType::LengthDelimited => decode_varint(&mut rest).ok()? as usize,
            WireType::SixtyFourBit => 8,
            WireType::ThirtyTwoBit => 4,
            WireType::StartGroup | WireType::EndGroup => return None,
        };
        Some((number, wire_type, len))
    });
    match head {
        None if bytes.len() < MAX_HEAD_BYTES => Ok(None),
        None => Err(Stop::NotPprof),
        Some((.., len)) if len.min(rest.len()) > MAX_FIELD_BYTES => {
            Err(Corrupt("it has a sample or a definition of more than 2 MiB".into()).into())
        }
        Some((number, wire_type, len)) => Ok(rest.get(..len).map(|value| Field {
            number,
            whole: &bytes[..bytes.len() - rest.len() + len],
            value,
            wire_type,
        })),
    }
}
