//! Sending history elsewhere. Each exporter is a thread that reads the disk behind a cursor, so an
//! outage holds up nothing and costs no memory.

mod options;
mod otlp;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::time::Duration;

use anyhow::{Context, Result};
use profiler_export::Encoded;
use profiler_history::{Cursor, Position, StoredWindow, Tail, View};
use profiler_proto::v1::ExporterStatus;
use tokio::sync::oneshot;

pub use self::options::Destinations;
use crate::store::Archive;

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(60);

/// A failure after which the server asked for this long a rest.
#[derive(Debug, thiserror::Error)]
#[error("it asked for a rest of {0:?}")]
struct Throttled(Duration);

/// Samples that a server turned down for good, and why it did the last.
#[derive(Default)]
struct Refused {
    samples: u64,
    why: String,
}

impl Refused {
    fn add(&mut self, samples: u64, why: String) {
        if samples > 0 {
            *self = Self { samples: self.samples + samples, why };
        }
    }
}

trait Sink: Send {
    /// Whether it answers queries as history does, for which it takes sums and idle windows too.
    fn mirrors_history(&self) -> bool;
    /// The cursor is saved after this many windows.
    fn at_once(&self) -> usize;
    fn prepare(&mut self, cursor: &mut Cursor) -> Result<()>;
    /// After an error it is given the same windows again.
    fn send(&mut self, windows: &[StoredWindow], cursor: &Cursor) -> Result<Refused>;
}

impl Sink for profiler_export::Writer {
    fn mirrors_history(&self) -> bool {
        true
    }

    fn at_once(&self) -> usize {
        usize::MAX
    }

    fn prepare(&mut self, cursor: &mut Cursor) -> Result<()> {
        self.prepare(cursor)
    }

    fn send(&mut self, windows: &[StoredWindow], cursor: &Cursor) -> Result<Refused> {
        self.write(windows.iter().map(|window| (window, Encoded::of(&window.profile))), cursor)?;
        Ok(Refused::default())
    }
}

