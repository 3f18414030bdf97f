//! A session's answers that its client has yet to take. A slow reader of a trace misses events, and is told how many.

use std::sync::Arc;

use profiler_pipeline::{Answer, TraceEvent};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

const MOST_BYTES: usize = 8 << 20;
const EVENTS_IN_MESSAGE: usize = 512;

pub(super) struct Waiting {
    pub(super) answer: Answer,
    _room: Option<OwnedSemaphorePermit>,
}

pub(super) struct Backlog {
    answers: mpsc::UnboundedSender<Waiting>,
    /// In bytes.
    room: Arc<Semaphore>,
    missed: usize,
}

fn bytes(event: &TraceEvent) -> usize {
    size_of::<TraceEvent>()
        + match event {
            TraceEvent::Step { operation, detail, .. } => operation.len() + detail.len(),
            TraceEvent::Gap(text) => text.len(),
        }
}

impl Backlog {
    pub(super) fn new() -> (Self, mpsc::UnboundedReceiver<Waiting>) {
        let (answers, received) = mpsc::unbounded_channel();
        (Self { answers, room: Semaphore::new(MOST_BYTES).into(), missed: 0 }, received)
    }

    /// It never blocks. Only a trace's events need room, so the last gap and the end always get through.
    pub(super) fn push(&mut self, answer: Answer) {
        let Answer::Trace(events) = answer else { return self.send(answer, None) };
        let mut events = events.into_iter();
        while events.len() > 0 {
            let batch: Vec<_> = events.by_ref().take(EVENTS_IN_MESSAGE).collect();
            let bytes = batch.iter().map(bytes).sum::<usize>().min(MOST_BYTES);
            match self.room.clone().try_acquire_many_owned(bytes as u32) {
                Ok(room) => self.send(Answer::Trace(batch), Some(room)),
                Err(_) => self.missed += batch.len(),
            }
        }
    }

    fn send(&mut self, answer: Answer, room: Option<OwnedSemaphorePermit>) {
        if let missed @ 1.. = std::mem::take(&mut self.missed) {
            let gap = TraceEvent::Gap(format!("{missed} events were lost: the reader was too slow"));
            self.send(Answer::Trace(vec![gap]), None);
        }
        let _ = self.answers.send(Waiting { answer, _room: room });
    }
}

#[cfg(test)]
mod tests {
    use profiler_model::{Pid, Tid};
    use proptest::prelude::*;

    use super::*;

    const DETAIL_BYTES: usize = 4096;

    fn step(line: u32) -> TraceEvent {
        let (operation, detail) = ("Call".into(), "f".repeat(DETAIL_BYTES));
        TraceEvent::Step { time_ns: 0, pid: Pid(1), tid: Tid(1), function: None, line, operation, detail }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 24, ..profiler_testing::seeded() })]

        #[test]
        fn each_event_arrives_or_is_counted_where_it_is_missing(rounds in prop::collection::vec((0..3000u32, 0..4usize), 0..6)) {
            let (mut backlog, mut waiting) = Backlog::new();
            let (mut sent, mut read) = (0, Vec::new());
            for (events, reads) in rounds {
                backlog.push(Answer::Trace((sent..sent + events).map(step).collect()));
                sent += events;
                read.extend((0..reads).filter_map(|_| Some(waiting.try_recv().ok()?.answer)));
            }
            backlog.push(Answer::ProbesEnded("over"));
            let taken = read.len();
            read.extend(std::iter::from_fn(|| Some(waiting.try_recv().ok()?.answer)));
            prop_assert!(matches!(read.pop(), Some(Answer::ProbesEnded("over"))));

            let (mut next, mut left_bytes) = (0, 0);
            for (index, answer) in read.into_iter().enumerate() {
                let Answer::Trace(events) = answer else { panic!("it is no trace") };
                for event in events {
                    match event {
                        TraceEvent::Step { line, .. } => {
                            prop_assert_eq!(line, next);
                            next += 1;
                            left_bytes += if index < taken { 0 } else { DETAIL_BYTES };
                        }
                        TraceEvent::Gap(text) => next += text.split(' ').next().unwrap().parse::<u32>().unwrap(),
                    }
                }
            }
            prop_assert_eq!(next, sent);
            prop_assert!(left_bytes <= MOST_BYTES);
        }
    }
}
