use profiler_model::Identity;
use profiler_model::budget::{Budget, DEFAULT_BYTES};
use tokio::time::sleep;
use tonic::codec::{Codec, EncodeBody};
use tonic::{Code, Streaming};
use tonic_prost::ProstCodec;

use super::*;
use crate::service::admission::Admission;

const MESSAGES: usize = 40;
const MESSAGE_BYTES: usize = 20_000;
const ANSWER_BYTES: usize = 10 << 20;

/// A client that has not read yet, and the slices that hyper has taken for it.
struct Client {
    body: Body,
    slices: Vec<Bytes>,
}

struct Server {
    budget: Budget,
    deliveries: Deliveries,
}

impl Server {
    fn new() -> Self {
        Self { budget: Budget::new(DEFAULT_BYTES), deliveries: Deliveries::default() }
    }

    fn reservation(&self) -> Reservation {
        self.budget.reservation(&Identity::User(1))
    }

    fn held(&self) -> usize {
        self.budget.callers_bytes() / 4 * 3 - self.reservation().room()
    }

    async fn stream(&self, loss: Loss) -> Client {
        let (sender, response) = self.deliveries.stream(loss);
        let messages = std::iter::repeat_n("x".repeat(MESSAGE_BYTES), MESSAGES);
        tokio::spawn(sender.finish(messages, ANSWER_BYTES, self.reservation()));
        Client::of(response).await
    }
}

impl Client {
    async fn of(
        response: Response<impl tokio_stream::Stream<Item = Result<String, Status>> + Send + 'static>,
    ) -> Self {
        let (_, stream, extensions) = response.into_parts();
        let encoder = ProstCodec::<String, String>::default().encoder();
        let body = EncodeBody::new_server(encoder, stream, None, Default::default(), None);
        let mut response = axum::response::Response::new(Body::new(body));
        *response.extensions_mut() = extensions;
        let mut client = Self { body: sliced(response).into_body(), slices: Vec::new() };
        client.fill().await;
        client
    }

    async fn fill(&mut self) {
        let mut next =
            async || std::future::poll_fn(|context| Pin::new(&mut self.body).poll_frame(context)).await;
        while let Ok(Some(frame)) = tokio::time::timeout(Duration::from_millis(1), next()).await {
            self.slices.push(frame.unwrap().into_data().unwrap());
        }
    }

    /// How many messages it gets, as tonic's client reads them.
    async fn resume(self) -> Result<usize, Code> {
        struct Resumed(Vec<u8>, Body);
        impl HttpBody for Resumed {
            type Data = Bytes;
            type Error = axum::Error;
            fn poll_frame(
                mut self: Pin<&mut Self>,
                context: &mut Context,
            ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
                match std::mem::take(&mut self.0) {
                    taken if taken.is_empty() => Pin::new(&mut self.1).poll_frame(context),
                    taken => Poll::Ready(Some(Ok(Frame::data(taken.into())))),
                }
            }
        }
        let body = Resumed(self.slices.into_iter().flatten().collect(), self.body);
        let decoder = ProstCodec::<String, String>::default().decoder();
        let mut stream = Streaming::new_response(decoder, body, axum::http::StatusCode::OK, None, None);
        let mut count = 0;
        while stream.message().await.map_err(|status| status.code())?.is_some() {
            count += 1;
        }
        Ok(count)
    }
}

#[tokio::test(start_paused = true)]
async fn a_stopped_client_keeps_its_answer_until_the_memory_is_wanted() {
    let server = Server::new();
    let (first, second) = (server.stream(Loss::Query).await, server.stream(Loss::Query).await);
    assert_eq!(first.slices.concat().len(), HYPER_BYTES);
    assert!(server.deliveries.end_stalled(|| true));
    assert_eq!(server.held(), 2 * (ANSWER_BYTES + STREAM_BYTES));

    sleep(STALLED_AFTER).await;
    server.deliveries.end_stalled(|| server.held() > 2 * ANSWER_BYTES);
    // The first keeps one message, with its 9 bytes of headers.
    assert_eq!(server.held(), ANSWER_BYTES + STREAM_BYTES + MESSAGE_BYTES + 9);
    assert_eq!((first.resume().await, second.resume().await), (Err(Code::DeadlineExceeded), Ok(MESSAGES)));
    sleep(Duration::from_millis(1)).await;
    assert_eq!(server.held(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_slow_client_is_not_ended_and_a_recording_is_ended_last() {
    let server = Server::new();
    let recording = server.stream(Loss::Session).await;
    sleep(5 * STALLED_AFTER).await;
    let (stopped, mut slow) = (server.stream(Loss::Query).await, server.stream(Loss::Query).await);
    let mut read = Vec::new();
    for _ in 0..6 {
        server.deliveries.end_stalled(|| server.held() > 3 * ANSWER_BYTES);
        sleep(STALLED_AFTER / 2).await;
        read.extend(slow.slices.drain(..).flatten());
        slow.fill().await;
    }
    slow.slices.insert(0, read.into());
    assert_eq!(stopped.resume().await, Err(Code::DeadlineExceeded));
    assert_eq!((slow.resume().await, recording.resume().await), (Ok(MESSAGES), Ok(MESSAGES)));
}

#[tokio::test(start_paused = true)]
async fn a_single_message_counts_and_is_not_kept_for_ever() {
    let server = Server::new();
    let response = server.deliveries.unary("x".repeat(1 << 20), server.reservation());
    let client = Client::of(response.map(|message| tokio_stream::once(Ok(message)))).await;
    sleep(SLOWEST_CLIENT / 2).await;
    assert!(server.held() > 1 << 20);
    sleep(SLOWEST_CLIENT).await;
    assert_eq!(server.held(), HYPER_BYTES);
    assert!(client.resume().await.is_err());
}

#[tokio::test(start_paused = true)]
async fn stopped_clients_neither_hold_a_query_for_long_nor_shrink_its_memory() {
    let (server, caller) = (Server::new(), Identity::User(1));
    let admission = Admission::new(server.budget.clone(), server.deliveries.clone());
    let alone = admission.admit_again(admission.admit(&caller).await).await.grant;
    assert!(alone.is_final);

    let mut stopped = Vec::new();
    for _ in 0..100 {
        let mut permit = admission.admit(&caller).await;
        if permit.grant.bytes < ANSWER_BYTES + STREAM_BYTES {
            let asked = Instant::now();
            permit = admission.admit_again(permit).await;
            assert!(asked.elapsed() < 2 * STALLED_AFTER);
            assert_eq!(permit.grant, alone);
        }
        drop(permit);
        stopped.push(server.stream(Loss::Query).await);
        assert!(server.held() <= server.budget.callers_bytes() / 4 * 3);
    }
    assert_eq!(stopped.remove(0).resume().await, Err(Code::DeadlineExceeded));
}
