//! Each process's ancestors. They are noted at its fork, so they stay when its parent exits, and a later owner of one
//! of their pids is not among them.

use std::cell::{Cell, OnceCell};
use std::rc::{Rc, Weak};

use foldhash::HashMap;
use profiler_model::{LateText, Pid};

/// A longer line loses its middle, and is no longer whole.
const MOST_ANCESTORS: usize = 64;
const FEW_PARENTS: usize = 256;

struct Ancestor {
    pid: Pid,
    /// It has exited, and another process has had its pid.
    is_replaced: Cell<bool>,
}

/// From the parent up. Siblings share it.
#[derive(Default)]
struct Line {
    ancestors: Vec<Rc<Ancestor>>,
    is_whole: bool,
}

impl Line {
    /// As the label `ancestors` has it.
    fn text(&self) -> String {
        let pids =
            self.ancestors.iter().filter(|ancestor| !ancestor.is_replaced.get()).map(|ancestor| ancestor.pid);
        Vec::from_iter(pids.chain(self.is_whole.then_some(Pid(0))).map(|pid| pid.to_string())).join(",")
    }
}

/// One process's.
#[derive(Default)]
pub(super) struct Ancestry {
    /// `None` while nothing is known.
    line: Option<Rc<Line>>,
    of_children: OnceCell<Rc<Line>>,
    /// Made for its first sample, and valid for that count of replacements.
    label: Option<(LateText, u64)>,
}

impl Ancestry {
    fn is_whole(&self) -> bool {
        self.line.as_ref().is_some_and(|line| line.is_whole)
    }

    /// After events were lost. `/proc` does not know an orphan's former ancestors, so they are kept.
    pub(super) fn doubted(&self) -> Self {
        let line = self.line.as_ref().map(|line| Line { ancestors: line.ancestors.clone(), is_whole: false });
        Self { line: line.map(Rc::new), ..Self::default() }
    }

    pub(super) fn parent(&self) -> Option<Pid> {
        self.line
            .as_ref()?
            .ancestors
            .first()
            .filter(|parent| !parent.is_replaced.get())
            .map(|parent| parent.pid)
    }
}

/// All who are some process's ancestor.
#[derive(Default)]
pub(super) struct Ancestors {
    by_pid: HashMap<Pid, Weak<Ancestor>>,
    sweep_at: usize,
    replacements: u64,
}

impl Ancestors {
    fn line(&mut self, pids: &[Pid], above: &[Rc<Ancestor>], is_whole: bool) -> Rc<Line> {
        if self.by_pid.len() >= self.sweep_at {
            self.by_pid.retain(|_, ancestor| ancestor.strong_count() > 0);
            self.sweep_at = FEW_PARENTS.max(2 * self.by_pid.len());
        }
        let ancestor = |&pid| {
            let known = self.by_pid.entry(pid).or_default();
            known.upgrade().unwrap_or_else(|| {
                let new = Rc::new(Ancestor { pid, is_replaced: false.into() });
                *known = Rc::downgrade(&new);
                new
            })
        };
        let mut ancestors = Vec::from_iter(pids.iter().map(ancestor).chain(above.iter().cloned()));
        let excess = ancestors.len().saturating_sub(MOST_ANCESTORS);
        if excess > 0 {
            ancestors.drain(MOST_ANCESTORS / 2..MOST_ANCESTORS / 2 + excess);
        }
        Rc::new(Line { ancestors, is_whole: is_whole && excess == 0 })
    }

    /// Call it for every fork, even of a process that is not followed.
    pub(super) fn note_new_owner(&mut self, pid: Pid) {
        if let Some(last_owner) = self.by_pid.remove(&pid).and_then(|ancestor| ancestor.upgrade()) {
            last_owner.is_replaced.set(true);
            self.replacements += 1;
        }
    }

    pub(super) fn of_child(&mut self, parent: Pid, of_parent: &Ancestry) -> Ancestry {
        let line = of_parent.of_children.get_or_init(|| {
            let above = of_parent.line.as_ref().map_or(&[][..], |line| &line.ancestors);
            self.line(&[parent], above, of_parent.is_whole())
        });
        Ancestry { line: Some(line.clone()), ..Ancestry::default() }
    }

    /// Takes the pids that `/proc` gave, if it gave all. It has forgotten a parent that has exited.
    pub(super) fn scanned(&mut self, ancestry: &mut Ancestry, pids: Option<&[Pid]>) {
        let is_news = |pids: &&[Pid]| {
            !ancestry.is_whole() && (ancestry.line.is_none() || ancestry.parent() == pids.first().copied())
        };
        if let Some(pids) = pids.filter(is_news) {
            (ancestry.line, ancestry.of_children) = (Some(self.line(pids, &[], true)), OnceCell::new());
        }
        if let Some((label, line)) = ancestry.label.take().map(|(label, _)| label).zip(ancestry.line.as_ref())
        {
            label.learn(&line.text());
        }
    }

    /// For a sample. While the process `is_scanning`, it may be left for [`Self::scanned`] to fill in.
    pub(super) fn label(&self, ancestry: &mut Ancestry, is_scanning: bool) -> LateText {
        let label = match ancestry.label.take() {
            Some((label, replacements)) if replacements == self.replacements => label,
            old => {
                let old = old.map(|(label, _)| label);
                match ancestry
                    .line
                    .as_ref()
                    .filter(|line| line.is_whole || !is_scanning)
                    .map(|line| line.text())
                {
                    Some(text) => {
                        old.filter(|old| old.get() == Some(&text)).unwrap_or_else(|| LateText::new(text))
                    }
                    None => old.filter(|old| old.get().is_none()).unwrap_or_default(),
                }
            }
        };
        ancestry.label.insert((label, self.replacements)).0.clone()
    }
}
