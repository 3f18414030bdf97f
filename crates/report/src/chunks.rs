//! A profile as the API's stream of chunks, each well under gRPC's usual limit of 4 MiB.

use profiler_proto::v1::{self, ProfileChunk};
use prost::Message;

use crate::profile::{Corrupt, Frame, FrameId, FunctionId, Profile, StackBuilder, ThreadId, Weight};

/// Small, since the daemon keeps the rest of a chunk for a client that has stopped.
const CHUNK_BYTES: usize = 16 * 1024;

/// Builds each chunk only when it is asked for.
pub fn split(profile: &Profile) -> impl Iterator<Item = ProfileChunk> {
    let mut coverage = Some(profile.coverage.clone());
    let mut functions = profile.all_functions().map(v1::Function::from);
    let mut threads = profile.threads.iter().cloned();
    let mut frames = profile.all_frames().map(|frame| v1::Frame {
        function: frame.function.0,
        file: frame.file.into(),
        line: frame.line,
    });
    let mut samples = profile.samples().map(|(thread, stack, weight)| {
        let mut frames: Vec<u32> = profile.leaf_to_root(stack).map(|frame| frame.0).collect();
        frames.reverse();
        v1::Sample { thread: thread.0, frames, count: weight.samples, time_ns: weight.ns }
    });
    std::iter::from_fn(move || {
        let mut room = CHUNK_BYTES;
        let chunk = ProfileChunk {
            coverage: coverage.take(),
            functions: fill(&mut functions, &mut room),
            frames: fill(&mut frames, &mut room),
            threads: fill(&mut threads, &mut room),
            samples: fill(&mut samples, &mut room),
        };
        (chunk != ProfileChunk::default()).then_some(chunk)
    })
}

fn fill<T: Message>(items: &mut impl Iterator<Item = T>, room: &mut usize) -> Vec<T> {
    let mut taken = Vec::new();
    while *room > 0
        && let Some(item) = items.next()
    {
        *room = room.saturating_sub(item.encoded_len() + 4);
        taken.push(item);
    }
    taken
}

#[derive(Default)]
pub struct Joiner {
    profile: Profile,
    functions: Vec<FunctionId>,
    frames: Vec<FrameId>,
    threads: Vec<ThreadId>,
    stacks: StackBuilder<u32>,
}

impl Joiner {
    pub fn add(&mut self, chunk: ProfileChunk) -> Result<(), Corrupt> {
        fn known<T: Copy>(ids: &[T], id: u32, what: &str) -> Result<T, Corrupt> {
            ids.get(id as usize)
                .copied()
                .ok_or_else(|| Corrupt(format!("it uses {what} {id} without defining it")))
        }
        let profile = &mut self.profile;
        if let Some(coverage) = chunk.coverage {
            profile.coverage = coverage;
        }
        self.functions.extend(chunk.functions.into_iter().map(|function| profile.add_function(function)));
        self.threads.extend(chunk.threads.into_iter().map(|thread| profile.add_thread(thread)));
        for v1::Frame { function, file, line } in chunk.frames {
            let function = known(&self.functions, function, "function")?;
            self.frames.push(profile.add_frame(Frame { function, file, line }));
        }
        for sample in chunk.samples {
            let stack = self.stacks.add(sample.frames.into_iter(), |caller, frame| {
                known(&self.frames, frame, "frame").map(|frame| profile.add_call(caller, frame))
            })?;
            let thread = known(&self.threads, sample.thread, "thread")?;
            profile.add_samples(thread, stack, Weight { samples: sample.count, ns: sample.time_ns });
        }
        Ok(())
    }

    pub fn finish(self) -> Profile {
        self.profile
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{any_samples, build, flatten, profile_of, seeded};

    fn round_trip(profile: &Profile) -> Profile {
        let mut joiner = Joiner::default();
        split(profile).for_each(|chunk| joiner.add(chunk).unwrap());
        joiner.finish()
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn chunks_lose_nothing(samples in any_samples()) {
            let profile = build(&samples);
            let joined = round_trip(&profile);
            prop_assert_eq!(flatten(&joined), flatten(&profile));
            prop_assert_eq!(joined.coverage, profile.coverage);
        }
    }

    #[test]
    fn a_large_profile_comes_in_small_chunks() {
        let names: Vec<String> = (0..30_000).map(|index| format!("main {index:0200}")).collect();
        let profile = profile_of(&names.iter().map(|names| (1, names.as_str(), 1)).collect::<Vec<_>>());
        let sizes: Vec<usize> = split(&profile).map(|chunk| chunk.encoded_len()).collect();
        assert!(sizes.iter().sum::<usize>() > 4 << 20);
        assert!(sizes.iter().all(|size| *size < 2 * CHUNK_BYTES));
        assert_eq!(flatten(&round_trip(&profile)), flatten(&profile));
    }

    #[test]
    fn an_undefined_id_is_refused() {
        let chunk = ProfileChunk { frames: vec![v1::Frame::default()], ..ProfileChunk::default() };
        assert_eq!(
            Joiner::default().add(chunk).unwrap_err().to_string(),
            "it uses function 0 without defining it"
        );
    }
}
