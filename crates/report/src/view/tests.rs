use profiler_proto::v1::{Filter, GroupBy, SortBy, Table, Thread};
use proptest::prelude::*;
use proptest::sample::select;

use super::*;
use crate::collector::{Batch, Collector, Limit, Shape};
use crate::format::table::state;
use crate::testing::{FlatSample, build, flatten, seeded};
use crate::{Selector, Task, WALL, Weight, label, table, task_labels};

const VIEWS: [FrameView; 4] = [FrameView::All, FrameView::Mixed, FrameView::Managed, FrameView::App];
const MAIN: &str = "libc:start python:Py_BytesMain python:Py_RunMain";

/// From `place:name`.
fn function(word: &str) -> Function {
    let (place, name) = word.split_once(':').unwrap();
    let (module, file, kind) = match place {
        "app" => ("app", "/srv/app.py", Kind::Python),
        "std" => ("queue", "/usr/lib/python3.11/queue.py", Kind::Python),
        "pip" => ("flask.app", "/v/lib/python3.11/site-packages/flask/app.py", Kind::Python),
        "launcher" => ("gunicorn", "/v/bin/gunicorn", Kind::Python),
        "exec" => ("<string>", "<string>", Kind::Python),
        "uvloop" => ("uvloop.loop", "uvloop/cbhandles.pyx", Kind::Cython),
        "builtin" => ("builtins", "", Kind::Builtin),
        "kernel" => ("kernel", "", Kind::Kernel),
        "marker" => ("", "", Kind::Marker),
        "libc" => ("libc.so.6", "", Kind::Native),
        binary => (binary, "", Kind::Native),
    };
    Function { file: file.into(), plumbing: place == "python", ..Function::new(name, module, kind) }
}

fn sample(state: &str, stack: &str) -> FlatSample {
    FlatSample {
        thread: Thread { pid: 1, labels: [(label::STATE.into(), state.into())].into(), ..Thread::default() },
        stack: stack.split_whitespace().map(|word| (function(word), String::new(), 0)).collect(),
        weight: Weight { samples: 1, ns: 10 },
    }
}

fn only_stack(profile: &Profile) -> String {
    let names: Vec<_> = flatten(profile).remove(0).stack.into_iter().map(|frame| frame.0.name).collect();
    names.join(";")
}

fn shown(view: FrameView, state: &str, stack: &str) -> String {
    only_stack(&build(&[sample(state, stack)]).view(view))
}

#[test]
fn the_interpreters_own_work_is_named() {
    for (state, stack, mixed, managed) in [
        (
            "with-gil",
            "python:pymain_init python:Py_InitializeFromConfig std:site",
            "[interpreter start];site",
            "[interpreter start];site",
        ),
        (
            "kernel",
            "python:Py_FinalizeEx libc:munmap",
            "[interpreter shutdown];munmap",
            "[interpreter shutdown]",
        ),
        ("with-gil", "python:python+0x10 libc:read libc:f", "[interpreter];read;f", "[interpreter]"),
        ("with-gil", "app:f python:python+0x10", "f", "f"),
        (
            "gc",
            "app:f python:python+0x10 python:PyDict_Clear",
            "f;[garbage collector]",
            "f;[garbage collector]",
        ),
        (
            "gc",
            "app:f python:_Py_RunGC python:gc_collect_main app:__del__ python:python+0x10",
            "f;[garbage collector];__del__",
            "f;[garbage collector];__del__",
        ),
        // Another thread, while a finalizer has let go of the GIL.
        ("gc", "app:f python:long_add", "f", "f"),
        ("gc", "app:f python:python+0x10 app:g", "f;g", "f;g"),
    ] {
        let stack = format!("{MAIN} {stack}");
        assert_eq!(shown(FrameView::Mixed, state, &stack), format!("start;{mixed}"));
        assert_eq!(shown(FrameView::Managed, state, &stack), managed);
        assert!(!shown(FrameView::All, state, &stack).contains('['));
    }
    assert_eq!(shown(FrameView::Mixed, "running", "server:collect server:Py_Main"), "collect;Py_Main");
    assert_eq!(shown(FrameView::Mixed, "running", "marker:[truncated] python:Py_RunMain"), "[truncated]");
}

#[test]
fn the_app_view_has_only_the_programs_own_code() {
    for (stack, expected) in [
        (
            "launcher:<module> pip:wsgi app:view std:get builtin:sorted app:key libnumpy.so:dot kernel:fault",
            "view;key",
        ),
        ("app:f exec:own pip:g exec:generated python:gc_collect_main", "f;own"),
        ("launcher:<module> pip:wsgi", "[no app frames]"),
        ("marker:[truncated] std:get", "[truncated]"),
        ("server:_start libc:start server:main server:std::sort libown.so:less libc:memcmp", "main;less"),
        (
            "libc-2.31.so:clone libblas-8fb3d286.so:gemm m.cpython-311.so:f python3.13t:main",
            "[no app frames]",
        ),
    ] {
        assert_eq!(shown(FrameView::App, "running", stack), expected);
    }
}

