//! Answers on their way to clients, and the memory that they hold meanwhile.
//!
//! What hyper has been handed cannot be taken back, and it would take most of a megabyte for a client that has
//! stopped. So it gets an answer in small slices, a few at a time, and the rest stays here, where it can be dropped.

use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use http_body::Frame;
use profiler_model::budget::Reservation;
use profiler_proto::v1::ProfileChunk;
use profiler_report::{Profile, chunks};
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_stream::wrappers::ReceiverStream;
use tonic::service::Routes;
use tonic::{Response, Status};

/// A delivery that has not advanced for this long is ended if its memory is wanted.
pub(super) const STALLED_AFTER: Duration = Duration::from_secs(1);
/// And after this long, even if it is not.
const SLOWEST_CLIENT: Duration = Duration::from_secs(30);
const SLICE_BYTES: usize = 8 << 10;
const SLICES_AT_ONCE: usize = 2;
const HYPER_BYTES: usize = SLICES_AT_ONCE * SLICE_BYTES;
/// A client can be told why its stream ends only between messages. So an ended delivery keeps this much of one.
const MOST_KEPT_BYTES: usize = 32 << 10;
/// A stream's next chunk, and the one before it in tonic's buffer.
pub(super) const STREAM_BYTES: usize = 256 << 10;

pub(super) type Stream<T> = ReceiverStream<Result<T, Status>>;

/// What it costs a client to have its delivery ended. The cheaper is ended first.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Loss {
    /// It can ask again.
    Query,
    /// A recording or a count of calls is gone.
    Session,
}

/// Every delivery that holds memory, oldest first.
#[derive(Clone, Default)]
pub(super) struct Deliveries(Arc<Mutex<Vec<Weak<Mutex<Progress>>>>>);

impl Deliveries {
    /// The answer to a query, in one message.
    pub(super) fn unary<T: prost::Message>(&self, answer: T, mut reservation: Reservation) -> Response<T> {
        // tonic encodes it at once, into a buffer that grows by doubling.
        reservation.resize(2 * answer.encoded_len() + HYPER_BYTES);
        let delivery = Delivery::new(Loss::Query);
        self.track(&delivery, reservation);
        delivery.attach_to(answer)
    }

    pub(super) fn stream<T>(&self, loss: Loss) -> (Sender<T>, Response<Stream<T>>) {
        let ((client, stream), delivery) = (mpsc::channel(1), Delivery::new(loss));
        let response = delivery.attach_to(stream.into());
        (Sender { client, delivery, deliveries: self.clone() }, response)
    }

    fn track(&self, delivery: &Delivery, reservation: Reservation) {
        let mut progress = delivery.progress();
        if progress.is_over {
            return;
        }
        progress.reservation = Some(reservation);
        drop(progress);
        let (mut all, weak) = (lock(&self.0), Arc::downgrade(&delivery.0));
        all.retain(|other| other.strong_count() > 0);
        all.push(weak.clone());
        tokio::spawn(async move {
            while let Some(stalled_for) = weak.upgrade().and_then(|progress| lock(&progress).stalled_for()) {
                match SLOWEST_CLIENT.checked_sub(stalled_for).filter(|left| !left.is_zero()) {
                    Some(left) => tokio::time::sleep(left).await,
                    None => weak.upgrade().into_iter().for_each(|progress| lock(&progress).cut_short()),
                }
            }
        });
    }

    fn unfinished(&self, loss: Loss) -> Vec<Arc<Mutex<Progress>>> {
        let mut all: Vec<_> = lock(&self.0).iter().filter_map(Weak::upgrade).collect();
        all.retain(|progress| Some(lock(progress)).is_some_and(|each| each.loss == loss && !each.is_over));
        all
    }

