//! An exporter's loop. It reads the disk behind a cursor, so an outage holds up nothing and costs no memory.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::time::Duration;

use anyhow::{Context, Result};
use profiler_history::{Archive, Cursor, Position, Tail, View};
use profiler_proto::v1::ExporterStatus;

use crate::sink::{FIRST_RETRY, Refused, Sink, Throttled};

const LAST_RETRY: Duration = Duration::from_secs(60);

/// The history that exporters read.
pub trait Source: Send + Sync {
    fn view(&self) -> View;
    /// Keeps an event for the daemon's status.
    fn note(&self, event: String);
}

impl Source for Archive {
    fn view(&self) -> View {
        self.view()
    }

    fn note(&self, event: String) {
        self.note(event);
    }
}

#[derive(Clone)]
pub(crate) struct Progress(Arc<Mutex<(ExporterStatus, Position)>>);

impl Progress {
    fn lock(&self) -> MutexGuard<'_, (ExporterStatus, Position)> {
        self.0.lock().expect("a panic ends the daemon")
    }

    pub(crate) fn status(&self, view: &View) -> ExporterStatus {
        let (status, position) = self.lock().clone();
        ExporterStatus { backlog_ns: view.time_after(position) as u64, ..status }
    }
}

pub(crate) struct Exporter {
    name: &'static str,
    sink: Box<dyn Sink>,
    source: Arc<dyn Source>,
    folder: PathBuf,
    tail: Tail,
    last_view: View,
    cursor: Cursor,
    saved: Cursor,
    pub(crate) progress: Progress,
}

impl Exporter {
    pub(crate) fn new(
        name: &'static str,
        sink: Box<dyn Sink>,
        source: Arc<dyn Source>,
        folder: &Path,
    ) -> Result<Self> {
        let cursor = match Cursor::load(folder, name) {
            Err(profiler_history::Error::Damaged) => {
                source.note(format!("the cursor of {name} is damaged, so all of history is sent again"));
                Cursor::default()
            }
            cursor => cursor.with_context(|| format!("cannot read the cursor of {name}"))?,
        };
        let status = ExporterStatus { name: name.into(), ..ExporterStatus::default() };
        Ok(Self {
            name,
            sink,
            last_view: source.view(),
            source,
            folder: folder.into(),
            tail: Tail::default(),
            progress: Progress(Arc::new(Mutex::new((status, cursor.position)))),
            saved: cursor.clone(),
            cursor,
        })
    }

    /// Ends once `stopping` is closed and all has been sent.
    pub(crate) fn run(mut self, interval: Duration, stopping: &mpsc::Receiver<()>) {
        let (mut is_stopping, mut retry) = (false, FIRST_RETRY);
        loop {
            let (before, mut refused) = (self.cursor.position, Refused::default());
            let result = self.catch_up(&mut refused);
            if let Refused { samples: samples @ 1.., why } = refused {
                self.source.note(format!("{} refused {samples} samples: {why}", self.name));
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
        let view = self.source.view();
        let gone = std::mem::replace(&mut self.last_view, view.clone()).gone_from(&view);
        if let unsent_ns @ 1.. = gone.time_after(self.cursor.position) {
            let unsent = profiler_report::text::duration(unsent_ns as u64);
            self.source.note(format!("{unsent} of history expired before it was sent to {}", self.name));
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
