//! What is known of the code objects that match in one program, and what its children may inherit of them.

use foldhash::{HashMap, HashSet};
use profiler_common::arch::DEBUG_REGISTERS;
use profiler_model::inspection::{CodeSearch, Failure, FoundCode, Watchpoint};
use profiler_model::runtime::Instance;
use profiler_model::time::MILLISECOND;
use profiler_model::{BinaryId, ProgramId};

use super::attachments::HOLD_NS;

/// A watchpoint on freed memory wastes its register, and may trap for whatever lies there next.
const CHECK_EVERY_NS: u64 = 100 * MILLISECOND;
const MOST_CANDIDATES: usize = 4096;
pub(super) const TOO_MANY: &str = "more functions match than a thread has debug registers";

#[derive(PartialEq)]
pub(super) enum Step {
    Idle,
    Finding,
    /// Only to learn which have been freed.
    Checking,
    Setting,
}

/// One program with watchpoints.
pub(super) struct Watch {
    pub(super) program: ProgramId,
    pub(super) lineage: Lineage,
    pub(super) step: Step,
    /// Where the search goes on, until it is done.
    search_from: Option<u64>,
    /// When the loader was last found not to have prepared the interpreter.
    unloaded_ns: Option<u64>,
    /// New code objects, and those of them that a worker is examining.
    candidates: Vec<u64>,
    examined: Vec<u64>,
    pub(super) wanted: Vec<Watchpoint>,
    pub(super) set: Vec<Watchpoint>,
    pub(super) has_been_set: bool,
    /// Since when it has had work that a hold would be in time for.
    waiting_ns: Option<u64>,
    asked_ns: u64,
    /// Why it is to get uprobes.
    pub(super) obstacle: Option<String>,
}

impl Watch {
    pub(super) fn new(program: ProgramId, lineage: Lineage, heritage: Option<&Heritage>) -> Self {
        let inherited = if let Some(Heritage::Among(codes)) = heritage { Some(codes) } else { None };
        Self {
            program,
            lineage,
            step: Step::Idle,
            search_from: inherited.is_none().then_some(0),
            unloaded_ns: None,
            candidates: inherited.into_iter().flatten().copied().collect(),
            examined: Vec::new(),
            wanted: Vec::new(),
            set: Vec::new(),
            has_been_set: false,
            waiting_ns: None,
            asked_ns: 0,
            obstacle: matches!(heritage, Some(Heritage::TooMany)).then(|| TOO_MANY.into()),
        }
    }

    pub(super) fn add_candidate(&mut self, code: u64, heritages: &mut Heritages) {
        if self.candidates.len() < MOST_CANDIDATES {
            self.candidates.push(code);
        } else {
            self.obstacle =
                Some("it defines functions that may match faster than they can be examined".into());
        }
        heritages.add(self.lineage, [code]);
    }

    /// Whether it has work for which its process can still be expected to be held.
    pub(super) fn awaits_hold(&mut self, held_ns: Option<u64>, now_ns: u64) -> bool {
        let has_work = self.obstacle.is_some() || self.has_to_find(held_ns, now_ns) || self.lacks_some();
        self.waiting_ns = has_work.then(|| self.waiting_ns.unwrap_or(now_ns));
        self.waiting_ns.is_some_and(|waiting_ns| now_ns < waiting_ns + HOLD_NS)
    }

    pub(super) fn is_check_due(&self, now_ns: u64) -> bool {
        !self.set.is_empty() && self.wanted == self.set && self.asked_ns + CHECK_EVERY_NS <= now_ns
    }

    pub(super) fn has_to_find(&self, held_ns: Option<u64>, now_ns: u64) -> bool {
        let may_be_loaded = self.unloaded_ns.is_none_or(|unloaded_ns| {
            held_ns.map_or(unloaded_ns + CHECK_EVERY_NS <= now_ns, |held_ns| unloaded_ns < held_ns)
        });
        may_be_loaded && (self.search_from.is_some() || !self.candidates.is_empty())
    }

