//! The command lines in which a worker is to find the script or the title. They go in batches, since a host may start many.

use std::collections::VecDeque;

use profiler_model::ProcessName;
use profiler_model::inspection::{Failure, ProcessText, Reply, Request, Script};

use crate::protocol::{Subject, Ticket};
use crate::retry::{Retry, unexpected};
use crate::round::Round;

/// Beyond this, a process is called by its interpreter alone.
const MOST_BYTES: usize = 4 << 20;
const ENTRY_BYTES: usize = 256;
/// A line may take one part in so many of the room that is left, so the longest are refused first.
const FAIR_PARTS: usize = 128;
const MOST_HELPERS: usize = 1024;

struct Entry {
    name: ProcessName,
    parent: Option<ProcessName>,
    text: ProcessText,
}

#[derive(Default)]
pub(crate) struct Scripts {
    /// Oldest first.
    queue: Vec<Entry>,
    /// The names that wait for their parent's script, each with that parent's. Oldest first.
    helpers: VecDeque<(ProcessName, ProcessName)>,
    bytes: usize,
    /// So many of them are with a worker.
    asked: usize,
    /// How many have left the queue.
    answered: u64,
    retry: Retry,
    is_hurried: bool,
}

impl Scripts {
    /// False if there is no room.
    pub(super) fn add(&mut self, name: ProcessName, parent: Option<ProcessName>, text: ProcessText) -> bool {
        let has_room = self.bytes + FAIR_PARTS * text.bytes().len() < MOST_BYTES;
        if has_room {
            self.bytes += ENTRY_BYTES + text.bytes().len();
            self.queue.push(Entry { name, parent, text });
        }
        has_room
    }

    /// Gives how many it has ever been given.
    pub(crate) fn hurry(&mut self) -> u64 {
        self.is_hurried = self.queue.len() > self.asked;
        self.answered + self.queue.len() as u64
    }

    /// Whether some of the first `count` can be expected soon.
    pub(crate) fn awaits(&self, count: u64) -> bool {
        self.answered < count && !self.retry.is_failing()
    }

    pub(crate) fn ask(&mut self, round: &mut Round) {
        if self.is_hurried && self.retry.begin(round.now.ns) {
            (self.asked, self.is_hurried) = (self.queue.len(), false);
            let lines = self.queue.iter().map(|entry| entry.text.clone()).collect();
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
            self.hurry();
            return;
        }
        self.answered += asked as u64;
        let mut scripts = scripts.into_iter().flatten();
        for Entry { name, parent, text } in self.queue.drain(..asked) {
            self.bytes -= ENTRY_BYTES + text.bytes().len();
            let found = match (scripts.next(), parent) {
                (Some(Script::OfParent), Some(parent)) => {
                    self.helpers.push_back((name, parent));
                    continue;
                }
                (Some(Script::Named(found)), _) => Some(found),
                _ => None,
            };
            match text {
                ProcessText::CommandLine(_) => name.learn_script(found),
                ProcessText::Title { .. } => name.learn_title(found),
            }
        }
        self.name_helpers();
    }

    /// A helper's parent may be one too, as a fork server is.
    fn name_helpers(&mut self) {
        let mut before = usize::MAX;
        while std::mem::replace(&mut before, self.helpers.len()) > self.helpers.len() {
            self.helpers.retain(|(name, parent)| !name.learn_script_of(parent));
            self.helpers.drain(..self.helpers.len().saturating_sub(MOST_HELPERS));
        }
    }
}
