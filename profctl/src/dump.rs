//! `profctl dump`: a moment's recording of wall time, of which each thread's commonest stack is shown.

use std::collections::BTreeMap;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Args;
use profiler_proto::v1::record_request::Target;
use profiler_proto::v1::{Mode, RecordRequest};
use profiler_report::format::json::kind_name;
use profiler_report::text::{place, printable};
use profiler_report::{Profile, StackId, Task, Thread, label};
use serde_json::json;

use crate::client::Server;
use crate::grouping::Frames;
use crate::output::Format;
use crate::private::connect_or_start;
use crate::record;

/// Long enough for a running thread to meet the timer.
const MOMENT_NS: u64 = 50_000_000;

#[derive(Args)]
pub(crate) struct Arguments {
    #[arg(short, long)]
    pid: u32,
    /// Which frames to show
    #[arg(long, value_enum, default_value_t)]
    frames: Frames,
    #[arg(short, long, value_parser = Format::among(&[Format::Table, Format::Json]), default_value = "table")]
    format: Format,
}

pub(crate) async fn run(server: Option<Server>, arguments: Arguments) -> Result<ExitCode> {
    let (private, mut client) = connect_or_start(server, false).await?;
    let request = RecordRequest {
        frequency_hz: 0,
        duration_ns: MOMENT_NS,
        target: Some(Target::Pid(arguments.pid)),
        mode: Mode::Wall.into(),
    };
    let (_, events) = record::start(&mut client, request).await?;
    let profile = record::receive(events).await?.view(arguments.frames.into());
    if private.is_some() {
        record::note_problems(&mut client).await;
    }
    // It may be a thread's id.
    let pid = profile
        .threads()
        .find(|thread| thread.tid == arguments.pid)
        .map_or(arguments.pid, |thread| thread.pid);
    let threads = commonest(&profile, pid);
    ensure!(
        !threads.is_empty(),
        "process {pid} has no thread to show: it has exited, or is one of the kernel's"
    );
    if threads.iter().filter(|(thread, _)| holds_gil(thread)).count() > 1 {
        eprintln!(
            "Note: each thread is shown where it most was during 50 ms, in which several held the GIL."
        );
    }
    let process = &threads.first().context("no thread")?.0.process_name;
    crate::print(|out| {
        if arguments.format == Format::Json {
            let threads: Vec<_> =
                threads.iter().map(|(thread, stack)| as_json(&profile, thread, *stack)).collect();
            return writeln!(out, "{}", json!({"pid": pid, "name": process, "threads": threads}));
        }
        writeln!(out, "Process {pid}: {}", printable(process))?;
        threads.iter().try_for_each(|(thread, stack)| write_thread(out, &profile, thread, *stack))
    })?;
    Ok(ExitCode::SUCCESS)
}

/// By thread id. A whole stack is better than one that is not.
fn commonest(profile: &Profile, pid: u32) -> Vec<(&Thread, StackId)> {
    let mut samples: Vec<_> =
        profile.samples().map(|(thread, stack, weight)| (profile.thread(thread), stack, weight.ns)).collect();
    samples.retain(|(thread, ..)| thread.pid == pid);
    let is_whole = |stack| {
        profile
            .leaf_to_root(stack)
            .all(|frame| profile.function_of(frame).kind() != profiler_report::Kind::Marker)
    };
    samples.sort_by_cached_key(|(_, stack, ns)| (is_whole(*stack), *ns));
    let by_id: BTreeMap<_, _> =
        samples.into_iter().map(|(thread, stack, _)| (thread.tid, (thread, stack))).collect();
    by_id.into_values().collect()
}

fn state(thread: &Thread) -> &str {
    thread.labels.get(label::STATE).map_or("", |state| state)
}

fn holds_gil(thread: &Thread) -> bool {
    thread.labels.contains_key(label::GIL_WAITERS)
}

fn as_json(profile: &Profile, thread: &Thread, stack: StackId) -> serde_json::Value {
    let frames = profile.leaf_to_root(stack).map(|id| {
        let (frame, function) = (profile.frame(id), profile.function_of(id));
        let (file, line) = (Some(profile.file_of(frame)).filter(|file| !file.is_empty()), Some(frame.line).filter(|line| *line != 0));
        json!({"name": function.name, "module": function.module, "file": file, "line": line, "kind": kind_name(function.kind())})
    });
    let tasks = Task::chain_of(thread)
        .into_iter()
        .map(|task| json!({"name": task.name, "coroutine": task.coroutine}));
    json!({
        "tid": thread.tid, "name": thread.name, "state": state(thread), "holds_gil": holds_gil(thread),
        "tasks": tasks.collect::<Vec<_>>(), "frames": frames.collect::<Vec<_>>(),
    })
}

fn write_thread(
    out: &mut dyn std::io::Write,
    profile: &Profile,
    thread: &Thread,
    stack: StackId,
) -> std::io::Result<()> {
    let gil = if holds_gil(thread) && state(thread) != profiler_report::State::WithGil.name() {
        ", holding the GIL"
    } else {
        ""
    };
    writeln!(out, "\nThread {} {}: {}{gil}", thread.tid, printable(&thread.name), printable(state(thread)))?;
    for (task, index) in Task::chain_of(thread).iter().zip(0..) {
        let how = if index == 0 { "in task" } else { "awaited by" };
        writeln!(out, "  {how} {}", printable(format!("{} {}", task.name, task.coroutine).trim_end()))?;
    }
    let frames: Vec<_> = profile.leaf_to_root(stack).collect();
    for run in frames.chunk_by(|a, b| a == b) {
        let (frame, function) = (profile.frame(run[0]), profile.function_of(run[0]));
        let whereabouts = match (profile.file_of(frame), &*function.module) {
            ("", "") => String::new(),
            ("", module) => format!(" ({module})"),
            (file, _) => format!(" ({})", place(file, frame.line)),
        };
        let times = if run.len() > 1 { format!(" × {}", run.len()) } else { String::new() };
        writeln!(out, "    {}{times}", printable(&format!("{}{whereabouts}", function.name)))?;
    }
    Ok(())
}