    pub(super) fn lacks_some(&self) -> bool {
        self.wanted.iter().any(|wanted| !self.set.contains(wanted))
    }

    /// Whether some code that matches may lack its watchpoint.
    pub(super) fn is_behind(&self) -> bool {
        matches!(self.step, Step::Finding | Step::Setting)
            || self.search_from.is_some()
            || !self.candidates.is_empty()
            || self.obstacle.is_some()
            || self.lacks_some()
    }

    /// A loader may stop for a library before it has prepared it, and not again until that has run the code in its data.
    pub(super) fn has_missed(&self, found: &FoundCode) -> bool {
        self.unloaded_ns.is_some()
            && found.has_started
            && found.watchpoints.iter().any(|watchpoint| !self.examined.contains(&watchpoint.code))
    }

    pub(super) fn begin_finding(
        &mut self,
        instance: Box<Instance>,
        matches: Vec<String>,
        now_ns: u64,
    ) -> CodeSearch {
        let is_check = self.search_from.is_none() && self.candidates.is_empty();
        (self.step, self.asked_ns) = (if is_check { Step::Checking } else { Step::Finding }, now_ns);
        self.examined = std::mem::take(&mut self.candidates);
        let candidates =
            self.wanted.iter().map(|wanted| wanted.code).chain(self.examined.iter().copied()).collect();
        CodeSearch { instance, matches, candidates, search_from: self.search_from }
    }

    pub(super) fn found(&mut self, found: Result<FoundCode, Failure>, heritages: &mut Heritages) {
        let is_check = std::mem::replace(&mut self.step, Step::Idle) == Step::Checking;
        match found {
            Err(_) if is_check => {}
            // Another function at the same address is yet to be reported.
            Ok(found) if is_check => self.wanted.retain(|wanted| found.watchpoints.contains(wanted)),
            Err(failure) => self.obstacle = Some(format!("its memory could not be searched ({failure})")),
            Ok(FoundCode { is_loaded: false, .. }) => {
                self.unloaded_ns = Some(self.asked_ns);
                self.candidates.append(&mut self.examined);
            }
            Ok(found) if found.watchpoints.len() > DEBUG_REGISTERS => self.obstacle = Some(TOO_MANY.into()),
            Ok(found) => {
                (self.wanted, self.unloaded_ns) = (found.watchpoints, None);
                if self.search_from.is_some() && found.search_from.is_none() {
                    heritages.0.entry(self.lineage).or_insert(Heritage::Among(HashSet::default()));
                    heritages.add(
                        self.lineage,
                        self.wanted.iter().map(|wanted| wanted.code).chain(self.candidates.iter().copied()),
                    );
                }
                self.search_from = self.search_from.and(found.search_from);
            }
        }
    }
}

/// What a fork keeps of an interpreter.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Lineage {
    pub(super) binary: BinaryId,
    pub(super) code_type: u64,
}

/// What a held process of some lineage may have inherited.
pub(super) enum Heritage {
    /// At most these code objects, so that it needs no search.
    Among(HashSet<u64>),
    TooMany,
    Unknown,
}

#[derive(Default)]
pub(super) struct Heritages(HashMap<Lineage, Heritage>);

impl Heritages {
    pub(super) fn of(&self, lineage: Lineage) -> Option<&Heritage> {
        self.0.get(&lineage)
    }

    /// One of its processes no longer reports new code.
    pub(super) fn lose_track(&mut self, lineage: Lineage, has_too_many: bool) {
        self.0.insert(lineage, if has_too_many { Heritage::TooMany } else { Heritage::Unknown });
    }

    fn add(&mut self, lineage: Lineage, codes: impl IntoIterator<Item = u64>) {
        if let Some(Heritage::Among(known)) = self.0.get_mut(&lineage) {
            known.extend(codes);
            if known.len() > MOST_CANDIDATES {
                self.lose_track(lineage, false);
            }
        }
    }
}
