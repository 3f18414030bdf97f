//! A sample's labels, and having a worker read the keys that OpenTelemetry's attributes lack.

use profiler_common::maps::SessionKey;
use profiler_model::inspection::{Failure, Reply, Request};
use profiler_model::record::RawSample;
use profiler_model::{Pid, ProgramId, ProgramLabels, Tid};

use super::{Processes, Program};
use crate::protocol::Ticket;
use crate::round::Round;

impl Processes {
    pub(crate) fn program_labels(
        &mut self,
        raw: &RawSample,
        program: &Program,
        round: &mut Round,
    ) -> ProgramLabels {
        if raw.header.label_words == 0 {
            return ProgramLabels::default();
        }
        let mut keys = program.attribute_keys.borrow_mut();
        let labels = self.label_parser.of_sample(raw.labels(), &mut keys);
        if keys.begin_read(round.now.ns) {
            self.reading_keys.insert(program.pid);
            let (ticket, memory) =
                (Ticket::AttributeKeys(program.pid, program.id), program.memory(Tid(raw.header.tid)));
            round.inspect(ticket, memory, Request::ReadAttributeKeys);
        }
        labels
    }

    pub(crate) fn keys_read(
        &mut self,
        (pid, id): (Pid, ProgramId),
        reply: Result<Reply, Failure>,
        now_ns: u64,
    ) {
        self.reading_keys.remove(&pid);
        if let Some(process) = self.all.get(&pid).filter(|process| process.program.id == id) {
            let names = if let Ok(Reply::AttributeKeys(names)) = reply { names } else { Vec::new() };
            process.program.attribute_keys.borrow_mut().learn(&names, &self.label_parser, now_ns);
        }
    }

    pub(super) fn awaits_keys(&self, key: SessionKey) -> bool {
        self.reading_keys.iter().any(|pid| {
            self.all.get(pid).is_some_and(|process| process.program.attribute_keys.borrow().is_awaited())
                && self.sessions_of(*pid).any(|other| other == key)
        })
    }
}
