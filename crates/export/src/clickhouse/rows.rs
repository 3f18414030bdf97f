//! ClickHouse's RowBinary format.

use anyhow::{Context, Result, bail, ensure};

pub(crate) trait Put {
    fn put(&self, out: &mut Vec<u8>);
}

pub(crate) trait Take: Sized {
    fn take(bytes: &mut &[u8]) -> Result<Self>;
}

const CUT_SHORT: &str = "ClickHouse's answer is cut short";

pub(crate) fn take_all<Row: Take>(mut bytes: &[u8]) -> Result<Vec<Row>> {
    std::iter::from_fn(|| (!bytes.is_empty()).then(|| Row::take(&mut bytes))).collect()
}

fn put_length(mut length: usize, out: &mut Vec<u8>) {
    while length >= 0x80 {
        out.push(length as u8 | 0x80);
        length >>= 7;
    }
    out.push(length as u8);
}

/// Every element takes a byte at least.
fn take_length(bytes: &mut &[u8]) -> Result<usize> {
    let mut length = 0;
    for shift in (0..35).step_by(7) {
        let byte = u8::take(bytes)?;
        length |= usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            ensure!(length <= bytes.len(), CUT_SHORT);
            return Ok(length);
        }
    }
    bail!("ClickHouse's answer has an impossible length")
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl Put for $number {
            fn put(&self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }
        }

        impl Take for $number {
            fn take(bytes: &mut &[u8]) -> Result<Self> {
                let (first, rest) = bytes.split_first_chunk().context(CUT_SHORT)?;
                *bytes = rest;
                Ok(Self::from_le_bytes(*first))
            }
        }
    )*};
}

numbers!(u8, u16, u32, u64);

macro_rules! tuples {
    ($(($($field:ident)*))*) => {$(
        #[allow(non_snake_case, reason = "each field is named for its type")]
        impl<$($field: Put),*> Put for ($($field,)*) {
            fn put(&self, out: &mut Vec<u8>) {
                let ($($field,)*) = self;
                $($field.put(out);)*
            }
        }

        impl<$($field: Take),*> Take for ($($field,)*) {
            fn take(bytes: &mut &[u8]) -> Result<Self> {
                Ok(($($field::take(bytes)?,)*))
            }
        }
    )*};
}

tuples!((A B) (A B C) (A B C D) (A B C D E) (A B C D E F) (A B C D E F G) (A B C D E F G H));

impl<T: Put + ?Sized> Put for &T {
    fn put(&self, out: &mut Vec<u8>) {
        T::put(self, out);
    }
}

impl<T: Put> Put for [T] {
    fn put(&self, out: &mut Vec<u8>) {
        put_length(self.len(), out);
        self.iter().for_each(|each| each.put(out));
    }
}

impl<T: Put> Put for Vec<T> {
    fn put(&self, out: &mut Vec<u8>) {
        self[..].put(out);
    }
}

impl Put for str {
    fn put(&self, out: &mut Vec<u8>) {
        self.as_bytes().put(out);
    }
}

impl Put for String {
    fn put(&self, out: &mut Vec<u8>) {
        self.as_str().put(out);
    }
}

impl<T: Take> Take for Vec<T> {
    fn take(bytes: &mut &[u8]) -> Result<Self> {
        (0..take_length(bytes)?).map(|_| T::take(bytes)).collect()
    }
}

impl Take for String {
    fn take(bytes: &mut &[u8]) -> Result<Self> {
        let length = take_length(bytes)?;
        Ok(Self::from_utf8_lossy(bytes.split_off(..length).context(CUT_SHORT)?).into())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    type Row = (u8, String, Vec<u64>, Vec<String>, u32);

    proptest! {
        #![proptest_config(profiler_testing::seeded())]

        #[test]
        fn a_row_comes_back_and_no_part_of_one_does(mut row: Row, long in ".{0,300}", cut: prop::sample::Index) {
            row.3.push(long);
            let mut bytes = Vec::new();
            row.put(&mut bytes);
            prop_assert_eq!(take_all::<Row>(&bytes).unwrap(), [row]);
            prop_assert!(take_all::<Row>(&bytes[..1 + cut.index(bytes.len() - 1)]).is_err());
        }

        #[test]
        fn noise_yields_no_more_than_it_holds(bytes: Vec<u8>) {
            let rows = take_all::<Vec<String>>(&bytes).unwrap_or_default();
            prop_assert!(rows.iter().map(|row| 1 + row.len()).sum::<usize>() <= bytes.len());
        }
    }
}
