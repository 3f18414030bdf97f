//! Answers about the always-on sampler.

use profiler_proto::v1::Status;
use profiler_report::text::total;

use super::{Engine, Question};
use crate::clock::Now;

/// Keeps the answer within gRPC's usual size.
const MAX_PROBLEMS: usize = 200;

impl Engine {
    pub(super) fn answer_questions(&mut self, now: Now) {
        while self.questions.front().is_some_and(|(asked_ns, _)| self.has_stored_until(*asked_ns, now)) {
            match self.questions.pop_front().map(|(_, question)| question) {
                Some(Question::History(span, reply)) => {
                    self.count_open_waits(now);
                    let past = self.always_on.as_ref().map(|sampling| {
                        sampling.store.history_of(
                            span,
                            &self.archiving.archive,
                            now.unix_ns,
                            sampling.period_ns,
                        )
                    });
                    self.assembler.symbolizer.name_new_sites();
                    let _ = reply.send(past);
                }
                Some(Question::Close(closed)) if self.always_on.is_some() => {
                    self.count_open_waits(now);
                    self.close_windows(None);
                    self.archiving.archive.close(closed);
                }
                Some(Question::Status(reply)) => drop(reply.send(self.status())),
                Some(Question::Probing(id, caller, order)) => self.obey(id, &caller, order, now),
                Some(Question::Close(_)) | None => {}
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
            sessions: self.session_statuses(),
            unwind_table_bytes: binaries.tables.used_bytes(),
            problems: binaries.problems().into_iter().take(MAX_PROBLEMS).collect(),
            ..Status::default()
        };
        let Some(sampling) = &self.always_on else { return status };
        let (books, archive) = (&sampling.books, &self.archiving.archive);
        let report = archive.report();
        Status {
            frequency_hz: super::sessions::frequency_hz(sampling),
            taken: books.taken,
            stored: books.stored,
            lost: books.lost.clone(),
            in_flight: books.taken.saturating_sub(books.stored + total(&books.lost)),
            incomplete: books.incomplete.clone(),
            incomplete_processes: books.incomplete_processes(),
            throttled: books.throttled,
            history_start_unix_ns: archive.start_unix_ns().unwrap_or(sampling.store.start_ns),
            history_bytes: report.bytes,
            events: report.events.into(),
            problems: report.problems.into_iter().take(MAX_PROBLEMS).chain(status.problems.clone()).collect(),
            ..status
        }
    }
}
