//! The thread that writes closed windows to the disk, so that a slow or full one holds up nothing else.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use profiler_history::{Error, History, Importer, NOT_WRITTEN, Previous, Uptime, View};
use profiler_model::time::hull;
use profiler_report::text::local_time;
use profiler_report::{Coverage, Profile, Selector};
use rustix::time::ClockId;
use tokio::sync::oneshot;

use super::{Exporter, HISTORY_PATIENCE, Window};
use crate::Config;
use crate::clock::{self, SECOND};
use crate::labels::Labeller;

const UNWRITTEN_BYTES: usize = 32 << 20;
const TIDY_EVERY: Duration = Duration::from_secs(6);
/// Until a removed folder is made again, another daemon could take its place.
const CHECK_FOLDER_EVERY: Duration = Duration::from_secs(1);
/// A full disk may have room for few more names.
const MOST_NOTES: usize = 32;
/// The next windows would only fault the same pages in again.
const TRIM_EVERY: Duration = Duration::from_secs(20);
const KEPT_EVENTS: usize = 20;

/// A window, and the part of its five seconds in which the timer ran.
pub(crate) type Closed = (Range<i64>, Arc<Window>);

struct Unwritten {
    span: Range<i64>,
    window: Arc<Window>,
    /// It waits for names and labels until then. Later, a crash could cost more than 10 seconds.
    deadline: Instant,
}

/// A window moves from `unwritten` to `view` under one lock, so a query has it exactly once.
#[derive(Default)]
struct Shelf {
    unwritten: VecDeque<Unwritten>,
    view: View,
    report: Report,
    /// Told once all is written, or cannot be.
    closing: Option<oneshot::Sender<()>>,
}

#[derive(Clone, Default)]
pub(crate) struct Report {
    pub(crate) bytes: u64,
    pub(crate) problems: Vec<String>,
    pub(crate) events: VecDeque<String>,
}

#[derive(Clone, Default)]
pub(crate) struct Archive(Arc<(Mutex<Shelf>, Condvar)>);

fn uptime_ns() -> i64 {
    clock::read_ns(ClockId::Boottime)
}

impl Archive {
    /// `gone` is told if the folder is removed and cannot be made again.
    pub(crate) fn open(config: &Config, labeller: Labeller, gone: oneshot::Sender<Error>) -> Result<Self> {
        let boot_id = procfs::sys::kernel::random::boot_id().context("cannot read the boot id")?;
        let history = History::open(&config.data_dir, config.limits, &Uptime { boot_id, ns: uptime_ns() })
            .with_context(|| format!("cannot keep history in {}", config.data_dir.display()))?;
        let (archive, period_ns) = (Self::default(), SECOND / u64::from(config.frequency_hz));
        archive.shelf().view = history.view();
        archive.shelf().report.bytes = history.bytes();
        if let Some(Previous { period_ns: previous_ns, end_unix_ns: end_ns, was_closed }) = history.previous {
            if !was_closed {
                archive.note(format!(
                    "the last daemon was cut off, and its history ends at {}",
                    local_time(end_ns)
                ));
            }
            if previous_ns != period_ns {
                let previous_hz = SECOND / previous_ns.max(1);
                archive.note(format!(
                    "the frequency changed from {previous_hz} Hz; each sample keeps its own weight"
                ));
            }
        }
        let as_lost = |(span, samples)| (span, Window::of_losses([(NOT_WRITTEN, samples)].into(), 0).into());
        archive.add(history.unwritten().iter().cloned().map(as_lost).collect());
        let has_waits = config.off_cpu;
        let writer = Writer {
            archive: archive.clone(),
            history: history.into(),
            labeller,
            period_ns,
            has_waits,
            stretch: None,
        };
        std::thread::Builder::new().name("archive".into()).spawn(move || writer.run(gone))?;
        Ok(archive)
    }

    fn shelf(&self) -> MutexGuard<'_, Shelf> {
        self.0.0.lock().expect("a panic ends the daemon")
    }

    /// Gives how many samples had to go for want of room. They count as lost in a window that stays.
    pub(crate) fn add(&self, windows: Vec<Closed>) -> u64 {
        let (mut shelf, deadline, mut dropped) = (self.shelf(), Instant::now() + HISTORY_PATIENCE, 0);
        let mut bytes: usize = shelf.unwritten.iter().map(|each| each.window.bytes()).sum();
        for (span, mut window) in windows {
            if bytes > UNWRITTEN_BYTES && window.samples() > 0 {
                dropped += window.samples();
                let mut lost = window.lost.clone();
                *lost.entry(NOT_WRITTEN).or_default() += window.samples();
                window = Arc::new(Window::of_losses(lost, window.throttled));
            }
            bytes += window.bytes();
            // After days of a full disk, even the losses are only summed. The first may be being written.
            match shelf.unwritten.iter_mut().skip(1).last().filter(|_| bytes > 2 * UNWRITTEN_BYTES) {
                Some(last) if window.samples() == 0 => {
                    Arc::make_mut(&mut last.window).add_losses(&window);
                    last.span = hull(last.span.clone(), span);
                }
                _ => shelf.unwritten.push_back(Unwritten { span, window, deadline }),
            }
        }
        self.0.1.notify_one();
        dropped
    }

    pub(crate) fn close(&self, closed: oneshot::Sender<()>) {
        self.shelf().closing = Some(closed);
        self.0.1.notify_one();
    }

    pub(super) fn contents(&self) -> (Vec<Closed>, View) {
        let shelf = self.shelf();
        (
            shelf.unwritten.iter().map(|each| (each.span.clone(), each.window.clone())).collect(),
            shelf.view.clone(),
        )
    }

    pub(crate) fn view(&self) -> View {
        self.shelf().view.clone()
    }

    pub(crate) fn start_unix_ns(&self) -> Option<i64> {
        self.shelf().view.start_unix_ns()
    }

    pub(crate) fn report(&self) -> Report {
        self.shelf().report.clone()
    }

    pub(crate) fn note(&self, event: String) {
        tracing::warn!("{event}");
        let events = &mut self.shelf().report.events;
        events.push_back(format!("{}: {event}", local_time(clock::unix_ns())));
        events.drain(..events.len().saturating_sub(KEPT_EVENTS));
    }
}

