//! perf's side-band records.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use perf_event_open_sys::bindings as sys;

use crate::cursor::{Cursor, until_nul};

/// Executable memory, as perf or `/proc` describes it.
#[derive(Debug, PartialEq)]
pub(crate) struct Mapped {
    pub(crate) range: Range<u64>,
    pub(crate) file_offset: u64,
    /// The major number, and the minor one above it.
    pub(crate) device: u64,
    /// Zero for memory without a file.
    pub(crate) inode: u64,
    pub(crate) path: PathBuf,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Event {
    Fork {
        parent: u32,
        child: u32,
    },
    Exec {
        pid: u32,
        name: String,
    },
    Rename {
        pid: u32,
        name: String,
    },
    Map {
        pid: u32,
        tid: u32,
        mapped: Mapped,
    },
    /// Of any thread. The process may or may not live on.
    ThreadExit {
        pid: u32,
        is_leader: bool,
    },
    /// A ring has filled up, so anything may happen unseen.
    Blind,
    /// No more are being lost.
    Recovered,
    Throttled,
}

impl Event {
    /// The event and its time, unless it is of no interest.
    pub(crate) fn parse(record: &[u8]) -> Option<(u64, Self)> {
        let (body, time) = record.split_last_chunk()?;
        let mut body = Cursor(body);
        let (kind, [misc, _size]) = (body.read::<u32>()?, body.read::<[u16; 2]>()?);
        let event = match kind {
            sys::PERF_RECORD_FORK => {
                let [child, parent, tid] = body.read()?;
                (child == tid).then_some(Self::Fork { parent, child })?
            }
            sys::PERF_RECORD_EXIT => {
                let [pid, _parent, tid] = body.read()?;
                Self::ThreadExit { pid, is_leader: pid == tid }
            }
            sys::PERF_RECORD_COMM => {
                let [pid, tid] = body.read()?;
                let name = String::from_utf8_lossy(until_nul(body.0)).into_owned();
                if u32::from(misc) & sys::PERF_RECORD_MISC_COMM_EXEC != 0 {
                    Self::Exec { pid, name }
                } else {
                    (pid == tid).then_some(Self::Rename { pid, name })?
                }
            }
            sys::PERF_RECORD_MMAP2 => {
                let [pid, tid] = body.read()?;
                let [start, len, file_offset, device, inode, _generation, _protection] =
                    body.read::<[u64; 7]>()?;
                let path = OsStr::from_bytes(until_nul(body.0)).into();
                Self::Map {
                    pid,
                    tid,
                    mapped: Mapped {
                        range: start..start.checked_add(len)?,
                        file_offset,
                        device,
                        inode,
                        path,
                    },
                }
            }
            sys::PERF_RECORD_THROTTLE => Self::Throttled,
            _ => return None,
        };
        Some((u64::from_ne_bytes(*time), event))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{damaged, seeded};

    fn mmap(start: u64, len: u64, path: &str, time: u64) -> Vec<u8> {
        let head = [sys::PERF_RECORD_MMAP2.into(), 7 | 8 << 32, start, len, 0x2000, 0, 99, 0, 5];
        [bytemuck::cast_slice::<u64, u8>(&head), path.as_bytes(), b"\0\0", &time.to_ne_bytes()].concat()
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn reads_a_mapping(start in 0..1u64 << 47, len in 1..1u64 << 30, path in "/\\PC{0,40}", time: u64) {
            let mapped = Mapped { range: start..start + len, file_offset: 0x2000, device: 0, inode: 99, path: path.clone().into() };
            let event = Event::Map { pid: 7, tid: 8, mapped };
            prop_assert_eq!(Event::parse(&mmap(start, len, &path, time)), Some((time, event)));
        }

        #[test]
        fn damage_gives_no_backward_range(record in damaged(mmap(1 << 40, 4096, "/lib/x.so", 1))) {
            if let Some((_, Event::Map { mapped, .. })) = Event::parse(&record) {
                prop_assert!(mapped.range.start <= mapped.range.end);
            }
        }
    }
}
