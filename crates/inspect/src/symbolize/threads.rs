//! The names that a runtime has for its threads.

use std::fs::File;

use profiler_model::inspection::ThreadList;
use profiler_model::runtime::Instance;

use crate::files::Result;
use crate::memory::PageCopies;
use crate::runtime::{ThreadNames, by_id};

/// Fills in the names that two readings agree on. In one alone, a name may have been freed and its memory used again.
pub(crate) fn name_threads(instance: &Instance, mut list: ThreadList, memory: &File) -> Result<ThreadList> {
    let runtime = by_id(instance.runtime)?;
    let mut read =
        || runtime.thread_names(instance, &mut list.bookmarks, &PageCopies::default().over(memory));
    if let Some((first, second)) = read().and_then(|first| Some((first, read()?))) {
        fill_in(&mut list, &first, &second);
    }
    Ok(list)
}

fn fill_in(list: &mut ThreadList, first: &ThreadNames, second: &ThreadNames) {
    list.listed = second.listed;
    // After a fork, the main thread may go on with the id that it had in the parent.
    let inherited_id =
        second.main_id.filter(|id| list.threads.iter().all(|thread| thread.own_id != Some(*id)));
    for thread in &mut list.threads {
        let inherited_id = inherited_id.filter(|_| thread.tid == list.leader);
        let id = thread.own_id.filter(|id| second.by_id.contains_key(id)).or(inherited_id);
        let [first, second] = [first, second].map(|names| names.by_id.get(&id?));
        thread.name = first.filter(|_| first == second).cloned();
    }
}

#[cfg(test)]
mod tests {
    use profiler_model::Tid;
    use profiler_model::inspection::ListedThread;

    use super::*;

    /// The threads 101 to 103 know themselves as 1 to 3.
    fn named(first: &[(u32, &str)], second: &[(u32, &str)]) -> Vec<String> {
        let thread = |id| ListedThread { tid: Tid(100 + id), own_id: Some(id), name: None };
        let mut list =
            ThreadList { leader: Tid(101), threads: [1, 2, 3].map(thread).into(), ..ThreadList::default() };
        let [first, second] = [first, second].map(|names| ThreadNames {
            by_id: names.iter().map(|(id, name)| (*id, (*name).into())).collect(),
            main_id: Some(names[0].0),
            listed: 0,
        });
        fill_in(&mut list, &first, &second);
        list.threads.into_iter().map(|thread| thread.name.unwrap_or_default()).collect()
    }

    #[test]
    fn a_name_counts_only_if_both_readings_have_it() {
        assert_eq!(
            named(&[(1, "main"), (2, "torn"), (3, "gone")], &[(1, "main"), (2, "b")]),
            ["main", "", ""]
        );
    }

    #[test]
    fn the_first_thread_of_a_fork_is_the_main_one_and_no_other_is() {
        let (forked, imported_by_another) = ([(77, "main"), (2, "a")], [(2, "main")]);
        assert_eq!(named(&forked, &forked), ["main", "a", ""]);
        assert_eq!(named(&imported_by_another, &imported_by_another), ["", "main", ""]);
    }
}
