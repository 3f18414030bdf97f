//! The API's probing sessions.

use std::sync::{Arc, Weak};

use foldhash::HashMap;
use profiler_kernel::clock;
use profiler_model::budget::Budget;
use profiler_model::inspection::ProbeSpec;
use profiler_model::mark::unmarked;
use profiler_model::time::Moment;
use profiler_model::{Caller, Matcher, Pid, SampleTypes, SessionId};
use profiler_pipeline::{Answer, CallCounts, ProbeOrder, Purpose, Request, SessionSpec, Targets, TraceEvent};
use profiler_proto::v1::probe_event::Event;
use profiler_proto::v1::{
    self, CallRow, CallsChunk, CallsSummary, ProbeEvent, ProbeId, ProbeRequest, ReadCallsRequest, Trace,
};
use profiler_report::{Calls, Labeller, Profile, chunks, profile_of, without_needless_marks};
use prost::Message as _;
use tokio::sync::Mutex;
use tokio::sync::mpsc;
use tonic::{Response, Status};

use super::delivery::{Deliveries, Loss, Stream};
use super::queries::Queries;
use crate::clients::{Requests, Session};

const MAX_GLOBS: usize = 256;
const MAX_GLOB_BYTES: usize = 1024;
/// Of the timer beside the probes, from which the times come.
const TIMER_HZ: u32 = 1999;
const ROWS_IN_CHUNK: usize = 64;

pub(super) struct Probes {
    pub(super) requests: Requests,
    pub(super) labeller: Arc<dyn Labeller>,
    pub(super) budget: Budget,
    pub(super) queries: Queries,
    pub(super) deliveries: Deliveries,
    pub(super) readings: Readings,
}

/// A session is read by one call at a time, since each holds a copy of its counts until it has been accounted for.
#[derive(Default)]
pub(super) struct Readings(std::sync::Mutex<HashMap<u32, Weak<Mutex<()>>>>);

impl Readings {
    fn of(&self, session: u32) -> Arc<Mutex<()>> {
        let mut all = self.0.lock().expect("nothing panics with the lock");
        all.retain(|_, lock| lock.strong_count() > 0);
        let lock = all.get(&session).and_then(Weak::upgrade).unwrap_or_default();
        all.insert(session, Arc::downgrade(&lock));
        lock
    }
}

impl Probes {
    /// The session can be read for as long as its client keeps the stream.
    pub(super) async fn start(
        &self,
        owner: Caller,
        request: ProbeRequest,
    ) -> Result<Stream<ProbeEvent>, Status> {
        let Session { id, mut answers, .. } = self.requests.begin(spec_of(owner, request)?).await?;
        let (client, stream) = mpsc::channel(1);
        tokio::spawn(async move {
            // One for the session, so that its times stay in order if the clock is set.
            let start = clock::now();
            let mut next = Ok(Event::Started(ProbeId { id: id.0 }));
            loop {
                let has_failed = next.is_err();
                if client.send(next.map(|event| ProbeEvent { event: Some(event) })).await.is_err()
                    || has_failed
                {
                    return;
                }
                next = tokio::select! {
                    event = answers.next(|answer| event_of(answer, start)) => event.map_err(Status::from),
                    () = client.closed() => return,
                };
            }
        });
        Ok(stream.into())
    }

    pub(super) async fn order(
        &self,
        caller: Caller,
        id: u32,
        order: ProbeOrder,
    ) -> Result<Response<v1::Done>, Status> {
        self.requests.order(Request::Probing(SessionId(id), caller, order)).await?;
        Ok(Response::new(v1::Done {}))
    }

    pub(super) async fn calls(
        &self,
        caller: Caller,
        request: ReadCallsRequest,
    ) -> Result<Response<Stream<CallsChunk>>, Status> {
        let (identity, labeller) = (caller.identity.clone(), self.labeller.clone());
        let reading = self.readings.of(request.id);
        let _reading = reading.lock().await;
        let read = Request::Probing(SessionId(request.id), caller, ProbeOrder::Read);
        let counts = self
            .requests
            .ask(read, |answer| if let Answer::Calls(counts) = answer { Some(*counts) } else { None })
            .await?;
        let account = move || account(counts, &*labeller, request.stacks);
        let (summary, rows, stacks) = self.queries.in_turn(&identity, account).await?;

        let reservation = self.budget.reservation(&identity);
        let (client, response) = self.deliveries.stream(Loss::Session);
        tokio::spawn(async move {
            // A row takes several times its encoding.
            let bytes = rows.iter().map(|row| 4 * row.encoded_len()).sum::<usize>()
                + stacks.as_ref().map_or(0, Profile::bytes);
            let summary = CallsChunk { summary: Some(summary), ..CallsChunk::default() };
            let (mut rows, mut stacks) = (rows.chunks(ROWS_IN_CHUNK), stacks.as_ref().map(chunks::split));
            let rest = std::iter::from_fn(move || match rows.next() {
                Some(rows) => Some(CallsChunk { rows: rows.to_vec(), ..CallsChunk::default() }),
                None => Some(CallsChunk { stacks: Some(stacks.as_mut()?.next()?), ..CallsChunk::default() }),
            });
            client.finish(std::iter::once(summary).chain(rest), bytes, reservation).await;
        });
        Ok(response)
    }
}

