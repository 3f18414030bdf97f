//! A trace's hits, and the events that they become once their frames have names.

use std::rc::Rc;

use profiler_model::inspection::Operation;
use profiler_model::time::SECOND;
use profiler_model::{Kind, Matcher, Pid, Stage, Tid, WRAPPER};

use crate::protocol::TraceEvent;
use crate::sites::{Site, SiteFrame};

/// A caller lies within this many sites of its callee, however many helpers are between.
const KEPT_SITES: usize = 48;
/// For the hits that wait for names.
const MOST_BYTES: usize = 64 << 20;
/// For one round, so that hits which have waited do not reach the client as one burst.
const MOST_EVENTS: usize = 8192;
/// How long a stalled worker is given to name them.
const PATIENCE_NS: u64 = 30 * SECOND;

struct Step {
    pid: Pid,
    tid: Tid,
    /// From the leaf.
    sites: Box<[Rc<Site>]>,
    operation: Option<Rc<Operation>>,
}

enum Hit {
    Step(Step),
    Gap(String),
    /// So many in a row, for want of room or of names.
    Dropped(u64),
}

impl Hit {
    fn bytes(&self) -> usize {
        2 * size_of::<(u64, Self)>() + if let Self::Step(step) = self { size_of_val(&*step.sites) } else { 0 }
    }
}

pub(super) struct Trace {
    matcher: Matcher,
    /// Each with its time.
    hits: Vec<(u64, Hit)>,
    pub(super) bytes: usize,
    pub(super) limit_bytes: usize,
}

impl Trace {
    pub(super) fn new(matches: &[String]) -> Self {
        Self { matcher: Matcher::new(matches), hits: Vec::new(), bytes: 0, limit_bytes: 0 }
    }

    pub(super) fn has_any_until(&self, time_ns: u64) -> bool {
        self.hits.first().is_some_and(|(first_ns, _)| *first_ns <= time_ns)
    }

    fn push(&mut self, time_ns: u64, hit: Hit) {
        self.bytes += hit.bytes();
        self.hits.push((time_ns, hit));
    }

    fn push_if_room(&mut self, time_ns: u64, hit: impl FnOnce() -> Hit) {
        match self.hits.last_mut() {
            _ if self.bytes < self.limit_bytes.min(MOST_BYTES) => self.push(time_ns, hit()),
            Some((_, Hit::Dropped(count))) => *count += 1,
            _ => self.push(time_ns, Hit::Dropped(1)),
        }
    }

    /// `sites` runs from the root, and is `None` if the function that was entered is unknown.
    pub(super) fn add(
        &mut self,
        time_ns: u64,
        (pid, tid): (Pid, Tid),
        sites: Option<&[Rc<Site>]>,
        operation: Option<Rc<Operation>>,
    ) {
        self.push_if_room(time_ns, || match sites {
            Some(sites) => Hit::Step(Step {
                pid,
                tid,
                sites: sites.iter().rev().take(KEPT_SITES).cloned().collect(),
                operation,
            }),
            None => Hit::Gap("a call whose function could not be read".into()),
        });
    }

    pub(super) fn add_gap(&mut self, time_ns: u64, gap: String) {
        self.push(time_ns, Hit::Gap(gap));
    }

    /// In order, the events from before `until_ns`, up to the first whose names can still be expected.
    pub(super) fn take_events(&mut self, until_ns: u64, now_ns: u64, may_wait: bool) -> Vec<TraceEvent> {
        // A hit that waited for a table comes after later ones.
        if !self.hits.is_sorted_by_key(|(time_ns, _)| *time_ns) {
            self.hits.sort_by_key(|(time_ns, _)| *time_ns);
        }
        let ready = self.hits.iter().take_while(|(time_ns, hit)| {
            let awaits_names =
                |step: &Step| may_wait && step.sites.iter().any(|site| site.awaits_name(now_ns, PATIENCE_NS));
            *time_ns < until_ns && !matches!(hit, Hit::Step(step) if awaits_names(step))
        });
        let (ready, mut events, mut dropped) =
            (ready.take(if may_wait { MOST_EVENTS } else { usize::MAX }).count(), Vec::new(), 0);
        let gap = |dropped: &mut u64| {
            (*dropped > 0).then(|| {
                TraceEvent::Gap(format!(
                    "{} events were lost: their names came too late",
                    std::mem::take(dropped)
                ))
            })
        };
        for (time_ns, hit) in self.hits.drain(..ready) {
            self.bytes -= hit.bytes();
            match hit {
                Hit::Dropped(count) => dropped += count,
                Hit::Step(step) if step.sites.iter().any(|site| site.frames().is_none()) => dropped += 1,
                Hit::Step(step) => events
                    .extend(gap(&mut dropped).into_iter().chain(step.into_event(time_ns, &self.matcher))),
                Hit::Gap(text) => events.extend(gap(&mut dropped).into_iter().chain([TraceEvent::Gap(text)])),
            }
        }
        events.extend(gap(&mut dropped));
        events
    }
}

impl Step {
    /// `None` if neither the function nor its caller is wanted.
    fn into_event(self, time_ns: u64, matcher: &Matcher) -> Option<TraceEvent> {
        let every = Matcher::new(&[]);
        let is_shown = |frame: &&SiteFrame| every.counts(&frame.function) || matcher.counts(&frame.function);
        let mut frames = self.sites.iter().flat_map(|site| site.frames().unwrap_or_default().iter().rev());
        let leaf = frames.find(is_shown)?;
        let event = |at: Option<&SiteFrame>, operation: &str, detail: &str| TraceEvent::Step {
            time_ns,
            pid: self.pid,
            tid: self.tid,
            function: at.map(|at| at.function.clone()),
            line: at.map_or(0, |at| at.line),
            operation: operation.into(),
            detail: detail.trim_end_matches(WRAPPER).into(),
        };
        if let Some(operation) = &self.operation {
            return Some(event(Some(leaf), &operation.name, &operation.detail));
        }
        let is_own_entry = |frame: &&SiteFrame| {
            frame.function == leaf.function && frame.stage < Stage::Body && frame.stage < leaf.stage
        };
        let caller = frames.skip_while(is_own_entry).find(|frame| {
            let is_native_call = leaf.function.kind() == Kind::Native && !frame.function.plumbing;
            is_native_call || (is_shown(frame) && !frame.function.name.ends_with(WRAPPER))
        });
        let is_wanted =
            matcher.counts(&leaf.function) || caller.is_some_and(|caller| matcher.counts(&caller.function));
        is_wanted.then(|| event(caller, "Call", &leaf.function.name))
    }
}
