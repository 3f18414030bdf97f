//! The gRPC API.

mod admission;
mod caller;
mod delivery;
mod limited;
mod listen;
mod monitoring;
mod probes;
mod queries;
mod remote;
mod socket;
mod turns;

use profiler_model::budget::{Budget, DEFAULT_BYTES};
use profiler_proto::MAX_FREQUENCY_HZ;
use profiler_proto::v1::profiler_server::Profiler;
use profiler_proto::v1::record_event::Event;
use profiler_proto::v1::record_request::Target;
use profiler_proto::v1::{
    self, Done, GetProfileRequest, GetStatusRequest, GetTableRequest, Mode, ProfileChunk, RecordEvent,
    RecordRequest, StopRecordingRequest, StopRecordingResponse, Table,
};
use tokio::sync::oneshot;
use tonic::{Code, Request, Response, Status};

use self::delivery::{Deliveries, Loss, Stream};
pub(crate) use self::listen::{Listeners, serve};
use self::queries::Queries;
pub use self::remote::RemoteAccess;
pub(crate) use self::socket::Socket;
use crate::engine::{Inbox, Message, Order, Question, RecordingRequest, Refusal};
use crate::export::Reports;
use crate::labels::{Labeller, Pods};
use crate::process::{RollCall, Targets};
use crate::store::Snapshot;

const DEFAULT_RECORD_HZ: u32 = 997;

#[derive(Clone)]
pub(crate) struct Service {
    engine: Inbox,
    labeller: Labeller,
    exports: Reports,
    budget: Budget,
    deliveries: Deliveries,
    queries: Queries,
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
        let (budget, deliveries) = (Budget::new(DEFAULT_BYTES), Deliveries::default());
        Self {
            queries: Queries::new(engine.clone(), labeller.clone(), budget.clone(), deliveries.clone()),
            engine,
            labeller,
            exports,
            budget,
            deliveries,
            allows_remote_probes,
        }
    }

    async fn ask<T>(&self, message: impl FnOnce(oneshot::Sender<T>) -> Message) -> Result<T, Status> {
        let (reply, answer) = oneshot::channel();
        self.engine.send(message(reply));
        answer.await.map_err(stopping)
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
        self.calls(request).await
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
        self.queries.profile(&self.caller(&request)?.identity, request.into_inner()).await
    }

    async fn get_table(&self, request: Request<GetTableRequest>) -> Result<Response<Table>, Status> {
        self.queries.table(&self.caller(&request)?.identity, request.into_inner()).await
    }

    async fn get_timeline(
        &self,
        request: Request<v1::GetTimelineRequest>,
    ) -> Result<Response<v1::Timeline>, Status> {
        self.queries.timeline(&self.caller(&request)?.identity, request.into_inner()).await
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
        let reservation = self.budget.reservation(&caller.identity);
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

        let (client, response) = self.deliveries.stream(Loss::Session);
        let service = self.clone();
        tokio::spawn(async move {
            client.send(Ok(RecordEvent { event: Some(Event::Started(id)), frequency_hz })).await;
            let profile = async {
                let (snapshot, labeller): (Snapshot, _) =
                    (result.await.map_err(stopping)?, service.labeller.clone());
                if let Some(roll_call) = roll_call {
                    let threads =
                        tokio::task::spawn_blocking(move || roll_call.finish()).await.map_err(stopping)?;
                    client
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
                    client
                        .finish_with_profile(profile, reservation, |chunk| RecordEvent {
                            event: Some(Event::Chunk(chunk.into())),
                            frequency_hz: 0,
                        })
                        .await
                }
                Err(status) => client.send(Err(status)).await,
            }
        });
        Ok(response)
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
