//! Reading windows in the order in which they were written, for exporters.

use profiler_model::time::{WINDOW_NS, window_start};
use profiler_report::collector::{Collector, Limit, Shape};
use profiler_report::{Coverage, Profile, Selector, WALL};

use crate::counts::Counts;
use crate::error::unless_damaged;
use crate::file::{HistoryFile, Window};
use crate::loading::Loader;
use crate::reading::Listed;
use crate::salvage::lost;
use crate::{Error, Position, Result, View, sums};

/// A batch ends once it has passed this.
const BATCH_BYTES: usize = 8 << 20;
const BATCH_WINDOWS: usize = 720;

pub struct StoredWindow {
    /// What its file is known by, among those of all hosts.
    pub origin: String,
    pub position: Position,
    pub sum: Option<Sum>,
    /// A window that was written before it may have the same start.
    pub is_late: bool,
    pub profile: Profile,
}

/// The windows of its file from one id to another, added up. It comes after them.
#[derive(Clone, Copy)]
pub struct Sum {
    pub first: i64,
    pub last: i64,
    /// They were removed before the cursor came to them.
    pub stands_alone: bool,
}

/// It keeps the definitions of the file that it is in, so that each is read once.
#[derive(Default)]
pub struct Tail {
    file: u64,
    loader: Option<Loader>,
}

impl View {
    /// Roughly how much time the windows after a position cover.
    pub fn time_after(&self, position: Position) -> i64 {
        let left = self.files.iter().filter(|file| file.number >= position.file).map(|file| {
            let passed = if file.number == position.file { position.id.min(file.last_id) } else { 0 };
            let share = (file.last_id - passed) as f64 / file.last_id.max(1) as f64;
            (share * file.span.end.abs_diff(file.span.start) as f64) as i64
        });
        left.fold(0, i64::saturating_add)
    }

    /// The files that a later view no longer has.
    pub fn gone_from(&self, later: &Self) -> Self {
        let is_gone = |file: &&Listed| later.files.iter().all(|other| other.number != file.number);
        Self { files: self.files.iter().filter(is_gone).cloned().collect(), ..self.clone() }
    }
}

impl Tail {
    /// The next windows, and the position after them, or `None` at the end. Only a mirror of history gets
    /// idle windows, sums whose parts were read, and spans that are not widened to whole windows.
    pub fn read(
        &mut self,
        view: &View,
        after: Position,
        is_mirror: bool,
    ) -> Result<Option<(Vec<StoredWindow>, Position)>> {
        let _reading = view.shared.reading.read();
        let has_more = |listed: &&Listed| Position { file: listed.number, id: listed.last_id } > after;
        let Some(listed) = view.files.iter().find(has_more) else { return Ok(None) };
        let after = if listed.number == after.file { after.id } else { 0 };
        let previous = view.files.iter().rfind(|file| file.number < listed.number);
        let previous_end = previous.map_or(i64::MIN, |file| file.span.end);
        let read = self
            .read_file(listed, previous_end, after, is_mirror, || view.shared.report_damage(listed.number));
        if let Err(Error::Damaged) = read {
            view.shared.report_damage(listed.number);
        }
        read.map(Some)
    }

    fn read_file(
        &mut self,
        listed: &Listed,
        previous_end: i64,
        after: i64,
        is_mirror: bool,
        report_damage: impl Fn(),
    ) -> Result<(Vec<StoredWindow>, Position)> {
        if self.file != listed.number {
            *self = Self { file: listed.number, ..Self::default() };
        }
        let file = HistoryFile::open(&listed.path)?;
        let (origin, (windows, is_whole)) = (file.origin()?, file.windows()?);
        if !is_whole {
            report_damage();
        }
        // Repair may have cost a file its origin, and then its sums cannot be matched with their parts.
        let wants_sums = is_mirror && !origin.boot_id.is_empty();
        let at = |id| Position { file: listed.number, id };
        let (mut batch, mut bytes) = (Vec::new(), 0);
        let (passed, ahead) = windows.split_at(windows.partition_point(|window| window.id <= after));
        let mut reached = passed.iter().map(|window| window.span.end).fold(previous_end, i64::max);
        for window in ahead.iter().take_while(|window| window.id <= listed.last_id) {
            let is_late = window_start(window.span.start) < reached;
            reached = reached.max(window.span.end);
            let stands_alone = sums::parts(&windows, window).next().is_none();
            // A batch ends with a sum, so that the cursor has come to the next hour before that is read.
            if !stands_alone && !wants_sums {
                return Ok((batch, at(window.id)));
            }
            let mut profile = match unless_damaged(self.profile(&file, window))? {
                Some(profile) => profile,
                None if stands_alone => {
                    report_damage();
                    Profile::covering(coverage(window, &lost(window)))
                }
                None => return Ok((batch, at(window.id))),
            };
            bytes += profile.bytes();
            let sum =
                window.summed.clone().map(|ids| Sum { first: *ids.start(), last: *ids.end(), stands_alone });
            let since_ns =
                if origin.boot_id.is_empty() { window.odometer_ns } else { origin.odometer_at_boot_ns };
            let origin = format!("{}/{since_ns}/{}", origin.boot_id, listed.number);
            if !is_mirror {
                let Coverage { start_unix_ns: start, end_unix_ns: end, .. } = &mut profile.coverage;
                (*start, *end) = (window_start(*start), window_start(*end - 1) + WINDOW_NS);
            }
            if is_mirror || !is_idle(&profile) {
                batch.push(StoredWindow { origin, position: at(window.id), sum, is_late, profile });
            }
            if sum.is_some() || bytes > BATCH_BYTES || batch.len() == BATCH_WINDOWS {
                return Ok((batch, at(window.id)));
            }
        }
        Ok((batch, at(listed.last_id)))
    }

    fn profile(&mut self, file: &HistoryFile, window: &Window) -> Result<Profile> {
        let counts: Counts = file.counts(window.id)?;
        let selector = Selector::default();
        let mut collector = Collector::new(coverage(window, &counts), &selector, Shape::Profile, Limit::NONE);
        let loader = self.loader.get_or_insert_with(|| Loader::new(collector.new_catalog()));
        while loader.lacks(counts.definitions) {
            loader.read_row(file, &selector)?;
        }
        loader.catalog.forget_copies();
        for counts in &counts.threads {
            collector.add(&mut loader.catalog, counts.thread, counts.weights(window.period_ns as u64))?;
        }
        Ok(collector.finish())
    }
}

fn is_idle(profile: &Profile) -> bool {
    let Coverage { lost, throttled, .. } = &profile.coverage;
    profile.samples().next().is_none() && *throttled == 0 && lost.values().all(|count| *count == 0)
}

fn coverage(window: &Window, counts: &Counts) -> Coverage {
    Coverage {
        start_unix_ns: window.span.start,
        end_unix_ns: window.span.end,
        period_ns: window.period_ns as u64,
        lost: counts.lost.clone(),
        throttled: counts.throttled,
        measure: if counts.has_waits { WALL.into() } else { String::new() },
        ..Coverage::default()
    }
}