    /// Ends stalled deliveries for as long as memory `is_wanted`. Gives whether any that could free more is left.
    pub(super) fn end_stalled(&self, is_wanted: impl Fn() -> bool) -> bool {
        let mut is_any_left = false;
        for loss in [Loss::Query, Loss::Session] {
            let mut is_any_stalling = false;
            for progress in self.unfinished(loss) {
                let mut progress = lock(&progress);
                let stalled_for = progress.stalled_for().unwrap_or_default();
                if stalled_for >= STALLED_AFTER && is_wanted() {
                    progress.cut_short();
                } else {
                    is_any_left = true;
                    is_any_stalling |=
                        progress.slices_out > 0 && progress.began.elapsed() < 2 * STALLED_AFTER;
                }
            }
            // A query's delivery that has only just begun may yet stall, and spare a session's.
            if is_any_stalling {
                break;
            }
        }
        is_any_left
    }
}

/// The sending end of a stream.
pub(super) struct Sender<T> {
    client: mpsc::Sender<Result<T, Status>>,
    delivery: Delivery,
    deliveries: Deliveries,
}

impl<T> Sender<T> {
    /// For a small message that comes before the answer.
    pub(super) async fn send(&self, message: Result<T, Status>) {
        let _ = self.client.send(message).await;
    }

    /// Returns once the client has gone.
    pub(super) async fn closed(&self) {
        self.client.closed().await;
    }

    /// Sends the rest of the stream. `messages` come from an answer of `bytes`, to which the reservation is resized.
    pub(super) async fn finish(
        self,
        mut messages: impl Iterator<Item = T>,
        bytes: usize,
        mut reservation: Reservation,
    ) {
        reservation.resize(bytes + STREAM_BYTES);
        self.delivery.progress().began = Instant::now();
        self.deliveries.track(&self.delivery, reservation);
        while let Ok(place) = self.client.reserve().await
            && let Some(message) = messages.next()
        {
            place.send(Ok(message));
        }
        self.delivery.progress().shrink_to(STREAM_BYTES);
    }

    pub(super) async fn finish_with_profile(
        self,
        profile: Profile,
        reservation: Reservation,
        wrap: fn(ProfileChunk) -> T,
    ) {
        self.finish(chunks::split(&profile).map(wrap), profile.bytes(), reservation).await;
    }
}

/// Makes the routes send each response of [`Deliveries`] in slices. Without this, none can be ended.
pub(super) fn in_slices(routes: Routes) -> Routes {
    routes.into_axum_router().layer(axum::middleware::map_response(async |response| sliced(response))).into()
}

fn sliced(mut response: axum::response::Response) -> axum::response::Response {
    let Some(delivery) = response.extensions_mut().remove::<Delivery>() else { return response };
    response.map(|body| {
        let mut progress = delivery.progress();
        progress.body = Some(body).filter(|_| !progress.is_over);
        drop(progress);
        Body::new(SlicedBody(delivery))
    })
}

#[derive(Clone)]
struct Delivery(Arc<Mutex<Progress>>);

struct Progress {
    loss: Loss,
    /// tonic's, which owns the answer or the channel that it comes by.
    body: Option<Body>,
    /// What is left of the body's last frame.
    unsliced: Bytes,
    /// How much of that belongs to a message that has begun.
    message_left: usize,
    /// How many slices hyper has yet to write.
    slices_out: usize,
    /// When the answer was ready.
    began: Instant,
    advanced: Instant,
    reservation: Option<Reservation>,
    is_over: bool,
    /// The client has yet to be told so.
    was_cut_short: bool,
    waker: Option<Waker>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("nothing panics with the lock")
}

impl Delivery {
    fn new(loss: Loss) -> Self {
        Self(Arc::new(Mutex::new(Progress {
            loss,
            body: None,
            unsliced: Bytes::new(),
            message_left: 0,
            slices_out: 0,
            began: Instant::now(),
            advanced: Instant::now(),
            reservation: None,
            is_over: false,
            was_cut_short: false,
            waker: None,
        })))
    }

    fn progress(&self) -> MutexGuard<'_, Progress> {
        lock(&self.0)
    }

    fn attach_to<T>(&self, message: T) -> Response<T> {
        let mut response = Response::new(message);
        response.extensions_mut().insert(self.clone());
        response
    }
}

