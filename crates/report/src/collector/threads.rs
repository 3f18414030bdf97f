//! Making a profile's threads fewer.

use foldhash::HashMap;
use profiler_proto::v1::Thread;

use crate::label::STATE;
use crate::profile::Profile;

/// The name of a thread that stands for many, and the value of each label in which they differ.
pub(super) const TOO_MANY_THREADS: &str = "[too many threads]";
/// Fewer threads than this are not worth one of their own.
const SMALLEST_GROUP: usize = 8;

/// What two threads have in common. The first gives the process and the state.
pub(super) fn merged(thread: &Thread, other: &Thread) -> Thread {
    let labels = other.labels.iter().chain(&thread.labels).map(|(key, value)| {
        let is_shared = key == STATE || other.labels.get(key) == thread.labels.get(key);
        (key.clone(), if is_shared { value.clone() } else { TOO_MANY_THREADS.into() })
    });
    Thread { tid: 0, name: TOO_MANY_THREADS.into(), labels: labels.collect(), ..thread.clone() }
}

/// Merges the half of the threads that matter least: light ones, of processes that have many. They become one for their
/// process, or else for processes of their name, or else for all. Gives the merged threads, each with its parts.
pub(super) fn merge_lightest(profile: &Profile) -> Vec<(Thread, Vec<usize>)> {
    let threads = &profile.threads;
    let mut weights = vec![0.0; threads.len()];
    profile.samples().for_each(|(thread, _, weight)| weights[thread.0 as usize] += weight.ns as f64);
    let mut counts = HashMap::<u32, f64>::default();
    threads.iter().for_each(|thread| *counts.entry(thread.pid).or_default() += 1.0);
    threads.iter().zip(&mut weights).for_each(|(thread, weight)| *weight /= counts[&thread.pid]);
    let mut left: Vec<usize> = (0..threads.len()).collect();
    left.sort_by(|a, b| weights[*a].total_cmp(&weights[*b]));
    left.truncate(threads.len() / 2);

    let mut groups = Vec::new();
    for (keeps_pid, keeps_name) in [(true, true), (false, true), (false, false)] {
        let key = |index: &usize| {
            let thread = &threads[*index];
            let name = if keeps_name { &*thread.process_name } else { TOO_MANY_THREADS };
            (if keeps_pid { thread.pid } else { 0 }, name, thread.labels.get(STATE))
        };
        left.sort_by_key(key);
        for parts in std::mem::take(&mut left).chunk_by(|a, b| key(a) == key(b)) {
            if keeps_name && parts.len() < SMALLEST_GROUP {
                left.extend(parts);
                continue;
            }
            let ((pid, name, _), first) = (key(&parts[0]), &threads[parts[0]]);
            let comm = if keeps_name { first.comm.clone() } else { String::new() };
            let first = Thread { pid, process_name: name.into(), comm, ..first.clone() };
            let all = parts.iter().fold(first, |all, part| merged(&all, &threads[*part]));
            groups.push((all, parts.to_vec()));
        }
    }
    groups
}
