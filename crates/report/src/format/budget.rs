//! Limits on reading. A small file can describe a huge profile, so what it may take follows its size.

use std::cell::Cell;
use std::hash::Hash;

use profiler_proto::v1::Thread;

use crate::label;
use crate::profile::{Corrupt, Profile, Set};
use crate::rewrite::StackCopies;

pub(crate) const MAX_DEPTH: usize = 1 << 16;
const MAX_STACKS: usize = 50_000_000;
const MAX_SPENT_BYTES: usize = 4 << 30;
/// What any file may take, and how much more for each of its bytes. Stacks pack far better than names.
const BYTES: (usize, usize) = (64 << 20, 512);
const STACKS: (usize, usize) = (4_000_000, 32);
/// The price of a line or a field of which nothing is kept: passing over it still takes time.
pub(crate) const RECORD_BYTES: usize = 16;

pub(crate) struct Budget {
    bytes_left: Cell<usize>,
    most_stacks: usize,
}

fn out_of_proportion() -> Corrupt {
    Corrupt(
        "it describes far too much for a profile of its size; if it is gzipped and sound, unpack it first"
            .into(),
    )
}

fn owner_of_copy(thread: &Thread) -> impl Hash + Eq {
    let labels = [label::STATE, label::TASK_CHAIN].map(|key| thread.labels.get(key));
    (&thread.process_name, thread.pid, &thread.name, thread.tid, labels)
}

impl Budget {
    pub(crate) fn for_file_of(bytes: usize) -> Self {
        let [bytes, most_stacks] = [BYTES, STACKS].map(|(least, for_each)| least + for_each * bytes);
        Self { bytes_left: bytes.min(MAX_SPENT_BYTES).into(), most_stacks }
    }

    /// Call it before the memory is taken.
    pub(crate) fn spend(&self, bytes: usize) -> Result<(), Corrupt> {
        self.bytes_left.set(self.bytes_left.get().checked_sub(bytes).ok_or_else(out_of_proportion)?);
        Ok(())
    }

    /// Some views give each process, thread, state or task a copy of the stacks that it has.
    pub(crate) fn check_copies(&self, profile: &Profile) -> Result<(), Corrupt> {
        let owners: Set<_> = profile.threads().map(owner_of_copy).collect();
        if owners.len().saturating_mul(profile.stack_count()) <= self.most_stacks {
            return Ok(());
        }
        let (mut copies, mut count) = (StackCopies::of(profile), 0);
        for (_, samples) in profile.samples_by(owner_of_copy) {
            copies.forget();
            samples.into_iter().for_each(|(_, stack, _)| copies.get(stack, (), |(), _| count += 1));
            if count > self.most_stacks {
                return Err(out_of_proportion());
            }
        }
        Ok(())
    }

    /// Call it before a stack of that depth is added.
    pub(crate) fn check_stack(&self, profile: &Profile, depth: usize) -> Result<(), Corrupt> {
        if depth > MAX_DEPTH {
            Err(Corrupt(format!("it has a stack of more than {MAX_DEPTH} frames")))
        } else if profile.stack_count() > MAX_STACKS {
            Err(Corrupt("its tree of calls has more than 50 million nodes".into()))
        } else if profile.stack_count() + profile.samples.len() > self.most_stacks {
            Err(out_of_proportion())
        } else {
            Ok(())
        }
    }
}
