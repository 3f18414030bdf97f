//! Generated code, in which nearly every sample has 40 functions of its own: as files of each kind, and as history.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use profiler_history::Importer;
use profiler_report::format::{folded, pprof};
use profiler_report::{Profile, StackId};
use profiler_tests::Interpreter;
use profiler_tests::simulated::{Program, SECOND, now_s};
use serde_json::json;

use crate::commands::{self, Input, Server};
use crate::meter::{heading, row};
use crate::services::open;

/// How many samples each window of history has, as at 997 Hz.
const WINDOW_SAMPLES: u64 = 4985;

fn create(path: &str, write: impl FnOnce(&mut BufWriter<File>) -> std::io::Result<()>) {
    let mut out = BufWriter::new(File::create(path).unwrap());
    write(&mut out).and_then(|()| out.flush()).unwrap();
}

/// As GraalPy's sampler would.
fn write_tree(out: &mut impl Write, profile: &Profile) -> std::io::Result<()> {
    let (mut hits, mut callees) = (vec![0; profile.stack_count()], vec![Vec::new(); profile.stack_count()]);
    profile.samples().for_each(|(_, stack, weight)| hits[stack.index()] += weight.samples);
    profile.stacks().for_each(|(stack, caller, frame)| callees[caller.index()].push((stack, frame)));
    write!(out, r#"{{"contexts":[{{"profile":[{{"thread":"main","samples":["#)?;
    let mut path = vec![callees[StackId::EMPTY.index()].iter().enumerate()];
    while let Some(siblings) = path.last_mut() {
        let Some((index, (stack, frame))) = siblings.next() else {
            path.pop();
            write!(out, "]}}")?;
            continue;
        };
        let (comma, name) = (if index == 0 { "" } else { "," }, json!(profile.function_of(*frame).name));
        write!(out, r#"{comma}{{"root_name":{name},"self_hit_count":{},"children":["#, hits[stack.index()])?;
        path.push(callees[stack.index()].iter().enumerate());
    }
    write!(out, "]}}]}}")
}

fn write_history(folder: &str, profile: &Profile) {
    let (mut history, windows) =
        (Importer::from(open(folder)), profile.total().samples.div_ceil(WINDOW_SAMPLES) as i64);
    let (first, last) = (profile.coverage.start_unix_ns, profile.coverage.end_unix_ns);
    let (mut steps, start_s) = (profile.timeline().steps, now_s() / 5 * 5 - 5 * windows);
    steps.retain(|step| (first..last).contains(&step.start_unix_ns));
    for (steps, index) in steps.chunks(steps.len().div_ceil(windows as usize)).zip(0..) {
        let mut window = profile.during(steps[0].start_unix_ns..steps[steps.len() - 1].end_unix_ns);
        window.coverage.start_unix_ns = (start_s + 5 * index) * SECOND;
        window.coverage.end_unix_ns = window.coverage.start_unix_ns + 5 * SECOND;
        history.import(&window, 0).and_then(|()| history.tidy(0)).unwrap();
    }
    history.close().unwrap();
    (0..100).for_each(|_| history.tidy(0).unwrap());
}

fn write(stems: &[(u64, String)]) {
    let mut command = Interpreter::debian().run("generated_code.py", &[]);
    command.splice(..0, ["sh", "-c", r#"timeout 2 "$@" || true"#, "sh"].map(String::from));
    let [first, second] = [(); 2].map(|()| Program::record(&command));
    for (samples, stem) in stems {
        let profile = first.generated(*samples);
        create(&format!("{stem}.folded"), |out| folded::write(out, &profile, true, usize::MAX));
        create(&format!("{stem}.json"), |out| write_tree(out, &profile));
        create(&format!("{stem}-again.pb.gz"), |out| pprof::write(out, &second.generated(*samples)));
        write_history(&format!("{stem}-history"), &profile);
        create(&format!("{stem}.pb.gz"), |out| pprof::write(out, &profile));
    }
}

pub(crate) fn run(folder: &str, samples: u64) {
    let stems = [samples, 10 * samples].map(|samples| (samples, format!("{folder}/generated-{samples}")));
    let missing: Vec<_> =
        stems.iter().filter(|(_, stem)| !Path::new(&format!("{stem}.pb.gz")).exists()).cloned().collect();
    if !missing.is_empty() {
        write(&missing);
    }
    let columns = stems.each_ref().map(|(samples, _)| format!("{samples} samples"));
    let files = |ending: &str| {
        stems
            .each_ref()
            .map(|(_, stem)| Input::Files([format!("{stem}{ending}"), format!("{stem}-again.pb.gz")]))
    };
    heading("Generated code, in a file", &columns);
    commands::of_any_input(&files(".pb.gz"), "<genexpr>");
    row("query of folded text", &files(".folded"), |file| file.query(""));
    row("query of GraalPy's JSON", &files(".json"), |file| file.query(""));

    heading("Generated code, in history", &columns);
    let servers = stems.each_ref().map(|(_, stem)| {
        let view = open(&format!("{stem}-history")).view();
        (
            Server::on(&format!("{stem}-history")),
            view.start_unix_ns().unwrap() / SECOND..view.end_unix_ns().unwrap() / SECOND,
        )
    });
    let spans = servers.each_ref().map(|(server, span)| Input::History(&server.daemon, span.clone()));
    for options in ["--by=function", "--by=process", "--tree"] {
        row(&format!("history {options}"), &spans, |span| span.query(options));
    }
    commands::of_history(&spans, "python3");
}
