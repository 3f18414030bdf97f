//! The gRPC API.

mod caller;
mod limited;
mod listen;
mod monitoring;
mod probes;
mod remote;
mod socket;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use profiler_history::Query;
use profiler_proto::MAX_FREQUENCY_HZ;
use profiler_proto::v1::profiler_server::Profiler;
use profiler_proto::v1::record_event::Event;
use profiler_proto::v1::record_request::Target;
use profiler_proto::v1::{
    self, Done, GetProfileRequest, GetStatusRequest, GetTableRequest, Mode, ProfileChunk, RecordEvent,
    RecordRequest, StopRecordingRequest, StopRecordingResponse, Table,
};
use profiler_report::{DEFAULT_ROWS, Key, Profile, Selector, chunks};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Request, Response, Status};

pub(crate) use self::listen::{Listeners, serve};
pub use self::remote::RemoteAccess;
pub(crate) use self::socket::Socket;
use crate::clock;
use crate::engine::{Inbox, Message, Order, Question, RecordingRequest, Refusal};
use crate::export::Reports;
use crate::labels::{Labeller, Pods};
use crate::process::{RollCall, Targets};
use crate::store::{Past, Snapshot};

const DEFAULT_RECORD_HZ: u32 = 997;
/// Queries that build a profile at once. More wait their turn.
const CONCURRENT_QUERIES: usize = 2;
/// For one query's profile. Its view and its table take as much again.
const QUERY_BYTES: usize = 256 << 20;

const SLOWEST_CLIENT: std::time::Duration = std::time::Duration::from_secs(30);

type Stream<T> = ReceiverStream<Result<T, Status>>;

#[derive(Clone)]
pub(crate) struct Service {
    engine: Inbox,
    labeller: Labeller,
    exports: Reports,
    builders: Arc<Semaphore>,
    allows_remote_probes: bool,
}

fn stopping(_: impl std::error::Error) -> Status {
    Status::unavailable("the daemon is stopping")
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        let code = match refusal {
            Refusal::NoSuchProcess(_) | Refusal::NoSuchRecording(_) | Refusal::NoSuchSession(_) => {
                Code::NotFound
            }
            Refusal::OutOfScope | Refusal::NotYours(_) | Refusal::NotOwner(..) => Code::PermissionDenied,
            Refusal::TooMany(_) => Code::ResourceExhausted,
            Refusal::Traced { .. } | Refusal::EndedEarly(_) | Refusal::Kernel(_) => Code::FailedPrecondition,
        };
        Self::new(code, refusal.to_string())
    }
}

impl Service {
    pub(crate) fn new(
        engine: Inbox,
        labeller: Labeller,
        exports: Reports,
        allows_remote_probes: bool,
    ) -> Self {
        Self {
            engine,
            labeller,
            exports,
            builders: Arc::new(Semaphore::new(CONCURRENT_QUERIES)),
            allows_remote_probes,
        }
    }

    async fn ask<T>(&self, message: impl FnOnce(oneshot::Sender<T>) -> Message) -> Result<T, Status> {
        let (reply, answer) = oneshot::channel();
        self.engine.send(message(reply));
        answer.await.map_err(stopping)
    }

