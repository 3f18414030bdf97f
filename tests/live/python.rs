//! Python stacks, alone and merged with native ones.

use std::process::Command;

use profiler_tests::{
    Background, Daemon, Interpreter, Scratch, Source, assert_in, in_pairs, record_prepared,
    record_prepared_at, stdout, wait_until,
};
use xtask::tools::{UNSUPPORTED_PYTHON, python_home, python_packages};

use crate::native::depth;

#[test]
fn a_stack_5000_deep_is_whole() {
    in_pairs(Interpreter::versions(), |python| {
        // Up to 3.10 each level also takes several native frames, and all of them must fit.
        let levels = if python.minor() <= 10 { 1000 } else { 5000 };
        let stacks =
            record_prepared(&python.run("deep.py", &[&levels.to_string(), "1"])).folded(&["--frames=all"]);
        let is_whole = |stack: &[String]| {
            stack[0] == "_start" && stack.contains(&"<module>".into()) && depth(stack) == levels
        };
        stacks.assert_nearly_all("bottom", 700, is_whole);
    });
}

fn pass_the_limit(versions: Vec<Interpreter>) {
    for python in versions {
        let stacks =
            record_prepared_at(499, &python.run("deep.py", &["10000", "0.5"])).folded(&["--frames=managed"]);
        stacks.assert_nearly_all("bottom", 100, |stack| stack[0] == "[truncated]" && depth(stack) == 8191);
    }
}

#[test]
fn a_stack_past_the_limit_is_marked() {
    pass_the_limit(Interpreter::some_versions());
}

#[test]
#[ignore = "slow"]
fn a_stack_past_the_limit_is_marked_on_every_version() {
    pass_the_limit(Interpreter::versions());
}

