//! The archive's thread, and answers from the disk and memory together.

use std::sync::{Arc, mpsc};

use profiler_model::budget::{Budget, DEFAULT_BYTES};
use profiler_model::{Interner, SampleTypes};

use super::files::{NoLabels, defined, sampled, stacks};
use super::*;
use crate::{Archive, Callbacks, Settings, profile_of};

/// With what tells that a file is full.
fn start(folder: &Path, limits: Limits) -> (Archive, mpsc::Receiver<()>) {
    let (budget, (full, is_full)) = (Budget::new(DEFAULT_BYTES), mpsc::channel());
    let settings = Settings { folder: folder.into(), limits, period_ns: 10, types: SampleTypes::CPU, budget };
    let callbacks = Callbacks {
        file_full: Box::new(move || full.send(()).unwrap()),
        gone: Box::new(drop),
        trim_heap: || (),
    };
    (Archive::open(settings, Arc::new(NoLabels), callbacks).unwrap(), is_full)
}

fn close(archive: &Archive) {
    let (closed, is_closed) = mpsc::channel();
    archive.close(move || closed.send(()).unwrap());
    is_closed.recv().unwrap();
}

fn query(selector: &Selector) -> Query<'_> {
    static NEVER: AtomicBool = AtomicBool::new(false);
    Query { span: 0..0, selector, shape: &Shape::Profile, limit: Limit::NONE, is_cancelled: &NEVER }
}

fn until(archive: &Archive, second: i64) -> Profile {
    let past = archive.past(0..second * SECOND, Vec::new(), second * SECOND);
    past.into_profile(query(&Selector::default()), &NoLabels).unwrap()
}

fn holes_of(profile: &Profile) -> Vec<(i64, i64)> {
    profile
        .coverage
        .holes
        .iter()
        .map(|hole| (hole.start_unix_ns / SECOND, hole.end_unix_ns / SECOND))
        .collect()
}

#[test]
fn a_break_in_sampling_ends_the_file_and_a_late_window_does_not() {
    let cases: [(&[i64], _, &[_]); 3] = [
        (&[0, 5, 10, 0, 15, 5, 20], 1, &[]),
        (&[0, 5, 15, 20, 15], 2, &[(10, 15)]),
        // Beside later ones, a window from before the break would hide it.
        (&[0, 10, 15, 0, 20, 10], 4, &[(5, 10)]),
    ];
    for (seconds, files, holes) in cases {
        let (folder, mut interner) = (scratch(), Interner::default());
        let (archive, _) = start(folder.path(), LIMITS);
        archive.add(seconds.iter().map(|second| sampled(&mut interner, *second, &["a"]).into()).collect());
        close(&archive);
        let profile = until(&archive, 25);
        assert_eq!((profile.total().samples, &*holes_of(&profile)), (seconds.len() as u64, holes));
        assert_eq!(defined(folder.path()).len(), files);
    }
}

#[test]
fn a_window_counts_once_wherever_it_is() {
    let (folder, mut interner, selector) = (scratch(), Interner::default(), Selector::default());
    let (archive, is_full) = start(folder.path(), Limits { definition_bytes: 1, ..LIMITS });
    for index in 0..20 {
        let (open, end_ns) =
            (vec![Arc::new(sampled(&mut interner, index * 5, &["ab"]))], (index + 1) * 5 * SECOND);
        let past = || archive.past(0..end_ns, open.clone(), end_ns);
        let profile = past().into_profile(query(&selector), &NoLabels).unwrap();
        assert_eq!((stacks(&profile), holes_of(&profile)), (format!("ba:{}", index + 1), vec![]));
        let steps = past().into_timeline(query(&selector), &NoLabels, 1).unwrap().steps;
        assert!(
            steps
                .iter()
                .map(|step| (step.start_unix_ns, step.time_ns))
                .eq((0..=index).map(|index| (index * 5 * SECOND, 10)))
        );
        archive.add(open);
        if index == 10 {
            is_full.recv().unwrap();
            interner = Interner::default();
        }
    }
    close(&archive);
    assert_eq!(defined(folder.path()), [[2, 2, 1]; 2]);
}

#[test]
fn late_windows_that_were_never_written_count_as_lost_at_the_next_start() {
    let (folder, mut interner) = (scratch(), Interner::default());
    let (archive, _) = start(folder.path(), LIMITS);
    archive.add(vec![sampled(&mut interner, 0, &["a"]).into()]);
    close(&archive);
    // No new file can be made.
    std::fs::create_dir(folder.path().join("unborn")).unwrap();
    let (archive, _) = start(folder.path(), LIMITS);
    archive.add([0, 0, 5].map(|second| sampled(&mut interner, second, &["b", "c"]).into()).into());
    close(&archive);
    std::fs::remove_dir(folder.path().join("unborn")).unwrap();
    for _ in 0..2 {
        let (archive, _) = start(folder.path(), LIMITS);
        close(&archive);
        let profile = until(&archive, 10);
        assert_eq!((&*stacks(&profile), profile.coverage.lost[NOT_WRITTEN]), ("a:1", 6));
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_profile_has_its_windows_samples_and_no_other_stacks(windows in vec((0..2usize, vec("[abc]{0,4}", 0..4), 0..3u64), 1..6)) {
        let mut interners = <[Interner; 2]>::default();
        sampled(&mut interners[0], 0, &["unused"]);
        let (mut given, mut expected) = (Vec::new(), Profile::default());
        for ((interner, stacks, lost), index) in windows.iter().zip(1..) {
            let mut each = sampled(&mut interners[*interner], index * 5, &stacks.iter().map(|names| &**names).collect::<Vec<_>>());
            each.lost.insert("full", *lost);
            given.push(Arc::new(each));
            let mut each = window(index * 5, 10, &stacks.iter().map(|names| (1, names.clone(), 1)).collect::<Vec<_>>());
            each.coverage.lost.insert("full".into(), *lost);
            expected.merge(&each);
        }
        let profile = profile_of(&given, &NoLabels);
        prop_assert_eq!(flatten(&[&profile], true), flatten(&[&expected], true));
        prop_assert_eq!((profile.stack_count(), profile.coverage), (expected.stack_count(), expected.coverage));
    }
}
