//! Which binaries of which processes a session has probed.

use std::sync::Arc;

use bytemuck::Contiguous;
use foldhash::{HashMap, HashSet};
use profiler_common::maps::SessionKey;
use profiler_common::probe::{Probe, ProbeKind};
use profiler_report::{Function, Kind};

use crate::binary::Binary;
use crate::clock::SECOND;
use crate::probe::Plan;
use crate::probe::keeper::Keeper;
use crate::symbolize::{Site, SiteFrame};

/// A held process that has not asked for its probes by now was not held.
const HOLD_NS: u64 = SECOND;
const LATE: &str = "it ran for a moment before it was probed, in a new process or library: count a command rather than a pid";

/// What a hit at one site means.
pub(super) struct Meaning {
    /// `None` where the walk names the function: in the interpreter.
    pub(super) frames: Option<Arc<Site>>,
    pub(super) operation: Option<Arc<(String, String)>>,
}

/// Why counts may be wrong.
#[derive(Clone, Default)]
pub(crate) struct Doubts {
    by_function: HashMap<Function, Vec<String>>,
    by_kind: HashMap<Kind, Vec<String>>,
    about_all: Vec<String>,
    pub(crate) notes: Vec<String>,
}

pub(super) fn add_once(list: &mut Vec<String>, text: &str) {
    if !list.iter().any(|other| other == text) {
        list.push(text.into());
    }
}

impl Doubts {
    pub(super) fn add_about_all(&mut self, reason: &str) {
        add_once(&mut self.about_all, reason);
        add_once(&mut self.notes, reason);
    }

    pub(super) fn add_about_kind(&mut self, kind: Kind, reason: &str) {
        add_once(self.by_kind.entry(kind).or_default(), reason);
    }

    pub(crate) fn add_about(&mut self, function: &Function, reason: &str) {
        add_once(self.by_function.entry(function.clone()).or_default(), reason);
    }

    pub(crate) fn about(&self, function: &Function) -> Vec<String> {
        let of_kind = self.by_kind.get(&function.kind()).into_iter().flatten();
        self.by_function
            .get(function)
            .into_iter()
            .flatten()
            .chain(of_kind)
            .chain(&self.about_all)
            .cloned()
            .collect()
    }
}

struct Planned {
    path: String,
    /// The file offset, kind and meaning of each site.
    sites: Vec<(u64, ProbeKind, u32)>,
}

#[derive(Default)]
pub(super) struct Attachments {
    /// By binary. `None` while a worker makes it.
    plans: HashMap<u64, Option<Planned>>,
    pub(super) meanings: Vec<Meaning>,
    /// Each a binary and a file offset.
    pub(super) in_probe: HashSet<(u64, u64)>,
    /// Each a process and a binary that has its probes, or needs none.
    attached: HashSet<(u32, u64)>,
    /// Since when each has been mapped without its probes.
    waiting: HashMap<(u32, u64), u64>,
    /// Binaries that ran without probes before they had a plan.
    missed: HashSet<u64>,
    pub(super) doubts: Doubts,
    pub(super) has_compiled: bool,
}

/// When a process gets the probes that it lacks.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Occasion {
    /// Now, and it misses nothing: it is stopped, or the session has yet to begin.
    InTime,
    /// Now, though it is running.
    Late,
    /// When it asks, which it is about to.
    Held,
}

impl Attachments {
    /// True the first time, when the caller must have a plan made.
    pub(super) fn needs_plan(&mut self, binary: &Binary) -> bool {
        !self.plans.contains_key(&binary.id) && self.plans.insert(binary.id, None).is_none()
    }

    pub(super) fn is_planning(&self) -> bool {
        self.plans.values().any(Option::is_none)
    }