    /// A query that is dropped, as when its client goes, stops reading.
    async fn history<T: Send + 'static>(
        &self,
        request: GetProfileRequest,
        keeps_threads: bool,
        read: impl FnOnce(Past, Query, &Labeller) -> profiler_history::Result<T> + Send + 'static,
    ) -> Result<(T, OwnedSemaphorePermit), Status> {
        let mut filter = request.filter.unwrap_or_default();
        filter.set_mode(filter.mode().max(Mode::Cpu));
        let selector = Selector::new(filter).map_err(|error| Status::invalid_argument(error.to_string()))?;
        let until = if request.until_unix_ns == 0 { clock::unix_ns() } else { request.until_unix_ns };
        let since = if request.since_unix_ns == 0 {
            until.saturating_sub(profiler_proto::DEFAULT_SPAN_NS)
        } else {
            request.since_unix_ns
        };
        if since >= until {
            return Err(Status::invalid_argument("the span of time ends before it begins"));
        }
        // Before the question, so that queries that wait their turn hold no windows.
        let turn = self.builders.clone().acquire_owned().await.map_err(stopping)?;
        let past = self.ask(|reply| Message::Ask(Question::History(since..until, reply))).await?;
        let past = past
            .ok_or_else(|| Status::failed_precondition("this daemon only records, and keeps no history"))?;
        let (cancel, labeller) = (CancelOnDrop::default(), self.labeller.clone());
        let is_cancelled = cancel.0.clone();
        let built = tokio::task::spawn_blocking(move || {
            let (span, selector, is_cancelled) = (since..until, &selector, &is_cancelled);
            let query = Query { span, selector, keeps_threads, most_bytes: QUERY_BYTES, is_cancelled };
            read(past, query, &labeller).map(|answer| (answer, turn))
        });
        built.await.map_err(stopping)?.map_err(|error| Status::resource_exhausted(error.to_string()))
    }

    pub(crate) async fn status(&self) -> Result<v1::Status, Status> {
        if self.engine.has_stalled() {
            return Err(Status::unavailable("sampling has stalled: see the daemon's log, and restart it"));
        }
        let mut status: v1::Status = self.ask(|reply| Message::Ask(Question::Status(reply))).await?;
        let (pods, problem) = self.labeller.pods.as_ref().map(Pods::report).unwrap_or_default();
        status.problems.extend(problem);
        let exporters = self.exports.now();
        let failing = exporters.iter().filter(|exporter| !exporter.failure.is_empty());
        status
            .problems
            .extend(failing.map(|each| format!("history waits for {}: {}", each.name, each.failure)));
        Ok(v1::Status { pods: pods as u32, exporters, ..status })
    }

    async fn in_turn<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Status> {
        let turn = self.builders.clone().acquire_owned().await.map_err(stopping)?;
        let built = tokio::task::spawn_blocking(move || (work(), turn));
        Ok(built.await.map_err(stopping)?.0)
    }
}

#[derive(Default)]
struct CancelOnDrop(Arc<AtomicBool>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

async fn send_chunks<T: Send + 'static>(
    profile: Profile,
    client: mpsc::Sender<Result<T, Status>>,
    wrap: fn(ProfileChunk) -> T,
) {
    for chunk in chunks::split(&profile) {
        if client.send_timeout(Ok(wrap(chunk)), SLOWEST_CLIENT).await.is_err() {
            // Or it would take what it has for the whole.
            let status = Status::deadline_exceeded("the client was too slow to take the profile");
            return drop(tokio::spawn(async move { drop(client.send(Err(status)).await) }));
        }
    }
}

#[tonic::async_trait]
impl Profiler for Service {
    type GetProfileStream = Stream<ProfileChunk>;
    type RecordStream = Stream<RecordEvent>;
    type ProbeStream = Stream<v1::ProbeEvent>;
    type ReadCallsStream = Stream<v1::CallsChunk>;

    async fn probe(&self, request: Request<v1::ProbeRequest>) -> Result<Response<Self::ProbeStream>, Status> {
        self.start_probing(request).await.map(Response::new)
    }

    async fn read_calls(
        &self,
        request: Request<v1::ReadCallsRequest>,
    ) -> Result<Response<Self::ReadCallsStream>, Status> {
        self.calls(request).await.map(Response::new)
    }

    async fn clear_calls(&self, request: Request<v1::ProbeId>) -> Result<Response<Done>, Status> {
        self.order(&request, request.get_ref().id, Order::Clear).await.map(|()| Response::new(Done {}))
    }

    async fn stop_probes(&self, request: Request<v1::ProbeId>) -> Result<Response<Done>, Status> {
        self.order(&request, request.get_ref().id, Order::Stop).await.map(|()| Response::new(Done {}))
    }

    async fn await_probes(&self, request: Request<v1::AwaitProbesRequest>) -> Result<Response<Done>, Status> {
        let v1::AwaitProbesRequest { id, pid } = *request.get_ref();
        self.order(&request, id, |reply| Order::AwaitProbes(pid, reply))
            .await
            .map(|()| Response::new(Done {}))
    }

    async fn get_profile(
        &self,
        request: Request<GetProfileRequest>,
    ) -> Result<Response<Self::GetProfileStream>, Status> {
        let (profile, turn) = self.history(request.into_inner(), true, Past::into_profile).await?;
        let (client, stream) = mpsc::channel(2);
        // The turn lasts while the profile takes memory.
        tokio::spawn(async move {
            send_chunks(profile, client, |chunk| chunk).await;
            drop(turn);
        });
        Ok(Response::new(stream.into()))
    }

