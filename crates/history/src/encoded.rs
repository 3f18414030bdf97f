//! Finding one's way in postcard's bytes. Passing over a value is far quicker than decoding it.

use serde::Deserialize;

use crate::error::{Error, Result};

/// The bytes that are still to be read.
#[derive(Clone, Copy)]
pub(crate) struct Encoded<'a>(pub(crate) &'a [u8]);

impl<'a> Encoded<'a> {
    pub(crate) fn take<T: Deserialize<'a>>(&mut self) -> Result<T> {
        let (value, rest) = postcard::take_from_bytes(self.0).map_err(|_| Error::Damaged)?;
        self.0 = rest;
        Ok(value)
    }

    /// A number, or the length of a list or a text.
    #[inline]
    pub(crate) fn number(&mut self) -> Result<u32> {
        let (value, len) = match *self.0 {
            [low @ ..0x80, ..] => (low.into(), 1),
            [low, high @ ..0x80, ..] => (u32::from(low & 0x7f) | u32::from(high) << 7, 2),
            _ => return self.take(),
        };
        self.0 = &self.0[len..];
        Ok(value)
    }

    #[inline]
    fn bytes(&mut self, len: usize) -> Result<&'a [u8]> {
        match self.0.split_off(..len) {
            Some(bytes) => Ok(bytes),
            None => Err(Error::Damaged),
        }
    }

    /// Each byte that has its top bit set makes them one byte longer.
    #[inline]
    pub(crate) fn skip_numbers(&mut self, mut count: usize) -> Result<()> {
        while count > 0 {
            let more = match self.0.first_chunk().filter(|_| count < 8) {
                // Without a branch for each byte.
                Some(word) => {
                    let ends = !u64::from_le_bytes(*word) >> 7 & 0x0101_0101_0101_0101;
                    // Each byte becomes the number of ends up to it, and gets its top bit once that is `count`.
                    let reached = (ends.wrapping_mul(0x0101_0101_0101_0101)
                        + (0x80 - count as u64) * 0x0101_0101_0101_0101)
                        & 0x8080_8080_8080_8080;
                    if reached != 0 {
                        return self.bytes(reached.trailing_zeros() as usize / 8 + 1).map(drop);
                    }
                    self.0 = &self.0[8..];
                    count - (ends.wrapping_mul(0x0101_0101_0101_0101) >> 56) as usize
                }
                None => self.bytes(count)?.iter().map(|byte| u32::from(byte >> 7)).sum::<u32>() as usize,
            };
            count = more;
        }
        Ok(())
    }

    /// A list of numbers. Gives its length.
    #[inline]
    pub(crate) fn skip_list(&mut self) -> Result<usize> {
        let len = self.number()? as usize;
        self.skip_numbers(len).map(|()| len)
    }

    #[inline]
    pub(crate) fn skip_text(&mut self) -> Result<()> {
        let len = self.number()?;
        self.bytes(len as usize).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::tests::seeded())]

        #[test]
        fn skipping_ends_where_decoding_does(
            numbers in prop::collection::vec((any::<u64>(), 0..64u32).prop_map(|(bits, shift)| bits >> shift), 0..40),
            text in "(é{0,200})",
            last in (any::<u32>(), 0..32u32).prop_map(|(bits, shift)| bits >> shift),
        ) {
            let bytes = postcard::to_stdvec(&(&numbers, &text, last)).unwrap();
            let read = |bytes| -> Result<_> {
                let mut encoded = Encoded(bytes);
                Ok((encoded.skip_list()?, encoded.skip_text()?, encoded.number()?, encoded.0.len()))
            };
            prop_assert_eq!(read(&bytes).unwrap(), (numbers.len(), (), last, 0));
            prop_assert!((0..bytes.len()).all(|len| read(&bytes[..len]).is_err()));
        }
    }
}
