//! What a file defines, and when it ends.

use profiler_model::{Cgroup, Interner, Pid, SampleType, SampleTypes, ThreadLabel, Window};

use super::*;
use crate::Labeller;
use crate::definitions::Definitions;
use crate::file::HistoryFile;
use crate::importer::distinct_label;

pub(super) struct NoLabels;

impl Labeller for NoLabels {
    fn labels(&self, _: Option<&Cgroup>) -> BTreeMap<String, String> {
        BTreeMap::new()
    }

    fn await_containers(&self, _: &[&Cgroup], _: std::time::Instant) {}
}

fn intern(interner: &mut Interner, names: &str) -> StackId {
    names.chars().fold(StackId::EMPTY, |caller, name| {
        let function = interner.function(&Function { name: name.into(), ..Function::default() }.into());
        let frame = interner.frame(Frame { function, file: String::new(), line: 1 });
        interner.call(caller, frame)
    })
}

/// One sample of each stack, each with a label of its own for the same thread.
pub(super) fn sampled(interner: &mut Interner, second: i64, stacks: &[&str]) -> Window {
    let span = second * SECOND..(second + 5) * SECOND;
    let mut window = Window::new(span, 10, SampleTypes::CPU, interner.definitions().clone());
    for names in stacks {
        let thread = ThreadLabel { pid: Pid(1), ..distinct_label() };
        window.add(&thread, intern(interner, names), SampleType::Cpu, Weight::of_ticks(1, 10));
    }
    window
}

fn append(history: &mut History, window: &Window) -> crate::Result<()> {
    history.append(window, &profiler_report::threads_of(window, &NoLabels).collect::<Vec<_>>(), 0)
}

/// Each stack from its leaf, with its samples.
pub(super) fn stacks(profile: &Profile) -> String {
    let flat = flatten(&[profile], true).into_iter();
    flat.map(|((_, names), (samples, _))| format!("{names}:{samples}")).collect::<Vec<_>>().join(" ")
}

/// For each file, how many functions, stacks and threads it defines.
pub(super) fn defined(folder: &Path) -> Vec<[usize; 3]> {
    let of_file = |path: PathBuf| {
        let file = HistoryFile::open(&path).unwrap();
        let rows = (1..).map_while(|row| file.definitions::<Definitions>(row).unwrap());
        rows.fold([0; 3], |[a, b, c], row| {
            [a + row.functions.len(), b + row.leaves.len(), c + row.threads.len()]
        })
    };
    contents(folder).into_keys().map(of_file).collect()
}

#[test]
fn a_file_defines_once_what_its_rows_use() {
    let (folder, mut interner) = (scratch(), Interner::default());
    let mut history = open(folder.path(), LIMITS, "a", 0);
    intern(&mut interner, "xyz");
    for (second, stacks) in [(0, &["ab", "ab", ""]), (5, &["ab", "a", "acb"])] {
        append(&mut history, &sampled(&mut interner, second, stacks)).unwrap();
    }
    assert_eq!(defined(folder.path()), [[3, 4, 1]]);
    assert_eq!(stacks(&everything(&history)), ":1 a:1 ba:3 bca:1");
}

#[test]
fn what_a_failed_write_defined_is_defined_again() {
    let (folder, mut interner) = (scratch(), Interner::default());
    let mut history = open(folder.path(), LIMITS, "a", 0);
    append(&mut history, &sampled(&mut interner, 0, &["ab"])).unwrap();
    let file = rusqlite::Connection::open(folder.path().join("history-00000001.sqlite")).unwrap();
    file.execute_batch("CREATE TRIGGER full BEFORE INSERT ON counts BEGIN SELECT raise(ABORT, 'full'); END")
        .unwrap();
    let refused = sampled(&mut interner, 5, &["abcd"]);
    let threads = [Thread { pid: 2, ..Thread::default() }];
    assert!(matches!(history.append(&refused, &threads, 0), Err(Error::Sqlite(_))));
    file.execute_batch("DROP TRIGGER full").unwrap();
    append(&mut history, &sampled(&mut interner, 5, &["e", "abc"])).unwrap();
    history.append(&refused, &threads, 0).unwrap();
    assert_eq!(defined(folder.path()), [[5, 5, 2]]);
    assert_eq!(stacks(&everything(&history)), "ba:1 cba:1 e:1 dcba:1");
}

#[test]
fn a_full_file_says_so_once_and_ends_with_its_definitions() {
    for stacks in [&["ab"][..], &[]] {
        let (folder, mut interner) = (scratch(), Interner::default());
        let mut history = open(folder.path(), LIMITS, "a", 0);
        let asked = [(0, 0), (5, 2), (10, 2)].map(|(second, day)| {
            append(&mut history, &sampled(&mut interner, second, stacks)).unwrap();
            history.tidy(day * DAY * SECOND).unwrap();
            history.take_file_full()
        });
        assert_eq!((asked, defined(folder.path()).len()), ([false, true, false], 1));
        let mut next = Interner::default();
        append(&mut history, &sampled(&mut next, 5, &["c"])).unwrap();
        append(&mut history, &sampled(&mut next, 15, &[])).unwrap();
        assert_eq!((defined(folder.path()).len(), holes(&history, 0..20)), (2, vec![]));
    }
}

#[test]
fn other_definitions_begin_a_file_unless_their_window_is_late_or_has_no_rows() {
    let (folder, mut interners) = (scratch(), <[Interner; 3]>::default());
    let mut history = open(folder.path(), LIMITS, "a", 0);
    let windows: [(usize, i64, &[&str], usize); 7] = [
        (0, 0, &["ab"], 1),
        (1, 0, &["c"], 1),
        (0, 5, &["ab"], 1),
        (1, 10, &["c"], 2),
        (0, 0, &["ab"], 2),
        (2, 15, &[], 2),
        (1, 20, &["cd"], 2),
    ];
    for (interner, second, stacks, files) in windows {
        append(&mut history, &sampled(&mut interners[interner], second, stacks)).unwrap();
        assert_eq!(defined(folder.path()).len(), files);
    }
    assert_eq!(stacks(&everything(&history)), "ba:3 c:2 dc:1");
}

#[test]
fn a_file_ends_although_the_clock_was_put_back() {
    let (folder, mut next) = (scratch(), Interner::default());
    let mut history = open(folder.path(), LIMITS, "a", 0);
    append(&mut history, &sampled(&mut Interner::default(), 3000, &["a"])).unwrap();
    (0..100).for_each(|index| append(&mut history, &sampled(&mut next, index * 5, &["b"])).unwrap());
    assert_eq!((defined(folder.path())[1], &*stacks(&everything(&history))), ([1, 1, 1], "a:1 b:100"));
}

#[test]
fn a_file_that_begins_after_a_break_asks_for_new_definitions_if_it_uses_few() {
    let (folder, mut interner) = (scratch(), Interner::default());
    let mut history = open(folder.path(), LIMITS, "a", 0);
    for (second, unused, is_full) in [(0, 100, false), (100, 100_000, true)] {
        intern(&mut interner, &"x".repeat(unused));
        append(&mut history, &sampled(&mut interner, second, &["ab"])).unwrap();
        assert_eq!(history.take_file_full(), is_full);
        history.close().unwrap();
    }
    assert_eq!(defined(folder.path()), [[2, 2, 1]; 2]);
}