/// Sinks whose options have been checked.
pub(crate) struct Sinks(Vec<(&'static str, Box<dyn Sink>)>, Duration);

impl Sinks {
    pub(crate) fn new(to: &Destinations, node: &str) -> Result<Self> {
        let mut sinks: Vec<(_, Box<dyn Sink>)> = Vec::new();
        if !to.clickhouse.is_empty() {
            let writer =
                profiler_export::Writer::new(&to.clickhouse, &to.access, to.clickhouse_retention, node)?;
            sinks.push(("clickhouse", Box::new(writer)));
        }
        if let Some(url) = &to.otlp.otlp_endpoint {
            sinks.push(("otlp", Box::new(otlp::Sender::new(url, &to.otlp)?)));
        }
        Ok(Self(sinks, to.export_interval))
    }

    pub(crate) fn start(self, archive: &Archive, folder: &Path) -> Result<(Reports, Running)> {
        let (mut reports, mut running) = (Reports { archive: archive.clone(), each: Vec::new() }, Vec::new());
        for (name, sink) in self.0 {
            let cursor = match Cursor::load(folder, name) {
                Err(profiler_history::Error::Damaged) => {
                    archive.note(format!("the cursor of {name} is damaged, so all of history is sent again"));
                    Cursor::default()
                }
                cursor => cursor.with_context(|| format!("cannot read the cursor of {name}"))?,
            };
            let status = ExporterStatus { name: name.into(), ..ExporterStatus::default() };
            let progress = Progress(Arc::new(Mutex::new((status, cursor.position))));
            reports.each.push(progress.clone());
            let (archive, folder, tail) = (archive.clone(), folder.into(), Tail::default());
            let exporter = Exporter {
                name,
                sink,
                last_view: archive.view(),
                archive,
                folder,
                tail,
                saved: cursor.clone(),
                cursor,
                progress,
            };
            let ((stop, stopping), (ending, ended)) = (mpsc::channel(), oneshot::channel());
            std::thread::Builder::new().name(name.into()).spawn(move || {
                exporter.run(self.1, &stopping);
                drop(ending);
            })?;
            running.push((stop, ended));
        }
        Ok((reports, Running(running)))
    }
}

#[derive(Default)]
pub(crate) struct Running(Vec<(mpsc::Sender<()>, oneshot::Receiver<()>)>);

impl Running {
    /// Ends once all that is on the disk has been sent, which may be never.
    pub(crate) async fn drain(self) {
        let (stops, ends): (Vec<_>, Vec<_>) = self.0.into_iter().unzip();
        drop(stops);
        for ended in ends {
            let _ = ended.await;
        }
    }
}

#[derive(Clone)]
struct Progress(Arc<Mutex<(ExporterStatus, Position)>>);

impl Progress {
    fn lock(&self) -> MutexGuard<'_, (ExporterStatus, Position)> {
        self.0.lock().expect("a panic ends the daemon")
    }
}

#[derive(Clone, Default)]
pub(crate) struct Reports {
    archive: Archive,
    each: Vec<Progress>,
}

impl Reports {
    pub(crate) fn now(&self) -> Vec<ExporterStatus> {
        let report = |progress: &Progress| {
            let (status, position) = progress.lock().clone();
            ExporterStatus { backlog_ns: self.archive.view().time_after(position) as u64, ..status }
        };
        self.each.iter().map(report).collect()
    }
}

struct Exporter {
    name: &'static str,
    sink: Box<dyn Sink>,
    archive: Archive,
    folder: PathBuf,
    tail: Tail,
    last_view: View,
    cursor: Cursor,
    saved: Cursor,
    progress: Progress,
}

impl Exporter {
    fn run(mut self, interval: Duration, stopping: &mpsc::Receiver<()>) {
        let (mut is_stopping, mut retry) = (false, FIRST_RETRY);
        loop {
            let (before, mut refused) = (self.cursor.position, Refused::default());
            let result = self.catch_up(&mut refused);
            if let Refused { samples: samples @ 1.., why } = refused {
                self.archive.note(format!("{} refused {samples} samples: {why}", self.name));
            }
            // Ever longer rests would never catch up with a server that takes a little at a time.
            if self.cursor.position != before {
                retry = FIRST_RETRY;
            }
            self.report(result.as_ref().err());
            let asked =
                result.as_ref().err().and_then(|error| error.downcast_ref()).map(|Throttled(rest)| *rest);
            let rest = match result {
                Ok(()) if is_stopping => return,
                Ok(()) => {
                    retry = FIRST_RETRY;
                    interval
                }
                Err(_) if is_stopping => FIRST_RETRY,
                Err(_) => {
                    let doubled = (2 * retry).min(LAST_RETRY);
                    std::mem::replace(&mut retry, doubled)
                }
            };
            // Or hosts that failed together would come back together.
            let jitter = 0.75 + f64::from(getrandom::u32().unwrap_or(0) % 256) / 1024.0;
            let rest = rest.mul_f64(jitter).max(asked.unwrap_or_default());
            if is_stopping || asked.is_some() {
                std::thread::sleep(rest);
                is_stopping |= stopping.try_recv() == Err(mpsc::TryRecvError::Disconnected);
            } else {
                is_stopping = stopping.recv_timeout(rest) == Err(mpsc::RecvTimeoutError::Disconnected);
            }
        }
    }

    fn report(&self, error: Option<&anyhow::Error>) {
        let failure = error.map(|error| format!("{error:#}")).unwrap_or_default();
        let status = &mut self.progress.lock().0;
        status.failures += u64::from(error.is_some());
        match (status.failure.is_empty(), error) {
            (true, Some(_)) => tracing::warn!("exporting to {} failed: {failure}", self.name),
            (false, None) => tracing::info!("exporting to {} works again", self.name),
            _ => {}
        }
        status.failure = failure;
    }

    fn catch_up(&mut self, all_refused: &mut Refused) -> Result<()> {
        let view = self.archive.view();
        let gone = std::mem::replace(&mut self.last_view, view.clone()).gone_from(&view);
        if let unsent_ns @ 1.. = gone.time_after(self.cursor.position) {
            let unsent = profiler_report::text::duration(unsent_ns as u64);
            self.archive.note(format!("{unsent} of history expired before it was sent to {}", self.name));
        }
        loop {
            let prepared = self.sink.prepare(&mut self.cursor);
            self.save().and(prepared)?;
            let next = self.tail.read(&view, self.cursor.position, self.sink.mirrors_history());
            let Some((windows, end)) = next.context("cannot read history")? else { return Ok(()) };
            for windows in windows.chunks(self.sink.at_once()) {
                let samples: u64 = windows
                    .iter()
                    .filter(|each| each.sum.is_none_or(|sum| sum.stands_alone))
                    .map(|each| each.profile.total().samples)
                    .sum();
                let Refused { samples: refused, why } = self.sink.send(windows, &self.cursor)?;
                all_refused.add(refused, why);
                let mut progress = self.progress.lock();
                progress.0.sent += samples - refused;
                progress.0.refused += refused;
                drop(progress);
                self.cursor.position = windows.last().map_or(end, |window| window.position);
                self.save()?;
            }
            self.cursor.position = end;
            self.save()?;
            if view.time_after(end) == 0 {
                return Ok(());
            }
        }
    }

    fn save(&mut self) -> Result<()> {
        self.progress.lock().1 = self.cursor.position;
        if self.saved != self.cursor {
            self.cursor.save(&self.folder, self.name).context("cannot save the cursor")?;
            self.saved = self.cursor.clone();
        }
        Ok(())
    }
}