    async fn get_table(&self, request: Request<GetTableRequest>) -> Result<Response<Table>, Status> {
        let request = request.into_inner();
        let unknown = |error: prost::UnknownEnumValue| Status::invalid_argument(error.to_string());
        let by = Key { by: request.by.try_into().map_err(unknown)?, label: request.label };
        let view = request.frames.try_into().map_err(unknown)?;
        let sort = request.sort.try_into().map_err(unknown)?;
        let limit = if request.limit == 0 { DEFAULT_ROWS } else { request.limit as usize };
        let keeps_threads = by.is_of_threads();
        let rank = move |past: Past, query: Query, labeller: &Labeller| {
            let mut table = profiler_report::table(&past.into_profile(query, labeller)?.view(view), by, sort);
            profiler_report::keep_first_rows(&mut table, limit);
            Ok(table)
        };
        self.history(request.profile.unwrap_or_default(), keeps_threads, rank)
            .await
            .map(|(table, _)| Response::new(table))
    }

    async fn get_timeline(
        &self,
        request: Request<v1::GetTimelineRequest>,
    ) -> Result<Response<v1::Timeline>, Status> {
        let v1::GetTimelineRequest { profile, step_ns } = request.into_inner();
        let sum =
            move |past: Past, query: Query, labeller: &Labeller| past.into_timeline(query, labeller, step_ns);
        self.history(profile.unwrap_or_default(), false, sum)
            .await
            .map(|(timeline, _)| Response::new(timeline))
    }

    async fn record(&self, request: Request<RecordRequest>) -> Result<Response<Self::RecordStream>, Status> {
        let (caller, request) = (self.caller(&request)?, request.into_inner());
        let targets = match request.target {
            Some(Target::Pid(pid)) => Targets::Trees(vec![pid]),
            Some(Target::FutureChildrenOf(pid)) => Targets::FutureChildrenOf(pid),
            Some(Target::All(true)) => Targets::Everything,
            Some(Target::All(false)) | None => {
                return Err(Status::invalid_argument("the request names no target"));
            }
        };
        let frequency_hz = match request.frequency_hz {
            0 => DEFAULT_RECORD_HZ,
            hz @ ..=MAX_FREQUENCY_HZ => hz,
            _ => {
                return Err(Status::invalid_argument(format!(
                    "the frequency is above {MAX_FREQUENCY_HZ} Hz"
                )));
            }
        };
        let duration_ns = (request.duration_ns != 0).then_some(request.duration_ns);
        let has_waits = request.mode() == Mode::Wall;
        let (finished, result) = oneshot::channel();
        let begin = |started| {
            Message::Record(RecordingRequest {
                caller,
                targets,
                frequency_hz,
                has_waits,
                duration_ns,
                started,
                finished,
            })
        };
        let (id, frequency_hz) = self.ask(begin).await??;
        let roll_call = match request.target {
            Some(Target::Pid(pid)) if request.lists_threads => {
                Some(tokio::task::spawn_blocking(move || RollCall::begin(pid)).await.map_err(stopping)?)
            }
            _ => None,
        };

        let (client, stream) = mpsc::channel(2);
        let service = self.clone();
        tokio::spawn(async move {
            let _ = client.send(Ok(RecordEvent { event: Some(Event::Started(id)), frequency_hz })).await;
            let profile = async {
                let (snapshot, labeller): (Snapshot, _) =
                    (result.await.map_err(stopping)?, service.labeller.clone());
                if let Some(roll_call) = roll_call {
                    let threads =
                        tokio::task::spawn_blocking(move || roll_call.finish()).await.map_err(stopping)?;
                    let _ = client
                        .send(Ok(RecordEvent { event: Some(Event::Threads(threads)), frequency_hz: 0 }))
                        .await;
                }
                // Not in a query's turn: it may wait long for names.
                tokio::task::spawn_blocking(move || snapshot.into_profile(&labeller)).await.map_err(stopping)
            };
            let profile = tokio::select! {
                profile = profile => profile,
                () = client.closed() => return,
            };
            match profile {
                Ok(profile) => {
                    send_chunks(profile, client, |chunk| RecordEvent {
                        event: Some(Event::Chunk(chunk.into())),
                        frequency_hz: 0,
                    })
                    .await
                }
                Err(status) => drop(client.send(Err(status)).await),
            }
        });
        Ok(Response::new(stream.into()))
    }

    async fn stop_recording(
        &self,
        request: Request<StopRecordingRequest>,
    ) -> Result<Response<StopRecordingResponse>, Status> {
        let (id, caller) = (request.get_ref().id, self.caller(&request)?);
        self.ask(|reply| Message::StopRecording(id, caller, reply)).await??;
        Ok(Response::new(StopRecordingResponse {}))
    }

    async fn get_status(&self, _: Request<GetStatusRequest>) -> Result<Response<v1::Status>, Status> {
        self.status().await.map(Response::new)
    }
}
