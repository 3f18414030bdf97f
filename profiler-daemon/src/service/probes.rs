//! The API's probing sessions.

use profiler_proto::v1::{CallsChunk, ProbeEvent, ProbeRequest, ReadCallsRequest};
use profiler_report::{Calls, Matcher, Profile, chunks};
use prost::Message as _;
use tokio::sync::{mpsc, oneshot};
use tonic::{Request, Response, Status};

use super::Service;
use super::delivery::{Loss, Stream};
use crate::engine::{Caller, Message, Order, ProbingRequest, Question, Reading, Refusal};
use crate::probe::Wish;
use crate::runtime::machine::Doubt;

const MAX_GLOBS: usize = 256;
const MAX_GLOB_BYTES: usize = 1024;
/// Messages of a trace that may wait for a slow client.
const BACKLOG: usize = 1024;
const ROWS_IN_CHUNK: usize = 64;

impl Service {
    /// A remote client that may probe at all may probe any process.
    fn prober<T>(&self, request: &Request<T>) -> Result<Caller, Status> {
        Some(self.caller(request)?).filter(|caller| caller.uid().is_some() || caller.is_trusted).ok_or_else(
            || {
                Status::permission_denied(
                    "this daemon starts no probes over TCP: that needs its --allow-remote-probes",
                )
            },
        )
    }

    pub(super) async fn start_probing(
        &self,
        request: Request<ProbeRequest>,
    ) -> Result<Stream<ProbeEvent>, Status> {
        let caller = self.prober(&request)?;
        let ProbeRequest { pid, matches, trace, held, duration_ns, budget_ns } = request.into_inner();
        if matches.len() > MAX_GLOBS || matches.iter().any(|glob| glob.len() > MAX_GLOB_BYTES) {
            return Err(Status::invalid_argument(format!(
                "there may be {MAX_GLOBS} globs at most, of {MAX_GLOB_BYTES} bytes each"
            )));
        }
        let [duration_ns, budget_ns] = [duration_ns, budget_ns].map(|ns| (ns != 0).then_some(ns));
        let (wish, (events, stream)) = (Wish { matches, trace, held }, mpsc::channel(BACKLOG));
        self.ask(|started| {
            Message::Probe(ProbingRequest {
                pid,
                wish,
                caller,
                duration_ns,
                budget_ns,
                started: Some(started),
                events,
            })
        })
        .await??;
        Ok(stream.into())
    }

    pub(super) async fn order<R, T>(
        &self,
        request: &Request<R>,
        id: u32,
        order: impl FnOnce(oneshot::Sender<Result<T, Refusal>>) -> Order,
    ) -> Result<T, Status> {
        let caller = self.prober(request)?;
        Ok(self.ask(|reply| Message::Ask(Question::Probing(id, caller, order(reply)))).await??)
    }

    pub(super) async fn calls(
        &self,
        request: Request<ReadCallsRequest>,
    ) -> Result<Response<Stream<CallsChunk>>, Status> {
        let ReadCallsRequest { id, stacks } = *request.get_ref();
        let Reading { hits, time, matches, mut doubts, mut summary } =
            self.order(&request, id, Order::Read).await?;
        let labeller = self.labeller.clone();
        let account = move || {
            hits.doubts(|function, doubt| doubts.add_about(function, doubt.reason()));
            let (hits, time) = (hits.into_profile(&labeller), time.into_profile(&labeller));
            let calls = Calls { hits: &hits, time: &time, matcher: &Matcher::new(&matches) };
            let mut rows = calls.rows(|function| doubts.about(function));
            for row in rows
                .iter_mut()
                .filter(|row| row.counts.is_some_and(|counts| counts.primitive < counts.ncalls))
            {
                row.inexact.retain(|reason| reason != Doubt::Small.reason());
            }
            (time.total().ns, rows, stacks.then(|| calls.stacks()))
        };
        let (rows, stacks);
        let caller = self.caller(&request)?.identity;
        (summary.total_ns, rows, stacks) = self.queries.in_turn(&caller, account).await?;

        let reservation = self.budget.reservation(&caller);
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