impl Progress {
    /// For how long the client has taken nothing that was ready for it. `None` once the delivery is over.
    fn stalled_for(&self) -> Option<Duration> {
        let waited =
            if self.slices_out > 0 { self.advanced.max(self.began).elapsed() } else { Duration::ZERO };
        (!self.is_over).then_some(waited)
    }

    fn shrink_to(&mut self, bytes: usize) {
        self.reservation
            .iter_mut()
            .for_each(|reservation| reservation.resize(reservation.bytes().min(bytes)));
    }

    /// What is left stays reserved until the client reads or leaves.
    fn release(&mut self) {
        let kept = if self.message_left <= MOST_KEPT_BYTES { self.message_left } else { 0 };
        (self.body, self.unsliced, self.is_over) =
            (None, Bytes::copy_from_slice(&self.unsliced[..kept]), true);
        self.shrink_to(self.slices_out * SLICE_BYTES + kept);
    }

    fn cut_short(&mut self) {
        self.was_cut_short = !self.is_over;
        self.release();
        self.waker.take().into_iter().for_each(Waker::wake);
    }
}

struct SlicedBody(Delivery);

impl HttpBody for SlicedBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let progress = &mut *self.0.progress();
        progress.waker = Some(context.waker().clone());
        if progress.unsliced.is_empty() && std::mem::take(&mut progress.was_cut_short) {
            return Poll::Ready(Some(too_slow(progress.message_left > 0)));
        }
        while progress.unsliced.is_empty() {
            let Some(body) = &mut progress.body else { return Poll::Ready(None) };
            match ready!(Pin::new(body).poll_frame(context)) {
                Some(Ok(frame)) if frame.is_data() => {
                    progress.unsliced = frame.into_data().unwrap_or_default()
                }
                last => {
                    progress.release();
                    return Poll::Ready(last);
                }
            }
        }
        match progress.slices_out {
            SLICES_AT_ONCE => return Poll::Pending,
            0 => progress.advanced = Instant::now(),
            _ => {}
        }
        progress.slices_out += 1;
        if progress.message_left == 0 {
            // tonic's frames hold whole messages, each after a flag and its length.
            let header = progress.unsliced.first_chunk::<5>().expect("a message has a header");
            progress.message_left =
                5 + u32::from_be_bytes([header[1], header[2], header[3], header[4]]) as usize;
        }
        let len = SLICE_BYTES.min(progress.message_left);
        progress.message_left -= len;
        // A copy, since a part of the frame would keep all of it alive.
        let bytes = progress.unsliced.split_to(len).to_vec();
        Poll::Ready(Some(Ok(Frame::data(Bytes::from_owner(Slice { bytes, delivery: self.0.clone() })))))
    }
}

/// The end of a stream that was cut short. Without it the client would take what it has for the whole.
fn too_slow(is_within_message: bool) -> Result<Frame<Bytes>, axum::Error> {
    if is_within_message {
        // gRPC's clients read this as RESOURCE_EXHAUSTED.
        return Err(axum::Error::new(h2::Error::from(h2::Reason::ENHANCE_YOUR_CALM)));
    }
    let mut trailers = axum::http::HeaderMap::new();
    Status::deadline_exceeded(profiler_proto::TOO_SLOW)
        .add_header(&mut trailers)
        .map_err(axum::Error::new)?;
    Ok(Frame::trailers(trailers))
}

impl Drop for SlicedBody {
    fn drop(&mut self) {
        let mut progress = self.0.progress();
        progress.message_left = 0;
        progress.release();
    }
}

/// hyper drops it once it is written.
struct Slice {
    bytes: Vec<u8>,
    delivery: Delivery,
}

impl AsRef<[u8]> for Slice {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Slice {
    fn drop(&mut self) {
        let mut progress = self.delivery.progress();
        (progress.slices_out, progress.advanced) = (progress.slices_out - 1, Instant::now());
        progress.waker.take().into_iter().for_each(Waker::wake);
    }
}

#[cfg(test)]
mod tests;
