//! A trace's hits, and the events that they become once their frames have names.

use std::sync::Arc;
use std::time::Instant;

use profiler_proto::v1::TraceEvent;
use profiler_report::{Kind, Matcher};

use crate::store::RECORDING_PATIENCE;
use crate::symbolize::{Site, SiteFrame, Stage};

/// A caller lies within this many sites of its callee, however many helpers are between.
pub(super) const KEPT_SITES: usize = 48;
const WRAPPER: &str = " (wrapper)";

pub(super) enum Hit {
    /// `sites` runs from the leaf.
    At {
        pid: u32,
        tid: u32,
        sites: Vec<Arc<Site>>,
        operation: Option<Arc<(String, String)>>,
    },
    Gap(String),
}

impl Hit {
    /// `None` if neither the function nor its caller is wanted.
    pub(super) fn into_event(self, matcher: &Matcher) -> Option<TraceEvent> {
        let (pid, tid, sites, operation) = match self {
            Self::At { pid, tid, sites, operation } => (pid, tid, sites, operation),
            Self::Gap(gap) => return Some(TraceEvent { gap, ..TraceEvent::default() }),
        };
        let every = Matcher::new(&[]);
        let is_shown = |frame: &&SiteFrame| every.counts(&frame.function) || matcher.counts(&frame.function);
        let deadline = Instant::now() + RECORDING_PATIENCE;
        let frames =
            || sites.iter().flat_map(|site| site.await_frames(deadline).unwrap_or_default().iter().rev());
        let leaf = frames().find(is_shown)?;
        let event = |at: Option<&SiteFrame>, operation: &str, detail: &str| TraceEvent {
            pid,
            tid,
            module: at.map(|at| at.function.module.clone()).unwrap_or_default(),
            line: at.map_or(0, |at| at.line),
            function: at.map(|at| at.function.name.clone()).unwrap_or_default(),
            operation: operation.into(),
            detail: detail.trim_end_matches(WRAPPER).into(),
            gap: String::new(),
        };
        if let Some((operation, detail)) = operation.as_deref() {
            return Some(event(Some(leaf), operation, detail));
        }
        let is_own_entry = |frame: &&SiteFrame| {
            frame.function == leaf.function && frame.stage < Stage::Body && frame.stage < leaf.stage
        };
        let mut callers =
            frames().skip_while(|frame| !std::ptr::eq(*frame, leaf)).skip(1).skip_while(is_own_entry);
        let caller = callers.find(|frame| {
            let is_native_call = leaf.function.kind() == Kind::Native && !frame.function.plumbing;
            is_native_call || (is_shown(frame) && !frame.function.name.ends_with(WRAPPER))
        });
        let is_wanted =
            matcher.counts(&leaf.function) || caller.is_some_and(|caller| matcher.counts(&caller.function));
        is_wanted.then(|| event(caller, "Call", &leaf.function.name))
    }
}
