//! What every stage is given in a round: the time, and a way to send commands.

use profiler_model::inspection::Request;
use profiler_model::time::Moment;

use crate::protocol::{Answer, Command, KernelCommand, Lookup, RequestId, Subject, Ticket};

pub(crate) struct Round<'a> {
    /// Every event before this time has been applied, or is about to be.
    pub(crate) now: Moment,
    /// When the next round is wanted at the latest.
    pub(crate) deadline_ns: u64,
    out: &'a mut dyn FnMut(Command),
}

impl<'a> Round<'a> {
    pub(crate) fn new(now: Moment, out: &'a mut dyn FnMut(Command)) -> Self {
        Self { now, deadline_ns: u64::MAX, out }
    }

    pub(crate) fn wake_at(&mut self, time_ns: u64) {
        self.deadline_ns = self.deadline_ns.min(time_ns);
    }

    /// Whether `next_ns` has come. If so, it moves on by `every_ns` from now.
    pub(crate) fn is_due(&self, next_ns: &mut u64, every_ns: u64) -> bool {
        let is_due = *next_ns <= self.now.ns;
        if is_due {
            *next_ns = self.now.ns + every_ns;
        }
        is_due
    }

    pub(crate) fn send(&mut self, command: Command) {
        (self.out)(command);
    }

    pub(crate) fn kernel(&mut self, command: KernelCommand) {
        self.send(Command::Kernel(command));
    }

    pub(crate) fn look_up(&mut self, lookup: Lookup) {
        self.send(Command::Lookup(lookup));
    }

    pub(crate) fn inspect(&mut self, ticket: Ticket, subject: Subject, request: Request) {
        self.send(Command::Inspect { ticket, subject, request });
    }

    pub(crate) fn answer(&mut self, request: RequestId, answer: Answer) {
        self.send(Command::Answer(request, answer));
    }
}
