//! The JSON of GraalVM's `--cpusampler`: a tree of calls for each thread.

use profiler_proto::v1::{Coverage, Function, Kind, Thread, Unit};
use serde::Deserialize;

use super::budget::Budget;
use crate::profile::{Corrupt, Frame, Profile, StackId, ThreadId, Weight};

/// Twice the sampler's own default limit.
const MAX_DEPTH: usize = 20_000;
const MISSED: &str =
    "the time in which a thread slept or ran a long builtin, which GraalPy's sampler passes over";
const STACK_BYTES: usize = 256 << 20;
/// The most memory that one of the JSON's objects takes.
const OBJECT_BYTES: usize = 512;

#[derive(Deserialize)]
struct File {
    contexts: Vec<Context>,
}

#[derive(Deserialize)]
struct Context {
    profile: Vec<Tree>,
}

#[derive(Deserialize)]
struct Tree {
    thread: String,
    samples: Vec<Node>,
}

#[derive(Deserialize)]
struct Node {
    root_name: Option<String>,
    source_section: Option<Section>,
    self_hit_count: u64,
    /// A vector would keep room for four.
    children: Box<[Node]>,
}

#[derive(Default, Deserialize)]
struct Section {
    path: Option<String>,
    source_name: Option<String>,
    start_line: Option<u32>,
}

pub(crate) fn begins(text: &str) -> bool {
    text.trim_start().strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with('"'))
}

/// Each call nests an object and a list.
fn nesting(text: &str) -> usize {
    let (mut depth, mut deepest, mut is_quoted, mut bytes) = (0usize, 0, false, text.bytes());
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => drop(bytes.next()),
            b'"' => is_quoted = !is_quoted,
            b'{' | b'[' if !is_quoted => (depth, deepest) = (depth + 1, deepest.max(depth + 1)),
            b'}' | b']' if !is_quoted => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    deepest
}

pub(crate) fn read(text: &str, budget: &Budget) -> Result<Profile, Corrupt> {
    // This bounds the tree of calls too, which has an object for each node.
    budget.spend(OBJECT_BYTES * text.matches('{').count())?;
    if nesting(text) > 2 * MAX_DEPTH + 6 {
        return Err(Corrupt(format!("it has a stack of more than {MAX_DEPTH} frames")));
    }
    std::thread::scope(|scope| {
        let reader =
            std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, || convert(text));
        reader.map_err(|error| Corrupt(error.to_string()))?.join().expect("reading does not panic")
    })
}

fn convert(text: &str) -> Result<Profile, Corrupt> {
    let mut json = serde_json::Deserializer::from_str(text);
    json.disable_recursion_limit();
    let file = File::deserialize(&mut json).and_then(|file| json.end().map(|()| file));
    let file = file
        .map_err(|error| Corrupt(format!("it is JSON, but not that of GraalPy's --cpusampler ({error})")))?;
    // Its hits fall short of the ticks of its timer, so they stand for no known time.
    let mut profile = Profile::covering(Coverage {
        unit: Unit::Samples.into(),
        missing: vec![MISSED.into()],
        ..Coverage::default()
    });
    for (tree, tid) in file.contexts.iter().flat_map(|context| &context.profile).zip(1..) {
        // `Thread[NAME,PRIORITY,GROUP]`
        let name = tree
            .thread
            .strip_prefix("Thread[")
            .and_then(|rest| rest.rsplitn(3, ',').nth(2))
            .unwrap_or(&tree.thread);
        let (process_name, comm) = ("graalpy".into(), "graalpy".into());
        let thread =
            profile.add_thread(Thread { tid, name: name.into(), process_name, comm, ..Thread::default() });
        add(&mut profile, thread, StackId::EMPTY, &tree.samples);
    }
    Ok(profile)
}

fn add(profile: &mut Profile, thread: ThreadId, caller: StackId, nodes: &[Node]) {
    for node in nodes {
        let function = profile.add_function(function(node));
        let frame = profile.add_frame(Frame { function, file: String::new(), line: 0 });
        let stack = profile.add_call(caller, frame);
        if let samples @ 1.. = node.self_hit_count {
            profile.add_samples(thread, stack, Weight { samples, ns: samples });
        }
        add(profile, thread, stack, &node.children);
    }
}

fn function(node: &Node) -> Function {
    const HANDLER: &str = "TopLevelExceptionHandler";
    let (name, section) = (node.root_name.as_deref().unwrap_or("[unnamed]"), node.source_section.as_ref());
    let file =
        section.and_then(|section| section.path.clone().or(section.source_name.clone())).unwrap_or_default();
    let plumbing = name.starts_with(HANDLER);
    Function {
        name: if plumbing { HANDLER } else { name }.into(),
        module: file.rsplit('/').next().unwrap_or_default().trim_end_matches(".py").into(),
        line: section.and_then(|section| section.start_line).unwrap_or(0),
        file,
        kind: Kind::Python.into(),
        plumbing,
    }
}

#[cfg(test)]
mod tests {
    use profiler_proto::v1::{GroupBy, SortBy};
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    fn read(text: &str) -> Result<Profile, Corrupt> {
        super::read(text, &Budget::for_file_of(text.len()))
    }

    /// One chain of calls, each with its own hits.
    fn json(calls: &[(String, u64)]) -> String {
        let open = r#"{"children":["#.repeat(calls.len());
        let close = calls.iter().rev().map(|(name, hits)| {
            format!(
                r#"],"root_name":{},"self_hit_count":{hits},"source_section":{{"path":"/a/m.py"}}}}"#,
                serde_json::json!(name)
            )
        });
        let close: String = close.collect();
        format!(
            r#"{{"contexts":[{{"period":10,"profile":[{{"thread":"Thread[a,b,5,main]","samples":[{open}{close}]}}]}}]}}"#
        )
    }

    #[test]
    fn reads_the_deepest_stack_and_refuses_a_deeper() {
        let deep = |depth| crate::input::read(json(&vec![("f".into(), 1); depth]).as_bytes(), None);
        let profile = deep(MAX_DEPTH).unwrap();
        assert_eq!((profile.total().ns, &*profile.threads().next().unwrap().name), (20_000, "a,b"));
        assert!(deep(MAX_DEPTH + 1).unwrap_err().to_string().contains("20000 frames"));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_function_counts_once_in_each_sample(calls in prop::collection::vec((r#"[f\[{"\\]"#, 0..9u64), 1..30), cut in 1..200usize) {
            let text = json(&calls);
            for row in crate::table(&read(&text).unwrap(), GroupBy::Function, SortBy::Self_).rows {
                let below = calls.iter().skip_while(|(name, _)| *name != row.name);
                prop_assert_eq!(row.cumul_samples, below.map(|(_, hits)| hits).sum::<u64>());
            }
            prop_assert!(read(&text[..text.len().saturating_sub(cut)]).is_err());
        }
    }
}
