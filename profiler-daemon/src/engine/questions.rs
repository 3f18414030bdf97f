//! Answers about the always-on sampler.

use profiler_proto::v1::Status;
use profiler_report::text::total;

use super::{Engine, Question};
use crate::clock::{Now, SECOND};

/// Keeps the answer within gRPC's usual size.
const MAX_PROBLEMS: usize = 200;

impl Engine {
    pub(super) fn answer_questions(&mut self, now: Now) {
        while self.questions.front().is_some_and(|(asked_ns, _)| self.has_stored_until(*asked_ns, now)) {
            match self.questions.pop_front().map(|(_, question)| question) {
                Some(Question::History(span, reply)) => {
                    let history = self.always_on.as_ref();
                    let snapshot =
                        history.map(|history| history.store.snapshot(span, now.unix_ns, history.period_ns));
                    self.assembler.symbolizer.name_new_sites();
                    let _ = reply.send(snapshot);
                }
                Some(Question::Status(reply)) => drop(reply.send(self.status())),
                Some(Question::Probing(id, uid, order)) => self.obey(id, uid, order, now),
                None => {}
            }
        }
    }

    fn status(&self) -> Status {
        let binaries = &self.processes.binaries;
        let status = Status {
            version: env!("CARGO_PKG_VERSION").into(),
            started_unix_ns: self.started_unix_ns,
            cpus: self.kernel.cpus() as u32,
            processes: self.processes.len() as u32,
            recordings: (self.recordings.len() + self.probings.len()) as u32,
            unwind_table_bytes: binaries.tables.used_bytes(),
            problems: binaries.problems().into_iter().take(MAX_PROBLEMS).collect(),
            ..Status::default()
        };
        let Some(sampling) = &self.always_on else { return status };
        let books = &sampling.books;
        Status {
            frequency_hz: (SECOND / sampling.period_ns) as u32,
            taken: books.taken,
            stored: books.stored,
            lost: books.lost.clone(),
            in_flight: books.taken.saturating_sub(books.stored + total(&books.lost)),
            incomplete: books.incomplete.clone(),
            incomplete_processes: books.incomplete_processes(),
            throttled: books.throttled,
            history_start_unix_ns: sampling.store.start_ns,
            history_bytes: sampling.store.bytes() as u64,
            ..status
        }
    }
}
