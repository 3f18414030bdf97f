//! Answers that do not fit in their memory.

use profiler_proto::v1::Filter;
use profiler_report::{Kind, SortBy, Table, WalkEnd, first_rows, into_first_rows, marker, table};

use super::heap::peak_of;
use super::*;

const CALM: u32 = 1;
const MANY_THREADS: &str = "[too many threads]";
/// Beside what an open file takes, there is room for the calm process and little more.
const LEAST_BYTES: usize = 2 << 20;

/// How a process overflows an answer.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Hog {
    DeepStacks,
    NewFunctions,
    NewThreads,
    NewProcesses,
}

struct Host {
    _folder: tempfile::TempDir,
    view: View,
}

fn add(window: &mut Profile, pid: u32, tid: u32, names: impl Iterator<Item = String>) {
    let stack = names.fold(StackId::EMPTY, |caller, name| {
        let kind = match name.as_bytes()[0] {
            b'[' => Kind::Marker,
            b'n' => Kind::Native,
            _ => Kind::Python,
        };
        let plumbing = name == "native plumbing";
        let function = window.add_function(Function { plumbing, ..Function::new(name, "", kind) });
        let frame = window.add_frame(Frame { function, file: String::new(), line: 1 });
        window.add_call(caller, frame)
    });
    // One name for all, so that only their pids tell them apart.
    let thread = window.add_thread(Thread { pid, tid, process_name: "p".into(), ..Thread::default() });
    window.add_samples(thread, stack, Weight { samples: 1, ns: 10 });
}

/// Eight windows in one file or several. The calm process runs in one of them.
fn host(hogs: &[Hog], calm_window: i64, definition_bytes: usize, mut state: u64) -> Host {
    let folder = scratch();
    let mut history = open(folder.path(), Limits { definition_bytes, ..LIMITS }, "a", 0);
    let mut random = move || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 40) as u32
    };
    for index in 0..8 {
        let mut window = window(index * 5, 10, &[]);
        for (hog, pid) in hogs.iter().zip(2..) {
            let (samples, depth) = match hog {
                Hog::DeepStacks => (40, 400),
                Hog::NewFunctions => (40, 20),
                Hog::NewThreads | Hog::NewProcesses => (1000, 1),
            };
            for _ in 0..samples {
                let pid = if *hog == Hog::NewProcesses { 100 + random() } else { pid };
                let tid = if *hog == Hog::NewThreads { random() } else { pid };
                let root = ["main", "rare", "[truncated]"][random() as usize % 3];
                let choices = if *hog == Hog::NewFunctions { u32::MAX } else { 2 };
                let body = (0..depth).map(|_| format!("f{}", random() % choices));
                let top = ["native leaf", "native plumbing"].map(String::from);
                add(&mut window, pid, tid, [root.into()].into_iter().chain(body).chain(top));
            }
        }
        for sample in (0..60).filter(|_| index == calm_window) {
            let names =
                ["main".into(), "rare".into(), format!("calm{}", sample % 3), format!("calm{}", sample % 20)];
            add(&mut window, CALM, CALM, names.into_iter());
        }
        history.import(&window, 0).unwrap();
        history.tidy(0).unwrap();
    }
    Host { view: history.view(), _folder: folder }
}

impl Host {
    fn ask(&self, shape: &Shape, filter: &Filter, limit: Limit) -> crate::Result<Profile> {
        let (selector, mut profile) = (&Selector::new(filter.clone()).unwrap(), Profile::default());
        let query = Query { span: 0..40 * SECOND, selector, shape, limit, is_cancelled: &false.into() };
        self.view.read(&query, &mut profile).map(|_| profile)
    }

    /// Filtered only afterwards, as a file's profile is.
    fn truth(&self, filter: &Filter) -> Profile {
        let whole = self.ask(&Shape::Profile, &Filter::default(), Limit::NONE).unwrap();
        Selector::new(filter.clone()).unwrap().select(&whole)
    }
}

