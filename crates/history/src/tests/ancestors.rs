//! The descendants of a process, on a host where most processes have a parent of their own.

use profiler_proto::v1::Filter;

use super::*;

#[test]
fn thousands_of_parents_cost_a_profile_neither_names_nor_ancestors() {
    let folder = tempfile::tempdir().unwrap();
    let (mut history, mut profile) = (open(folder.path(), LIMITS, "a", 0), window(0, 10, &[]));
    for pid in 10_000..15_000 {
        let labels = [("ancestors".into(), format!("{},{},1,0", pid + 10_000, 2 + pid % 2))].into();
        let thread =
            profile.add_thread(Thread { pid, process_name: "cc".into(), labels, ..Thread::default() });
        profile.add_samples(thread, StackId::EMPTY, Weight { samples: 1, ns: 10 });
    }
    history.import(&profile, 0).unwrap();
    let read = |filter| {
        let (selector, mut read) = (&Selector::new(filter).unwrap(), Profile::default());
        let (limit, is_cancelled) = (Limit { bytes: 12 << 20, may_fold: false }, &false.into());
        let query = Query { span: 0..DAY * SECOND, selector, shape: &Shape::Profile, limit, is_cancelled };
        history.view().read(&query, &mut read).unwrap();
        read
    };
    let (all, family) =
        (read(Filter::default()), Filter { pids: vec![2], children: true, ..Filter::default() });
    assert!(all.threads().all(|thread| thread.process_name == "cc" && thread.name.is_empty()));
    for chosen in [Selector::new(family.clone()).unwrap().select(&all), read(family)] {
        assert_eq!((chosen.total().samples, &chosen.coverage.missing[..]), (2500, &[][..]));
    }
}
