//! How other threads reach the driver's.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, mpsc};

use profiler_model::Pid;
use profiler_pipeline::{Answer, Event, Request, RequestId};
use rustix::event::{EventfdFlags, eventfd};

pub(crate) enum Message {
    Event(Event),
    Request(RequestId, Request, Recipient),
    /// These processes were found dead after that time.
    Dead {
        pids: Vec<Pid>,
        since_ns: u64,
    },
}

impl From<Event> for Message {
    fn from(event: Event) -> Self {
        Self::Event(event)
    }
}

/// Takes the answers to a request. It runs on the driver's thread, so it must not block.
pub(crate) enum Recipient {
    Once(Box<dyn FnOnce(Answer) + Send>),
    /// Until the request is abandoned.
    Session(Box<dyn FnMut(Answer) + Send>),
}

#[derive(Clone)]
pub(crate) struct Inbox {
    messages: mpsc::Sender<Message>,
    bell: Arc<OwnedFd>,
}

impl Inbox {
    pub(crate) fn new() -> io::Result<(Self, mpsc::Receiver<Message>)> {
        let (messages, received) = mpsc::channel();
        let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        Ok((Self { messages, bell }, received))
    }

    /// If the driver has gone, a client learns it from its dropped recipient.
    pub(crate) fn send(&self, message: impl Into<Message>) {
        self.send_quietly(message);
        self.ring();
    }

    /// The message may wait until the bell is rung.
    pub(crate) fn send_quietly(&self, message: impl Into<Message>) {
        let _ = self.messages.send(message.into());
    }

    pub(crate) fn ring(&self) {
        let _ = rustix::io::write(&*self.bell, &1u64.to_ne_bytes());
    }

    /// It is readable from a ring until it is silenced.
    pub(crate) fn bell(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    pub(crate) fn silence(&self) {
        let _ = rustix::io::read(&*self.bell, &mut [0; 8]);
    }
}
