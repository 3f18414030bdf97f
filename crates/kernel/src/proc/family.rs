//! Ancestors and descendants, as the kernel has them now: an orphan has been given to another parent.

use std::collections::BTreeMap;

use profiler_model::Pid;

use super::{is_dead, parent, pids};

const MOST_GENERATIONS: usize = 256;

/// From the parent up. `None` if one of them has just exited, or they are too many.
pub(super) fn ancestors(mut pid: Pid) -> Option<Vec<Pid>> {
    let mut ancestors = Vec::new();
    while ancestors.len() < MOST_GENERATIONS {
        pid = parent(pid)?;
        if pid == Pid(0) {
            return Some(ancestors);
        }
        ancestors.push(pid);
    }
    None
}

/// Those that live, each after its parent.
pub fn descendants(pid: Pid) -> Vec<Pid> {
    let mut children = BTreeMap::<Pid, Vec<Pid>>::new();
    for (child, parent) in
        pids().filter(|child| *child != pid).filter_map(|child| Some((child, parent(child)?)))
    {
        children.entry(parent).or_default().push(child);
    }
    let (mut found, mut left) = (Vec::new(), vec![pid]);
    while let Some(next) = left.pop() {
        left.extend(children.remove(&next).into_iter().flatten().rev());
        found.extend(Some(next).filter(|next| *next != pid && !is_dead(*next)));
    }
    found
}