#[test]
fn a_wait_is_the_self_time_of_the_programs_own_function() {
    let wait = "builtin:lock.acquire libc:__futex_wait kernel:futex_wait";
    let mut profile = build(&[
        sample("lock-wait", &format!("app:f std:get {wait}")),
        sample("lock-wait", &format!("app:f {wait}")),
        sample("with-gil", "app:f"),
        sample("io-wait", "launcher:<module> pip:idle builtin:select libc:select kernel:do_select"),
        sample("asleep", "server:main server:nap libc:nanosleep kernel:do_nanosleep"),
    ]);
    profile.coverage.measure = WALL.into();
    let leading = |view| {
        let rows = table(&profile.view(view), GroupBy::Function, SortBy::Self_).rows;
        assert!(rows.iter().all(|row| row.self_ns <= row.cumul_ns));
        let rows = rows.iter().filter(|row| row.self_ns > 0);
        rows.map(|row| format!("{} {} {}", row.name, row.self_samples, state(row))).collect::<Vec<_>>()
    };
    assert_eq!(leading(FrameView::Mixed), ["f 3 lock-wait 67%", "idle 1 io-wait", "nap 1 asleep"]);
    assert_eq!(leading(FrameView::All)[..2], ["futex_wait 2 lock-wait", "f 1 on a CPU"]);
}

#[test]
fn a_task_takes_the_place_of_uvloop() {
    let mut sample =
        sample("with-gil", "app:<module> uvloop:Handle._run builtin:Context.run m.so:step app:work m.so:f");
    sample.thread.labels.extend(task_labels(&[Task { name: "w".into(), coroutine: "work".into() }]));
    let profile = build(&[sample]).under_tasks();
    assert_eq!(only_stack(&profile), "[task w] work;work;f");
    assert_eq!(only_stack(&profile.view(FrameView::App)), "[task w] work;work");
}

/// As a daemon makes it, which drops frames as it reads them.
fn collected(profile: &Profile, selector: &Selector, view: FrameView) -> Table {
    let shape = Shape::Table { key: GroupBy::Function.into(), view, rows: usize::MAX };
    let mut collector = Collector::new(profile.coverage.clone(), selector, shape, Limit::NONE);
    let mut catalog = collector.new_catalog();
    let batch = Batch {
        functions: profile.all_functions().collect(),
        frames: profile.all_frames().map(|frame| (frame.function.0, frame.file, frame.line)).collect(),
        caller_distances: profile.stacks().map(|(stack, caller, _)| stack.0 - 1 - caller.0).collect(),
        leaves: profile.stacks().map(|(.., frame)| frame.0).collect(),
    };
    catalog.define(&batch, selector).unwrap();
    profile.threads().for_each(|thread| catalog.define_thread(thread.clone(), selector));
    for (thread, stack, weight) in profile.samples() {
        collector.add(&mut catalog, thread.0, [(stack.0, weight)].into_iter()).unwrap();
    }
    table(&collector.finish(), GroupBy::Function, SortBy::Name)
}

fn any_profile() -> impl Strategy<Value = Profile> {
    let words = "app:f app:g std:get pip:wsgi exec:h builtin:sorted kernel:k libc:read server:main python:Py_RunMain \
                 python:Py_FinalizeEx python:pymain_init python:gc_collect_main python:python+0x10 python:long_add";
    let stack = prop::collection::vec(select(Vec::from_iter(words.split_whitespace())), 0..7);
    let each =
        (select(&["with-gil", "gc", "io-wait"][..]), select(&["", "", "marker:[truncated]"][..]), stack);
    let each = each.prop_map(|(state, root, stack)| sample(state, &format!("{root} {}", stack.join(" "))));
    prop::collection::vec(each, 1..9).prop_map(|samples| {
        let mut profile = build(&samples);
        profile.coverage.measure = WALL.into();
        profile
    })
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_daemons_table_is_that_of_a_file(profile in any_profile(), focus in 0..3usize, ignore in 0..2usize) {
        let globs = |count| ["flask", "app.py"][..count].iter().map(|glob| (*glob).into()).collect();
        let ignore_modules = vec!["queue".into(); ignore];
        let selector = Selector::new(Filter { focus_modules: globs(focus), ignore_modules, ..Filter::default() }).unwrap();
        for view in VIEWS {
            let of_file = table(&selector.select(&profile).view(view), GroupBy::Function, SortBy::Name);
            prop_assert_eq!(of_file.rows.iter().map(|row| row.self_ns).sum::<u64>(), of_file.total_ns);
            prop_assert_eq!(collected(&profile, &selector, view), of_file, "{:?}", view);
        }
    }
}