fn spec_of(owner: Caller, request: ProbeRequest) -> Result<SessionSpec, Status> {
    let ProbeRequest { pid, matches, trace, held, duration_ns, budget_ns, uprobes_only, skip_builtins } =
        request;
    if matches.len() > MAX_GLOBS || matches.iter().any(|glob| glob.len() > MAX_GLOB_BYTES) {
        return Err(Status::invalid_argument(format!(
            "there may be {MAX_GLOBS} globs at most, of {MAX_GLOB_BYTES} bytes each"
        )));
    }
    // Code is found by its own name, so all namesakes are counted.
    let matches = matches.iter().map(|glob| unmarked(glob).into()).collect();
    let [duration_ns, budget_ns] = [duration_ns, budget_ns].map(|ns| (ns != 0).then_some(ns));
    Ok(SessionSpec {
        owner,
        targets: Targets::Trees(vec![Pid(pid)]),
        frequency_hz: TIMER_HZ,
        types: SampleTypes::CPU,
        duration_ns,
        purpose: Purpose::Probing {
            spec: ProbeSpec { matches, trace, held, uprobes_only, skips_builtins: skip_builtins || trace },
            budget_ns,
        },
    })
}

fn event_of(answer: Answer, start: Moment) -> Option<Event> {
    match answer {
        Answer::Trace(events) => Some(Event::Trace(Trace {
            events: events.into_iter().map(|event| trace_event(event, start)).collect(),
            remarks: Vec::new(),
        })),
        Answer::Remarks(remarks) => Some(Event::Trace(Trace { events: Vec::new(), remarks })),
        Answer::ProbesEnded(reason) => Some(Event::Ended(reason.into())),
        _ => None,
    }
}

fn trace_event(event: TraceEvent, start: Moment) -> v1::TraceEvent {
    match event {
        TraceEvent::Step { time_ns, pid, tid, function, line, operation, detail } => {
            let (module, function) = function
                .map(|function| (function.module.clone(), unmarked(&function.name).into()))
                .unwrap_or_default();
            v1::TraceEvent {
                pid: pid.0,
                tid: tid.0,
                module,
                function,
                line,
                operation,
                detail: unmarked(&detail).into(),
                gap: String::new(),
                time_unix_ns: start.to_unix_ns(time_ns),
            }
        }
        TraceEvent::Gap(gap) => v1::TraceEvent { gap, ..v1::TraceEvent::default() },
    }
}

fn account(
    counts: CallCounts,
    labeller: &dyn Labeller,
    wants_stacks: bool,
) -> (CallsSummary, Vec<CallRow>, Option<Profile>) {
    let CallCounts { hits, time, matches, skips_builtins, doubts, ended, period_ns, overhead_ns } = counts;
    let [hits, time] = [hits, time].map(|windows| profile_of(&windows, labeller));
    let [hits, time] = without_needless_marks([hits, time]);
    let calls = Calls { hits: &hits, time: &time, matcher: &Matcher::new(&matches) };
    let mut rows = calls.rows(|function| doubts.about(function, false));
    for row in rows.iter_mut().filter(|row| row.counts.is_some_and(|counts| counts.primitive < counts.ncalls))
    {
        // Only the rows tell which functions recur, and some doubts do not hold for those.
        let Some(function) = &row.function else { continue };
        let [all, standing] = [false, true].map(|is_recursive| doubts.about(function, is_recursive));
        row.inexact.retain(|reason| standing.contains(reason) || !all.contains(reason));
    }
    let summary = CallsSummary {
        start_unix_ns: time.coverage.start_unix_ns,
        end_unix_ns: time.coverage.end_unix_ns,
        ended: ended.unwrap_or_default().into(),
        period_ns,
        total_ns: time.total().ns,
        overhead_ns,
        notes: doubts.notes,
        remarks: doubts
            .remarks
            .into_iter()
            .chain(calls.remark_on_unseen_builtins().filter(|_| !skips_builtins))
            .collect(),
    };
    (summary, rows, wants_stacks.then(|| calls.stacks()))
}
