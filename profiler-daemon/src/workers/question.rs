//! A request that the pipeline waits for. Its job and the watchdog may both answer, and the first counts.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use profiler_model::inspection::{Failure, Reply, Request};
use profiler_pipeline::{Event, Ticket};

use crate::inbox::Inbox;

pub(super) struct Question {
    ticket: Ticket,
    /// Here until its file is open, so that a thread which is stuck before then does not keep its memory.
    request: Mutex<Option<Request>>,
    is_answered: AtomicBool,
    inbox: Inbox,
}

impl Question {
    pub(super) fn new(ticket: Ticket, request: Request, inbox: Inbox) -> Self {
        Self { ticket, request: Some(request).into(), is_answered: false.into(), inbox }
    }

    /// Fails if it has been given up.
    pub(super) fn take_request(&self) -> Result<Request, Failure> {
        self.request.lock().expect("nothing panics with the lock").take().ok_or(Failure::Stalled)
    }

    pub(super) fn answer(&self, answer: Result<Reply, Failure>) {
        if !self.is_answered.swap(true, Ordering::Relaxed) {
            self.inbox.send(Event::Inspected(self.ticket, answer));
            drop(self.take_request());
        }
    }
}

#[cfg(test)]
mod tests {
    use profiler_model::BinaryId;

    use super::*;
    use crate::inbox::Message;

    #[test]
    fn only_the_first_answer_is_sent_and_it_frees_the_request() {
        let (inbox, messages) = Inbox::new().unwrap();
        let question = Question::new(Ticket::Facts(BinaryId(1)), Request::Inspect, inbox);
        question.answer(Err(Failure::Stalled));
        assert!(question.take_request().is_err());
        question.answer(Ok(Reply::Scripts(Vec::new())));
        let sent = Vec::from_iter(messages.try_iter());
        assert!(matches!(sent[..], [Message::Event(Event::Inspected(_, Err(Failure::Stalled)))]));
    }
}
