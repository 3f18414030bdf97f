//! The command lines in which a worker is to find the script. They go in batches, since a host may start many.

use profiler_model::ProcessName;
use profiler_model::inspection::{CommandLine, Failure, Reply, Request};

use crate::protocol::{Subject, Ticket};
use crate::retry::{Retry, unexpected};
use crate::round::Round;

/// Beyond this, a process is called by its interpreter alone.
const MOST_BYTES: usize = 4 << 20;
const ENTRY_BYTES: usize = 256;

#[derive(Default)]
pub(crate) struct Scripts {
    /// Oldest first.
    queue: Vec<(ProcessName, CommandLine)>,
    bytes: usize,
    /// So many of them are with a worker.
    asked: usize,
    retry: Retry,
    is_hurried: bool,
}

impl Scripts {
    /// False if there is no room.
    pub(super) fn add(&mut self, name: ProcessName, line: CommandLine) -> bool {
        let has_room = self.bytes < MOST_BYTES;
        if has_room {
            self.bytes += ENTRY_BYTES + line.bytes.len();
            self.queue.push((name, line));
        }
        has_room
    }

    pub(crate) fn hurry(&mut self) {
        self.is_hurried = self.queue.len() > self.asked;
    }

    /// Whether those that were hurried can be expected soon.
    pub(crate) fn are_awaited(&self) -> bool {
        (self.is_hurried || self.retry.is_asking()) && !self.retry.is_failing()
    }

    pub(crate) fn ask(&mut self, round: &mut Round) {
        if self.is_hurried && self.retry.begin(round.now.ns) {
            (self.asked, self.is_hurried) = (self.queue.len(), false);
            let lines = self.queue.iter().map(|(_, line)| line.clone()).collect();
            round.inspect(Ticket::Scripts, Subject::Nothing, Request::NameScripts(lines));
        }
    }

    pub(crate) fn named(&mut self, reply: Result<Reply, Failure>, now_ns: u64) {
        let scripts =
            reply.and_then(
                |reply| if let Reply::Scripts(scripts) = reply { Ok(scripts) } else { Err(unexpected()) },
            );
        let asked = std::mem::take(&mut self.asked);
        if !self.retry.settle(scripts.as_ref().err(), now_ns) {
            return self.hurry();
        }
        let mut scripts = scripts.into_iter().flatten();
        for (name, line) in self.queue.drain(..asked) {
            self.bytes -= ENTRY_BYTES + line.bytes.len();
            name.learn_script(scripts.next().flatten());
        }
    }
}