fn within(bytes: usize) -> Limit {
    Limit { bytes, may_fold: true }
}

fn by(by: GroupBy, view: FrameView) -> Shape {
    Shape::Table { key: by.into(), view, rows: 25 }
}

fn functions(profile: &Profile) -> Table {
    table(profile, GroupBy::Function, SortBy::Name)
}

fn self_times(table: &Table) -> BTreeMap<&str, u64> {
    table.rows.iter().filter(|row| row.self_ns > 0).map(|row| (&*row.name, row.self_ns)).collect()
}

fn any_filter() -> impl Strategy<Value = Filter> {
    let patterns = select(vec![("", ""), ("", ""), ("^rare$", ""), ("", "truncated"), ("main", "calm1$")]);
    patterns.prop_map(|(focus, ignore)| Filter {
        focus: focus.into(),
        ignore: ignore.into(),
        ..Filter::default()
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 16, ..seeded() })]

    #[test]
    fn any_limit_keeps_the_totals_and_the_calm_process(
        hogs in vec(select(vec![Hog::DeepStacks, Hog::NewFunctions, Hog::NewThreads, Hog::NewProcesses]), 1..3),
        (calm_window, definition_bytes, seed) in (0..8i64, select(vec![1 << 20, 1 << 30]), any::<u64>()),
        filter in any_filter(),
        bytes in LEAST_BYTES..2 * LEAST_BYTES,
    ) {
        let host = host(&hogs, calm_window, definition_bytes, seed);
        let truth = host.truth(&filter);
        let calm = |profile: &Profile| {
            let rows = functions(profile).rows.into_iter();
            rows.filter(|row| row.name.starts_with("calm")).collect::<Vec<_>>()
        };
        for shape in [Shape::Profile, by(GroupBy::Function, FrameView::All), by(GroupBy::Thread, FrameView::All)] {
            for bytes in [0, bytes] {
                let (read, peak) = peak_of(|| {
                    let read = host.ask(&shape, &filter, within(bytes)).unwrap();
                    if let Shape::Table { key, rows, .. } = &shape {
                        first_rows(&read, key, SortBy::Self_, *rows);
                    }
                    read
                });
                prop_assert!(peak <= bytes.max(LEAST_BYTES), "{peak} of {bytes} for {shape:?}");
                prop_assert_eq!((read.total(), read.coverage.unfocused_ns), (truth.total(), truth.coverage.unfocused_ns));
                prop_assert!(read.incomplete() >= truth.incomplete().max(read.samples_ending(WalkEnd::TooManyStacks)));
                if bytes == 0 {
                    continue;
                }
                if matches!(&shape, Shape::Table { key, .. } if key.is_of_threads()) {
                    let row = |profile| table(profile, GroupBy::Thread, SortBy::Name).rows.into_iter().find(|row| row.pid == CALM);
                    prop_assert_eq!((row(&read), read.incomplete()), (row(&truth), truth.incomplete()));
                    let has_merged = read.threads().any(|thread| thread.name == MANY_THREADS);
                    prop_assert_eq!(read.coverage.missing.len(), usize::from(has_merged));
                } else {
                    prop_assert_eq!(calm(&read), calm(&truth), "{:?}", shape);
                }
            }
        }
    }
}

