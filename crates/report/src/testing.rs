//! Profiles for tests, as plain lists of stacks.

use profiler_proto::v1::{Coverage, Function, Kind, Thread};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::profile::{Frame, Profile, StackId, Weight};
use crate::symbols::PackedFunction;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct FlatSample {
    pub(crate) thread: Thread,
    /// Function, file and line, root first.
    pub(crate) stack: Vec<(Function, String, u32)>,
    pub(crate) weight: Weight,
}

pub(crate) fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(97), failure_persistence: None, ..ProptestConfig::default() }
}

fn thread(pid: u32, tid: u32) -> Thread {
    let labels = (pid > 1).then(|| ("unit".into(), format!("u{tid}.service"))).into_iter().collect();
    Thread {
        pid,
        tid,
        process_name: format!("p{}", pid % 2),
        name: format!("t{tid}"),
        comm: "p".into(),
        labels,
        start_unix_ns: 3 + 2 * i64::from(tid),
        end_unix_ns: 5 + 2 * i64::from(tid),
    }
}

/// Few distinct values, so that stacks recurse and keys collide.
pub(crate) fn any_samples() -> impl Strategy<Value = Vec<FlatSample>> {
    let kinds = select(&[Kind::Python, Kind::Python, Kind::Native, Kind::Kernel, Kind::Marker][..]);
    let function = (
        select(&["f", "g;\n", "é𠀀"][..]),
        select(&["m", "n"][..]),
        select(&["", "a.py"][..]),
        0..2u32,
        kinds,
    )
        .prop_map(|(name, module, file, line, kind)| Function {
            name: name.into(),
            module: module.into(),
            file: file.into(),
            line,
            kind: kind.into(),
            plumbing: kind == Kind::Native && module == "n",
        });
    vec(function, 1..6).prop_flat_map(|functions| {
        let frame = (select(functions), select(&["", "", "b.h"][..]).prop_map(String::from), 0..3u32);
        let sample = (1..4u32, 1..3u32, vec(frame, 0..10), 1..9u64, 1..3u64).prop_map(
            |(pid, tid, stack, samples, ms)| FlatSample {
                thread: thread(pid, tid),
                stack,
                weight: Weight { samples, ns: samples * ms * 1_000_000 },
            },
        );
        vec(sample, 0..20)
    })
}

pub(crate) fn build(samples: &[FlatSample]) -> Profile {
    let coverage = Coverage { start_unix_ns: 5, end_unix_ns: 9, period_ns: 1_000_000, ..Coverage::default() };
    let mut profile = Profile::covering(coverage);
    for sample in samples {
        let mut stack = StackId::EMPTY;
        for (function, file, line) in sample.stack.iter().cloned() {
            let function = profile.add_function(function);
            let frame = profile.add_frame(Frame { function, file, line });
            stack = profile.add_call(stack, frame);
        }
        let thread = profile.add_thread(sample.thread.clone());
        profile.add_samples(thread, stack, sample.weight);
    }
    profile
}

pub(crate) fn flatten(profile: &Profile) -> Vec<FlatSample> {
    let describe =
        |id| (profile.function_of(id).into(), profile.frame(id).file.into(), profile.frame(id).line);
    let flat = profile.samples().map(|(thread, stack, weight)| {
        let mut stack: Vec<_> = profile.leaf_to_root(stack).map(describe).collect();
        stack.reverse();
        FlatSample { thread: profile.thread(thread).clone(), stack, weight }
    });
    flat.collect()
}

pub(crate) fn rewritten(profile: &Profile, function: impl Fn(&Function) -> Function) -> Profile {
    profile.clone().with_functions(|new, old| {
        let function = function(&old.unpack(&new.texts).into());
        PackedFunction::of((&function).into(), |text| new.add_text(text))
    })
}

/// From a pid, Python functions' names between spaces, and a count of 1 ms samples.
pub(crate) fn profile_of(stacks: &[(u32, &str, u64)]) -> Profile {
    let frame = |name: &str| {
        let (name, module, file) = (name.into(), "app".into(), "app.py".into());
        (
            Function { name, module, file, line: 1, kind: Kind::Python.into(), plumbing: false },
            String::new(),
            2,
        )
    };
    let samples = stacks.iter().map(|&(pid, names, samples)| FlatSample {
        thread: thread(pid, pid),
        stack: names.split(' ').filter(|name| !name.is_empty()).map(frame).collect(),
        weight: Weight { samples, ns: samples * 1_000_000 },
    });
    build(&samples.collect::<Vec<_>>())
}
