//! Python stacks, alone and merged with native ones.

use profiler_tests::{Interpreter, Scratch, Source, assert_in, record, record_at, workload};

use crate::native::depth;

#[test]
fn a_stack_5000_deep_is_whole() {
    for python in Interpreter::versions() {
        let stacks = record(&python.run("deep.py", &["5000", "1.5"])).folded(&["--frames=all"]);
        let is_whole = |stack: &[String]| {
            stack[0] == "_start" && stack.contains(&"<module>".into()) && depth(stack) == 5000
        };
        stacks.assert_nearly_all("bottom", 1000, is_whole);
    }
}

#[test]
fn a_stack_past_the_limit_is_marked() {
    for python in Interpreter::versions() {
        let stacks = record_at(499, &python.run("deep.py", &["20000", "0.5"])).folded(&["--frames=managed"]);
        stacks.assert_nearly_all("bottom", 100, |stack| stack[0] == "[truncated]" && depth(stack) == 8191);
    }
}

#[test]
fn tiny_alternating_calls_give_no_impossible_stack() {
    let possible = ["a1 a2 ", "b1 b2 ", "c1 c_generator c2 ", "d1 D.__init__ d2 ", "e1 e_key e2 "];
    let ours: Vec<&str> =
        possible.iter().flat_map(|path| path.split_whitespace()).chain(["alternate"]).collect();
    for python in Interpreter::versions() {
        let recorded = record_at(4999, &python.run("alternate.py", &["2.5"]));
        let stacks = recorded.folded(&["--frames=managed"]);
        let is_ours = |stack: &[String]| stack.iter().any(|frame| ours.contains(&frame.as_str()));
        for (stack, _) in stacks.0.iter().filter(|(stack, _)| is_ours(stack)) {
            let path = stack.join(" ") + " ";
            let called = path.strip_prefix("<module> alternate ");
            assert!(
                called.is_some_and(|path| possible.iter().any(|whole| whole.starts_with(path))),
                "{path}"
            );
        }
        assert!(stacks.count(is_ours) >= 10_000);
        let table = recorded.table(&[]);
        assert!(ours.iter().all(|function| table.row(function).cumul > 0));
        assert_in("the incomplete share", table.percent(table.incomplete), ..2.0);
    }
}

#[test]
fn python_c_python_and_the_kernel_are_one_stack() {
    let scratch = Scratch::default();
    let library = scratch.compile("relay.c", "librelay.so", &["-shared", "-fPIC"]);
    let landmarks = ["<module>", "caller", "relay_outer", "relay_inner", "callback", "vfs_read_[k]"];
    for python in Interpreter::builds(&scratch) {
        let stacks = record(&python.run("callback.py", &[&library, "0.7"])).folded(&[]);
        stacks.assert_nearly_all("get_random_bytes_user_[k]", 300, |stack| {
            let kernel = stack.iter().position(|frame| frame.ends_with("_[k]")).unwrap();
            stack.iter().filter(|frame| landmarks.contains(&frame.as_str())).eq(landmarks)
                && stack[kernel..].iter().all(|frame| frame.ends_with("_[k]"))
                && stack[kernel - 1].contains("read")
                && !stack.iter().any(|frame| frame.starts_with('[') || frame.starts_with("_PyEval"))
        });
    }
}

#[test]
fn frames_have_their_module_file_and_current_line() {
    let source = std::fs::read_to_string(workload("split.py")).unwrap();
    let line_of = |text: &str| Some(source.lines().position(|line| line.contains(text)).unwrap() as u32 + 1);
    for python in Interpreter::versions() {
        let recorded = record(&python.run("split.py", &["3"]));
        let (functions, lines) = (recorded.table(&[]), recorded.table(&["--by=line", "--sort=cumul"]));
        let sixty = functions.row("sixty");
        assert_eq!((sixty.module.as_deref(), sixty.kind.as_deref()), (Some("split"), Some("python")));
        assert_eq!((sixty.file.clone(), sixty.line), (Some(workload("split.py")), line_of("def sixty")));
        assert_eq!(lines.row("sixty").line, line_of("spin(0.06)"));
        assert_eq!(lines.row("<module>").line, line_of("+= function()"));
    }
}