#[test]
fn tiny_alternating_calls_give_no_impossible_stack() {
    in_pairs(Interpreter::versions(), |python| {
        let constructor = if python.minor() <= 10 { "d1 __init__ d2 " } else { "d1 D.__init__ d2 " };
        let possible = [
            "a1 a2 ",
            "b1 b2 ",
            "c1 c_generator c2 ",
            "c1 sum c_generator c2 ",
            constructor,
            "e1 sorted e_key e2 ",
        ];
        let ours: Vec<&str> =
            possible.iter().flat_map(|path| path.split_whitespace()).chain(["alternate"]).collect();
        let recorded = record_prepared_at(4999, &python.run("alternate.py", &["2.5"]));
        let stacks = recorded.folded(&["--frames=managed"]);
        let is_ours = |stack: &[String]| {
            stack.iter().any(|frame| {
                !["__init__", "sum", "sorted"].contains(&&**frame) && ours.contains(&frame.as_str())
            })
        };
        for (stack, _) in stacks.0.iter().filter(|(stack, _)| is_ours(stack)) {
            let path = stack.join(" ").replace(" [garbage collector]", "") + " ";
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
    });
}

#[test]
fn python_c_python_and_the_kernel_are_one_stack() {
    let scratch = Scratch::default();
    let library = scratch.compile("relay.c", "librelay.so", &["-shared", "-fPIC"]);
    let landmarks = ["<module>", "caller", "relay_outer", "relay_inner", "callback", "vfs_read_[k]"];
    in_pairs(Interpreter::builds(&scratch), |python| {
        let stacks = record_prepared(&python.run("callback.py", &[&library, "0.7"])).folded(&[]);
        stacks.assert_nearly_all("get_random_bytes_user_[k]", 300, |stack| {
            let kernel = stack.iter().position(|frame| frame.ends_with("_[k]")).unwrap();
            stack.iter().filter(|frame| landmarks.contains(&frame.as_str())).eq(landmarks)
                && stack[kernel..].iter().all(|frame| frame.ends_with("_[k]"))
                && stack[kernel - 1].contains("read")
                && !stack.iter().any(|frame| frame.starts_with('[') || frame.starts_with("_PyEval"))
        });
    });
}

#[test]
fn threads_keep_their_frames_without_the_gil() {
    in_pairs(Interpreter::versions(), |python| {
        let recorded = record_prepared_at(4999, &python.run("unlocked.py", &[]));
        let table = recorded.table(&[]);
        for function in ["hashing", "holding"] {
            recorded.steal.assert_seconds(
                function,
                table.seconds(table.row(function).cumul),
                recorded.truth(function),
                0.97..1.03,
            );
        }
        let is_hashing = |stack: &[String]| stack.ends_with(&["hashing", "pbkdf2_hmac"].map(String::from));
        let in_library = recorded.folded(&["--frames=managed", "--focus=PKCS5_PBKDF2_HMAC"]);
        assert!(in_library.count(is_hashing) > 1250 && in_library.count(|stack| !is_hashing(stack)) < 5);
    });
}

#[test]
fn generators_coroutines_and_greenlets_show_what_is_running() {
    in_pairs(Interpreter::versions(), |python| {
        let greenlet = python_packages(&format!("greenlet-{}", python.version));
        let recorded =
            record_prepared_at(4999, &python.with("PYTHONPATH", greenlet).run("switching.py", &[]));
        let stacks = recorded.folded(&["--frames=managed"]);
        let assert_time = |name: &str, test: &dyn Fn(&str) -> bool| {
            let seconds = stacks.count(|stack| test(&stack.join(" "))) as f64 / 4999.0;
            recorded.steal.assert_seconds(name, seconds, recorded.truth(name), 0.95..1.05);
        };
        for which in ["first", "second"] {
            let [consumer, task, green] =
                ["consumer", "task", "greenlet"].map(|kind| format!("{which}_{kind}"));
            let generator = format!("<module> {consumer} next outer_generator inner_generator burn");
            assert_time(&consumer, &|stack| stack == generator);
            let coroutine = format!("_run Context.run {task} awaited burn");
            assert_time(&task, &|stack| stack.starts_with("<module> run ") && stack.ends_with(&coroutine));
            assert_time(&green, &|stack| stack == format!("{green} green_work burn"));
        }
    });
}

#[test]
fn under_the_jit_the_running_line_is_left_out() {
    let python = Interpreter::conda("3.14").with("PYTHON_JIT", "1");
    let table =
        record_prepared(&python.run("recursion.py", &["1", "0.9"])).table(&["--by=line", "--frames=managed"]);
    assert_eq!((table.rows[0].name.as_str(), table.rows[0].line), ("flat", None));
}

fn assert_native_only(python: &Interpreter, cause: &str) {
    let command = python.run("deep.py", &["1", "600"]);
    let target = Background::spawn(Command::new(&command[0]).args(&command[1..]));
    let daemon = Daemon::on(&target.pid(), &["--frequency=499"]);
    wait_until("there are samples", || daemon.table(&[]).samples > 50);
    let table = daemon.table(&[]);
    assert!(table.rows.iter().all(|row| row.kind.as_deref() != Some("python")));
    assert!(table.row("_PyEval_EvalFrameDefault").cumul > 40);
    let status = stdout(daemon.profctl().arg("status"));
    assert!(status.contains(&format!("{cause}, so it shows native stacks only")), "{status}");
}

#[test]
fn an_unknown_version_gives_native_stacks_and_says_so() {
    assert_native_only(&Interpreter::conda(UNSUPPORTED_PYTHON), "CPython before 3.8 is not supported");
}

/// A copy of a final release that states another `PY_VERSION_HEX`.
fn stating(scratch: &Scratch, version: &'static str, stated: u64) -> Interpreter {
    let mut python = Interpreter::conda(version).with("PYTHONHOME", python_home(version));
    let own = stdout(Command::new(&python.program).args(["-c", "import sys; print(sys.hexversion)"]));
    let own = own.trim().parse::<u64>().unwrap().to_le_bytes();
    let mut image = std::fs::read(&python.program).unwrap();
    image
        .chunks_mut(8)
        .filter(|word| **word == own)
        .for_each(|word| word.copy_from_slice(&stated.to_le_bytes()));
    let copy = scratch.path(&format!("{stated:x}"));
    std::fs::copy(&python.program, &copy).and_then(|_| std::fs::write(&copy, image)).unwrap();
    python.program = copy;
    python
}

#[test]
fn an_alpha_or_beta_gives_native_stacks_and_a_release_candidate_is_walked() {
    let scratch = Scratch::default();
    for (version, stated, name) in [("3.12", 0x030c_00a7, "3.12.0a7"), ("3.14", 0x030e_00b1, "3.14.0b1")] {
        let cause =
            format!("CPython {name} is an alpha or beta, whose structures may not be the final release's");
        assert_native_only(&stating(&scratch, version, stated), &cause);
    }
    record_prepared(&stating(&scratch, "3.11", 0x030b_00c1).run("deep.py", &["1", "0.2"]))
        .folded(&["--frames=managed"])
        .assert_nearly_all("bottom", 150, |stack| stack == ["<module>", "descend", "bottom"]);
}

#[test]
fn a_subinterpreters_frames_stand_on_those_that_entered_it() {
    let builds = ["3.9", "3.11", "3.12", "3.14t", "3.15"].map(Interpreter::conda);
    in_pairs(builds, |python| {
        let folded = record_prepared(&python.run("subinterpreter.py", &[])).folded(&["--frames=managed"]);
        let expected = ["<module>", "enter", "run_string", "<module>", "inner"].map(String::from);
        folded.assert_nearly_all("inner", 75, |stack| stack.starts_with(&expected));
    });
}