impl profiler_export::Source for Archive {
    fn view(&self) -> View {
        self.view()
    }

    fn note(&self, event: String) {
        self.note(event);
    }
}

struct Writer {
    archive: Archive,
    history: Importer,
    labeller: Labeller,
    period_ns: u64,
    has_waits: bool,
    /// What has been written since the last break in sampling.
    stretch: Option<Range<i64>>,
}

impl Writer {
    fn run(mut self, gone: oneshot::Sender<Error>) {
        let (mut failure, mut trimmed, mut gone) = (None, Instant::now(), Some(gone));
        loop {
            let closing = self.archive.shelf().closing.take();
            let written = self.write_all();
            if let Some(closed) = closing {
                if let Err(error) = written.and_then(|()| self.history.close()) {
                    let samples = self.note_unwritten();
                    tracing::error!("the last {samples} samples cannot be written: {error}");
                }
                return drop(closed);
            }
            let tidied = self.history.tidy(uptime_ns());
            if trimmed.elapsed() > TRIM_EVERY {
                crate::heap::give_back();
                trimmed = Instant::now();
            }
            let error = written.and(tidied).err();
            match (std::mem::replace(&mut failure, error.as_ref().map(Error::to_string)), &failure) {
                (None, Some(error)) => self.archive.note(format!("writing history failed: {error}")),
                (Some(_), None) => self.archive.note("history is being written again".into()),
                _ => {}
            }
            if let Some(error @ Error::Gone(..)) = error {
                gone.take().map(|gone| gone.send(error));
            }

            let failure = failure
                .iter()
                .map(|error| format!("history cannot be written ({error}), and waits in memory"));
            let damaged = self.history.files_set_aside().into_iter().map(|path| {
                format!(
                    "{} is damaged and was set aside; what could be read of it is still in history",
                    path.display()
                )
            });
            let problems: Vec<String> = failure.clone().chain(damaged).collect();
            let mut shelf = self.archive.shelf();
            (shelf.view, shelf.report.bytes, shelf.report.problems) =
                (self.history.view(), self.history.bytes(), problems);
            drop(shelf);
            self.wait(failure.len() > 0);
        }
    }

    /// Until there is something to do. After a failure, more windows are no reason to try again.
    fn wait(&self, has_failed: bool) {
        let until = Instant::now() + TIDY_EVERY;
        let is_idle =
            |shelf: &mut Shelf| shelf.closing.is_none() && (has_failed || shelf.unwritten.is_empty());
        loop {
            let waited =
                self.archive.0.1.wait_timeout_while(self.archive.shelf(), CHECK_FOLDER_EVERY, is_idle);
            let was_idle = waited.is_ok_and(|(_, waited)| waited.timed_out());
            if !was_idle || Instant::now() >= until || !self.history.has_folder() {
                return;
            }
        }
    }

    /// Leaves word for the next daemon, which counts the samples as lost. Gives how many they are.
    fn note_unwritten(&mut self) -> u64 {
        let (mut windows, _) = self.archive.contents();
        windows.retain(|(span, _)| self.history.unwritten().iter().all(|(noted, _)| noted != span));
        let taken = |(_, window): &Closed| window.samples() + window.lost.values().sum::<u64>();
        for some in windows.chunks(windows.len().div_ceil(MOST_NOTES).max(1)) {
            let span = some.iter().map(|(span, _)| span.clone()).reduce(hull).unwrap_or_default();
            // Without the note the span is still a hole, but of an unknown number of samples.
            let _ = self.history.note_unwritten(&(span, some.iter().map(taken).sum()));
        }
        windows.iter().map(taken).sum()
    }

    fn write_all(&mut self) -> profiler_history::Result<()> {
        loop {
            let next = self
                .archive
                .shelf()
                .unwritten
                .front()
                .map(|next| (next.span.clone(), next.window.clone(), next.deadline));
            let Some((span, window, deadline)) = next else { return Ok(()) };
            // Within one file, the time between two windows would read as idle.
            if self.stretch.take_if(|stretch| span.start > stretch.end || span.end < stretch.start).is_some()
            {
                self.history.close()?;
            }
            self.labeller.await_containers(window.counts.keys().map(|(thread, _)| &thread.cgroup), deadline);
            let coverage = Coverage {
                start_unix_ns: span.start,
                end_unix_ns: span.end,
                period_ns: self.period_ns,
                measure: super::measure(self.has_waits),
                ..Coverage::default()
            };
            let everything = Selector::default();
            let mut exporter = Exporter::new(
                Profile::covering(coverage),
                self.period_ns,
                &everything,
                &self.labeller,
                deadline,
            );
            exporter.add(&window);
            self.history.import(&exporter.profile, uptime_ns())?;
            self.stretch = self.stretch.take().into_iter().chain([span]).reduce(hull);
            let mut shelf = self.archive.shelf();
            shelf.unwritten.pop_front();
            shelf.view = self.history.view();
        }
    }
}
