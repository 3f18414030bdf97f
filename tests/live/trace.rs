//! `profctl trace`.

use std::io::{BufRead, BufReader, Read};
use std::process::Stdio;

use profiler_tests::{Background, Built, Interpreter, WITH_DWARF, profctl, stdout};

fn trace(built: &Built) -> String {
    let command = built.python().command_line(&["-c", "import traced\ndef main(): traced.bar(1)\nmain()"]);
    stdout(profctl().args(["trace", "--match=traced.*", "--"]).args(command))
}

#[track_caller]
fn assert_in_order(trace: &str, events: &[&str]) {
    let mut lines = trace.lines();
    for event in events {
        assert!(lines.any(|line| line == format!("[trace] {event}")), "no {event} in its place in\n{trace}");
    }
    assert!(!trace.contains("gap"), "{trace}");
}

const RUNTIME_CALLS: [&str; 5] = [
    "<string>:2:main:Call(bar)",
    "traced:9:bar:CallC(PyObject_GetAttr)",
    "traced:10:bar:Call(foo)",
    "traced:2:foo:CallC(PyList_New)",
    "traced:4:foo:CallC(PyList_Append)",
];

#[test]
fn an_unmodified_mypyc_module_shows_its_calls_into_the_runtime() {
    let trace = trace(&Built::new(WITH_DWARF, "wheels", "traced.py", &["-m", "mypyc"]));
    assert_in_order(&trace, &RUNTIME_CALLS);
}

#[test]
fn built_with_the_helper_it_shows_every_operation() {
    let helper = xtask::workspace().join("tools/mypyc_trace.py");
    let trace = trace(&Built::new(WITH_DWARF, "wheels", "traced.py", &[helper.to_str().unwrap()]));
    let [main, _, call, new, append] = RUNTIME_CALLS;
    assert_in_order(
        &trace,
        &[main, "traced:9:bar:CallC(CPyObject_GetAttr)", call, new, "traced:3:foo:ComparisonOp", append],
    );
    assert_eq!(trace.matches("Call(foo)").count(), 1, "{trace}");
}

#[test]
fn it_has_no_note_on_functions_that_do_not_match() {
    let built = Built::new(WITH_DWARF, "wheels", "traced.py", &["-m", "mypyc"]);
    built.strip("--strip-debug");
    let command = built.python().command_line(&["-c", "import traced\ndef begin(): traced.bar(1)\nbegin()"]);
    let trace = |glob| stdout(profctl().args(["trace", "--match", glob, "--"]).args(&command));
    assert_in_order(&trace("begin"), &["<string>:3:<module>:Call(begin)"]);
    let matched = trace("foo");
    let notes: Vec<_> = matched.lines().filter(|line| line.contains("may be missing")).collect();
    assert!(matches!(notes[..], [note] if note.contains("calls of foo may")), "{matched}");
}

#[test]
fn an_event_can_have_its_time_and_its_thread() {
    let code = "import datetime, os, threading\ndef f(): pass\n\
        def run():\n now = lambda: datetime.datetime.now().strftime('%T.%f')\n before = now(); f(); after = now()\n \
        os.write(2, f'{before} {after} {os.getpid()}/{threading.get_native_id()}\\n'.encode())\n\
        threading.Thread(target=run).start()";
    let mut trace = profctl();
    trace
        .args(["trace", "--timestamps", "--match=f", "--"])
        .args(Interpreter::debian().command_line(&["-c", code]));
    let output = trace.output().unwrap();
    let [trace, notes] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    let words = |line: Option<&str>| Vec::from_iter(line.unwrap_or_default().split(' ').map(String::from));
    let truth = words(notes.lines().find(|line| line.starts_with(|c: char| c.is_ascii_digit())));
    let event = words(trace.lines().find(|line| line.ends_with(":run:Call(f)")));
    let ([before, after, thread], [_, time, traced, _]) = (&truth[..], &event[..]) else {
        panic!("{trace}{notes}")
    };
    // Unless midnight lies between.
    assert!((before..=after).contains(&time) || after < before, "{trace}{notes}");
    assert_eq!(traced, thread);
}

#[test]
fn events_that_a_slow_reader_misses_leave_a_gap_of_their_number() {
    let code = "import sys\ndef f(): pass\nfor _ in range(1_200_000): f()\nprint(file=sys.stderr)";
    let mut command = profctl();
    command
        .args(["trace", "--match=f", "--uprobes", "--"])
        .args(Interpreter::conda("3.13").command_line(&["-c", code]));
    let mut trace = Background::spawn(command.stdout(Stdio::piped()).stderr(Stdio::piped()));
    BufReader::new(trace.0.stderr.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    let mut text = String::new();
    trace.0.stdout.take().unwrap().read_to_string(&mut text).unwrap();
    let gaps = text
        .lines()
        .filter_map(|line| line.strip_prefix("[trace] --- gap: ")?.split(' ').next()?.parse::<usize>().ok());
    let (shown, lost) = (text.matches("<string>:3:<module>:Call(f)\n").count(), gaps.sum::<usize>());
    assert!(lost > 0 && shown + lost == 1_200_000, "{shown} shown, {lost} lost");
}
