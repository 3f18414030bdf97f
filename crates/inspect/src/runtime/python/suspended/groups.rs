//! Putting tasks that are alike together, so that ten thousand idle connections are one row.

use foldhash::HashMap;
use profiler_model::Task;
use profiler_model::suspended::{PublishedLabels, TaskGroup, Waiter};

/// Past this, groups lose their tasks' names. A listing may have more, and loses only the numbers in them at first.
const MOST_GROUPS: usize = 512;
const MOST_NAMED: usize = 20_000;
/// Past this, they lose their labels too.
const MOST_LABELLED: usize = 20_000;

fn without_numbers(task: &Task) -> Task {
    let mut name = String::new();
    for run in Vec::from_iter(task.name.chars()).chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit()) {
        name.push(if run[0].is_ascii_digit() { 'N' } else { run[0] });
    }
    Task { name, coroutine: task.coroutine.clone() }
}

fn nameless(task: &Task) -> Task {
    Task { name: "[other tasks]".into(), coroutine: task.coroutine.clone() }
}

/// A task that is alone in its group keeps its name.
fn merge(groups: Vec<TaskGroup>, plain: fn(&Task) -> Task) -> Vec<TaskGroup> {
    let mut merged = HashMap::<Waiter, TaskGroup>::default();
    for group in groups {
        let Waiter { is_greenlet, stack, tasks, labels } = &group.kind;
        let (tasks, labels) = (tasks.iter().map(plain).collect(), labels.clone());
        let kind = Waiter { is_greenlet: *is_greenlet, stack: *stack, tasks, labels };
        merged.entry(kind).and_modify(|first| first.count += group.count).or_insert(group);
    }
    let groups = merged.into_iter();
    groups.map(|(kind, group)| if group.count == 1 { group } else { TaskGroup { kind, ..group } }).collect()
}

pub(super) fn of(waiters: impl Iterator<Item = Waiter>, keeps_names: bool) -> Vec<TaskGroup> {
    let mut groups: Vec<_> = waiters.map(|kind| TaskGroup { kind, count: 1 }).collect();
    let most = if keeps_names { MOST_NAMED } else { MOST_GROUPS };
    groups = merge(groups, if keeps_names { Task::clone } else { without_numbers });
    for plain in [without_numbers, nameless] {
        if groups.len() > most {
            groups = merge(groups, plain);
        }
    }
    if groups.len() > MOST_LABELLED {
        let labelled = groups.iter_mut().filter(|group| group.kind.labels != PublishedLabels::None);
        labelled.for_each(|group| group.kind.labels = PublishedLabels::Folded);
        groups = merge(groups, nameless);
    }
    groups
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn labels_that_all_differ_are_folded_past_the_limit() {
        for (count, expected_groups) in [(MOST_LABELLED, MOST_LABELLED), (MOST_LABELLED + 1, 1)] {
            let labels = (0..count).map(|index| PublishedLabels::Text(format!("request={index}")));
            let groups = of(
                labels.map(|labels| Waiter { is_greenlet: true, stack: 0, tasks: Vec::new(), labels }),
                false,
            );
            assert_eq!(groups.len(), expected_groups);
            assert_eq!(groups.iter().map(|group| group.count as usize).sum::<usize>(), count);
        }
    }

    proptest! {
        #![proptest_config(profiler_testing::seeded())]

        #[test]
        fn each_stack_keeps_its_count_in_few_groups(
            tasks in prop::collection::vec((0..3usize, "[a-z]{0,3}-[0-9]{1,4}"), 0..1500),
            keeps_names: bool,
        ) {
            let waiter = |(stack, name): &(usize, String)| {
                let tasks = vec![Task { name: name.clone(), coroutine: "f".into() }];
                Waiter { is_greenlet: false, stack: *stack, tasks, labels: PublishedLabels::None }
            };
            let groups = of(tasks.iter().map(waiter), keeps_names);
            prop_assert!(keeps_names || groups.len() <= MOST_GROUPS);
            for stack in 0..3 {
                let count: u32 = groups.iter().filter(|group| group.kind.stack == stack).map(|group| group.count).sum();
                prop_assert_eq!(count as usize, tasks.iter().filter(|task| task.0 == stack).count());
            }
            for group in groups.iter().filter(|group| keeps_names || group.count == 1) {
                prop_assert!(tasks.iter().any(|task| waiter(task) == group.kind));
            }
        }
    }
}
