//! Asking the sandboxed workers. Each kind of request has a lane of threads, and each thread a worker.

mod subject;

use std::io;
use std::time::Duration;

use profiler_inspect::worker::Worker;
use profiler_model::inspection::Request;
use profiler_pipeline::{Event, Subject, Ticket};

use self::subject::Key;
use crate::inbox::Inbox;
use crate::pool::{Pool, Priority, Settings};

const PARSING: Settings = Settings {
    name: "",
    priority: Priority::Usual,
    patience: Duration::from_millis(300),
    most_threads: 16,
    most_in_group: 4,
};
/// What is in a process's memory goes with it, and a process may be held until it has been read.
const READING_MEMORY: Settings = Settings {
    name: "read-memory",
    priority: Priority::Urgent,
    patience: Duration::from_millis(30),
    ..PARSING
};

type Lane = Pool<Key, Worker>;

pub(crate) struct Workers {
    inspect: Lane,
    tables: Lane,
    names: Lane,
    plans: Lane,
    /// Its workers are given processes' memory, and so are kept from those that parse files.
    memory: Lane,
    inbox: Inbox,
}

impl Workers {
    pub(crate) fn new(inbox: Inbox) -> io::Result<Self> {
        let parsing = |name| Lane::new(Settings { name, ..PARSING });
        Ok(Self {
            inspect: parsing("inspect")?,
            tables: parsing("unwind")?,
            names: parsing("symbolize")?,
            plans: parsing("probes")?,
            memory: Lane::new(READING_MEMORY)?,
            inbox,
        })
    }

    pub(crate) fn ask(&self, ticket: Ticket, subject: Subject, request: Request) {
        let lane = match (&subject, &request) {
            (Subject::Nothing | Subject::Memory { .. } | Subject::CommandLine { .. }, _) => &self.memory,
            (_, Request::Inspect) => &self.inspect,
            (_, Request::CompileTable) => &self.tables,
            (_, Request::PlanProbes { .. }) => &self.plans,
            _ => &self.names,
        };
        let inbox = self.inbox.clone();
        lane.run(subject::claims(&subject), move |worker| {
            inbox.send(Event::Inspected(ticket, subject::call(worker, &subject, &request)));
            // Only now, since a worker that waits for a file system may never exit.
            worker.reap();
        });
    }
}