#[test]
fn a_folded_process_keeps_its_self_time_in_every_view_and_is_named() {
    // In one file its definitions are too many to hold, and in several only the profile overflows.
    for definition_bytes in [1 << 30, 1 << 18] {
        let (host, all) = (host(&[Hog::DeepStacks], 7, definition_bytes, 97), &Filter::default());
        let (truth, limit) = (host.truth(all), within(LEAST_BYTES));
        let whole = Limit { may_fold: false, ..limit };
        assert!(matches!(host.ask(&Shape::Profile, all, whole), Err(Error::TooLarge)));
        let profile = host.ask(&Shape::Profile, all, limit).unwrap();
        for view in [FrameView::All, FrameView::Mixed, FrameView::Managed] {
            let for_table = host.ask(&by(GroupBy::Function, view), all, limit).unwrap();
            for read in [functions(&profile.view(view)), functions(&for_table)] {
                assert_eq!(self_times(&read), self_times(&functions(&truth.view(view))));
                let folded: Vec<_> = read.folded.iter().map(|each| (each.pid, each.samples)).collect();
                assert_eq!((folded, read.incomplete), (vec![(2, 320)], 320));
            }
        }
        // What the calm process uses of the same file fits, and a table of processes needs no stacks.
        let calm = Filter { pids: vec![CALM], ..Filter::default() };
        assert_eq!(host.ask(&Shape::Profile, &calm, whole).unwrap().total().samples, 60);
        let processes = host.ask(&by(GroupBy::Process, FrameView::Mixed), all, whole).unwrap();
        let [read, truth] =
            [&processes, &truth].map(|profile| table(profile, GroupBy::Process, SortBy::Name));
        // Without stacks it has no markers to tell apart.
        assert_eq!(read, Table { incomplete_by_reason: BTreeMap::new(), ..truth });
    }
}

#[test]
fn many_like_processes_cost_a_table_of_functions_nothing() {
    let (host, all) = (host(&[Hog::NewProcesses], 0, 1 << 30, 97), &Filter::default());
    let limit = Limit { bytes: LEAST_BYTES, may_fold: false };
    let read = host.ask(&by(GroupBy::Function, FrameView::All), all, limit).unwrap();
    assert!(read.threads().count() < 4000);
    assert_eq!(functions(&read), functions(&host.truth(all)));
}

#[test]
fn a_filter_says_when_stored_samples_had_lost_their_callers() {
    let folder = scratch();
    let (mut history, mut window) = (open(folder.path(), LIMITS, "a", 0), window(0, 10, &[]));
    add(&mut window, 1, 1, [marker(WalkEnd::TooManyStacks).name, "leaf".into()].into_iter());
    history.import(&window, 0).unwrap();
    let host = Host { view: history.view(), _folder: folder };
    for (focus, ignore, is_in_doubt) in
        [("main", "", true), ("leaf", "", false), ("", "main", true), ("", "leaf", false)]
    {
        let filter = Filter { focus: focus.into(), ignore: ignore.into(), ..Filter::default() };
        let read = host.ask(&Shape::Profile, &filter, Limit::NONE).unwrap();
        assert_eq!(read.coverage, host.truth(&filter).coverage);
        assert_eq!(read.coverage.missing.len(), usize::from(is_in_doubt), "{filter:?}");
    }
}

#[test]
fn a_table_takes_a_few_hundred_bytes_for_each_function() {
    let (host, all) = (host(&[Hog::NewFunctions; 5], 0, 1 << 30, 97), &Filter::default());
    let truth = functions(&host.truth(all));
    let limit = Limit { bytes: LEAST_BYTES + 300 * truth.rows.len(), may_fold: false };
    assert!(truth.rows.len() > 30_000);
    assert_eq!(functions(&host.ask(&by(GroupBy::Function, FrameView::All), all, limit).unwrap()), truth);
}

#[test]
fn a_table_with_all_its_rows_keeps_the_limit() {
    let (host, key) = (host(&[Hog::NewFunctions; 5], 0, 1 << 30, 97), GroupBy::Function.into());
    let shape = Shape::Table { key: GroupBy::Function.into(), view: FrameView::All, rows: usize::MAX };
    for (bytes, is_whole) in [(4 * LEAST_BYTES, false), (12 * LEAST_BYTES, true)] {
        let (table, peak) = peak_of(|| {
            let profile = host.ask(&shape, &Filter::default(), within(bytes)).unwrap();
            into_first_rows(profile, &key, SortBy::Self_, usize::MAX)
        });
        assert!(peak <= bytes, "{peak} of {bytes}");
        assert_eq!((table.samples, table.folded.is_empty()), (5 * 8 * 40 + 60, is_whole));
    }
}