    pub(super) fn planned(&mut self, binary: u64, path: String, plan: Plan, is_trace: bool) {
        self.in_probe.extend(plan.in_probe.iter().map(|offset| (binary, *offset)));
        plan.notes.iter().for_each(|note| add_once(&mut self.doubts.notes, &format!("{path}: {note}")));
        for (function, doubt) in plan.doubts {
            if is_trace {
                self.doubts.notes.push(format!("calls of {} may be missing: {doubt}", function.name));
            }
            self.doubts.add_about(&function, &doubt);
        }
        let sites = plan.sites.into_iter().filter_map(|site| {
            let kind = ProbeKind::from_integer(site.kind)?;
            self.has_compiled |= !site.frames.is_empty() || kind == ProbeKind::Enter;
            let frames = site.frames.into_iter().map(|(function, stage, line)| SiteFrame {
                stage,
                ..SiteFrame::new(Arc::new(function), line)
            });
            let frames: Vec<SiteFrame> = frames.collect();
            self.meanings.push(Meaning {
                frames: (!frames.is_empty()).then(|| Site::with(frames)),
                operation: site.operation.map(Arc::new),
            });
            Some((site.position, kind, self.meanings.len() as u32 - 1))
        });
        let sites = sites.collect();
        self.plans.insert(binary, Some(Planned { path, sites }));
        if self.missed.remove(&binary) {
            self.doubt(binary, LATE);
        }
    }

    /// Gives a process the probes of one of its binaries. True if nothing is left to do.
    pub(super) fn attach(
        &mut self,
        (session, keeper): (SessionKey, &mut Keeper),
        pid: u32,
        binary: &Binary,
        occasion: Occasion,
        now_ns: u64,
    ) -> bool {
        let key = (pid, binary.id);
        if self.attached.contains(&key) {
            return true;
        }
        let since_ns = *self.waiting.entry(key).or_insert(now_ns);
        let Some(Some(planned)) = self.plans.get(&binary.id) else { return false };
        if occasion == Occasion::Held && now_ns < since_ns + HOLD_NS && !planned.sites.is_empty() {
            return false;
        }
        let probes: Vec<_> = planned
            .sites
            .iter()
            .map(|(offset, kind, site)| (*offset, Probe::new(session, pid, *kind, *site)))
            .collect();
        let attached = (!probes.is_empty())
            .then(|| keeper.attach(&binary.file.descriptor_path(), pid, &probes))
            .transpose();
        self.waiting.remove(&key);
        match &attached {
            Err(error) if error.raw_os_error() != Some(libc::ESRCH) => {
                self.doubt(binary.id, &format!("the kernel refused its probes ({error})"))
            }
            _ if occasion != Occasion::InTime => self.doubt(binary.id, LATE),
            _ => {}
        }
        self.attached.insert(key);
        true
    }

    /// Casts doubt on all that a binary's probes count.
    fn doubt(&mut self, binary: u64, reason: &str) {
        let Some(Some(planned)) = self.plans.get(&binary) else {
            self.missed.insert(binary);
            return;
        };
        for (_, kind, site) in planned.sites.iter().filter(|(_, kind, _)| *kind != ProbeKind::Hold) {
            match self.meanings[*site as usize].frames.as_ref().and_then(|site| site.frames().last()) {
                Some(frame) => self.doubts.add_about(&frame.function, reason),
                None if *kind == ProbeKind::Enter => self.doubts.add_about_kind(Kind::Scheme, reason),
                None => self.doubts.add_about_kind(Kind::Python, reason),
            }
        }
        if planned.sites.iter().any(|(_, kind, _)| *kind != ProbeKind::Hold) {
            add_once(&mut self.doubts.notes, &format!("{}: {reason}", planned.path));
        }
    }

    /// Forgets the processes that are gone, and gives those of them that had their probes.
    pub(super) fn keep_only(&mut self, is_alive: impl Fn(u32) -> bool) -> HashSet<u32> {
        for ((_, binary), _) in self.waiting.extract_if(|(pid, _), _| !is_alive(*pid)).collect::<Vec<_>>() {
            self.doubt(binary, LATE);
        }
        self.attached.extract_if(|(pid, _)| !is_alive(*pid)).map(|(pid, _)| pid).collect()
    }
}
