//! The numbers that the growing file has given to functions, frames, stacks and threads.

use std::hash::{BuildHasher, Hash};

use foldhash::HashMap;
use foldhash::quality::RandomState;
use profiler_report::{FrameId, FunctionId, Profile, Thread};

use crate::definitions::Definitions;

/// What has names is known by a hash of them, so that it takes little memory.
type Digest = [u32; 4];

#[derive(Default)]
pub(crate) struct Dictionary {
    hashers: [RandomState; 2],
    functions: HashMap<Digest, u32>,
    frames: HashMap<Digest, u32>,
    /// By caller and leaf, less one.
    stacks: HashMap<(u32, u32), u32>,
    threads: HashMap<Digest, u32>,
}

/// How far it had got.
pub(crate) struct Mark([usize; 4]);

fn number<K: Hash + Eq>(numbers: &mut HashMap<K, u32>, key: K, define: impl FnOnce(u32)) -> u32 {
    let next = numbers.len() as u32;
    *numbers.entry(key).or_insert_with(|| {
        define(next);
        next
    })
}

impl Dictionary {
    fn digest(&self, value: &impl Hash) -> Digest {
        let [a, b] = self.hashers.each_ref().map(|hasher| hasher.hash_one(value));
        [a as u32, (a >> 32) as u32, b as u32, (b >> 32) as u32]
    }

    /// Gives a thread, a stack and a count for each of the profile's samples.
    pub(crate) fn encode(&mut self, profile: &Profile, new: &mut Definitions) -> Vec<(u32, u32, u64)> {
        let (mut functions, mut frames, mut threads) =
            (HashMap::default(), HashMap::default(), HashMap::default());
        let mut stacks = vec![0; profile.stack_count()];
        for (stack, caller, frame) in profile.stacks() {
            let (caller, leaf) = (
                stacks[caller.index()],
                *frames.entry(frame).or_insert_with(|| self.frame(profile, frame, &mut functions, new)),
            );
            stacks[stack.index()] = 1 + number(&mut self.stacks, (caller, leaf), |next| {
                new.caller_distances.push(next - caller);
                new.leaves.push(leaf);
            });
        }
        let samples = profile.samples().map(|(thread, stack, weight)| {
            let thread = *threads.entry(thread).or_insert_with(|| self.thread(profile.thread(thread), new));
            (thread, stacks[stack.index()], weight.samples)
        });
        samples.collect()
    }

    fn frame(
        &mut self,
        profile: &Profile,
        id: FrameId,
        functions: &mut HashMap<FunctionId, u32>,
        new: &mut Definitions,
    ) -> u32 {
        let (frame, function) = (profile.frame(id), profile.function_of(id));
        let function = *functions.entry(frame.function).or_insert_with(|| {
            let digest = self.digest(function);
            number(&mut self.functions, digest, |_| new.functions.push(function.clone().into()))
        });
        let digest = self.digest(&(function, &frame.file, frame.line));
        number(&mut self.frames, digest, |_| new.frames.push((function, frame.file.clone(), frame.line)))
    }

    fn thread(&mut self, thread: &Thread, new: &mut Definitions) -> u32 {
        let digest = self.digest(thread);
        number(&mut self.threads, digest, |_| new.threads.push(thread.clone().into()))
    }

    pub(crate) fn mark(&self) -> Mark {
        Mark([self.functions.len(), self.frames.len(), self.threads.len(), self.stacks.len()])
    }

    /// Forgets what could not be written.
    pub(crate) fn go_back_to(&mut self, Mark([functions, frames, threads, stacks]): Mark) {
        for (numbers, len) in
            [(&mut self.functions, functions), (&mut self.frames, frames), (&mut self.threads, threads)]
        {
            numbers.retain(|_, number| (*number as usize) < len);
        }
        self.stacks.retain(|_, number| (*number as usize) < stacks);
    }
}
