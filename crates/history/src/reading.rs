//! Queries.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, RwLock};

use profiler_model::time::hull;
use profiler_report::{Covered, Profile, Selector, Steps, Thread, ThreadId, Weight};

use crate::counts::{Counts, add_losses};
use crate::error::unless_damaged;
use crate::file::{HistoryFile, Window};
use crate::known::Known;
use crate::salvage::lost;
use crate::{Error, NO_WAITS, Result, Sampled, stretches, sums};

pub struct Query<'a> {
    /// Unix time. It is widened to whole windows.
    pub span: Range<i64>,
    /// Only its choice of threads applies here.
    pub selector: &'a Selector,
    /// If not, all samples go to one blank thread, which is much quicker.
    pub keeps_threads: bool,
    pub most_bytes: usize,
    pub is_cancelled: &'a AtomicBool,
}

/// What queries and the writer tell each other.
#[derive(Default)]
pub(crate) struct Shared {
    /// Queries hold it, so that no windows are removed under them.
    pub(crate) reading: RwLock<()>,
    /// The numbers of the files in which a query met damage.
    pub(crate) damaged: Mutex<BTreeSet<u64>>,
}

impl Shared {
    pub(crate) fn report_damage(&self, number: u64) {
        self.damaged.lock().map(|mut damaged| damaged.insert(number)).ok();
    }
}

#[derive(Clone)]
pub(crate) struct Listed {
    pub(crate) number: u64,
    pub(crate) path: PathBuf,
    pub(crate) span: Range<i64>,
    pub(crate) last_id: i64,
    pub(crate) stores_idle: bool,
    /// Some of its sums have lost their parts.
    pub(crate) is_thinned: bool,
}

/// History as it was at one moment: windows that are written later are not in it.
#[derive(Clone, Default)]
pub struct View {
    pub(crate) files: Arc<[Listed]>,
    pub(crate) shared: Arc<Shared>,
    pub(crate) beginning: Beginning,
}

/// Only expiry moves it later, so a file that is deleted under the daemon leaves a hole.
#[derive(Clone, Copy, Default)]
pub(crate) struct Beginning {
    pub(crate) unix_ns: Option<i64>,
    /// There was history before it.
    pub(crate) is_cut: bool,
}

impl Beginning {
    pub(crate) fn include(&mut self, unix_ns: i64) {
        self.unix_ns = Some(self.unix_ns.map_or(unix_ns, |earliest| earliest.min(unix_ns)));
    }
}

fn overlap(a: &Range<i64>, b: &Range<i64>) -> bool {
    a.start < b.end && b.start < a.end
}

impl View {
    pub fn start_unix_ns(&self) -> Option<i64> {
        self.beginning.unix_ns
    }

    pub fn end_unix_ns(&self) -> Option<i64> {
        self.files.iter().map(|file| file.span.end).max()
    }

    /// Whether there was history before its start, which has expired or been deleted.
    pub fn is_cut(&self) -> bool {
        self.beginning.is_cut
    }

    /// The gaps on either side of each file that has no idle windows.
    fn maybe_idle(&self) -> Covered {
        let mut gaps = Covered::default();
        for (index, file) in self.files.iter().enumerate() {
            let next = self.files.get(index + 1);
            // Where a file is missing, so is history.
            let is_in_turn = next.is_none_or(|next| next.number == file.number + 1);
            if is_in_turn && !(file.stores_idle && next.is_none_or(|next| next.stores_idle)) {
                gaps.add(file.span.end..next.map_or(i64::MAX, |next| next.span.start));
            }
        }
        gaps
    }

    /// Adds to `profile`, whose span grows where only an hour's sum is left.
    pub fn read(&self, query: &Query, profile: &mut Profile) -> Result<Sampled> {
        self.read_into(query, profile, None)
    }

    /// Adds only the time of each window.
    pub fn read_timeline(&self, query: &Query, steps: &mut Steps) -> Result<Sampled> {
        self.read_into(query, &mut Profile::default(), Some(steps))
    }

    /// Widens a span until it cuts through no sum whose parts are gone. Late windows make sums overlap, so the span
    /// of one may hold some samples of the next.
    fn widen(&self, mut span: Range<i64>) -> Range<i64> {
        let hours = sums::end_hours(&span);
        let may_reach_out =
            |file: &&Listed| file.is_thinned && hours.iter().any(|hour| overlap(hour, &file.span));
        let mut sums = Vec::new();
        for listed in self.files.iter().filter(may_reach_out) {
            // The reading that follows tells of any failure.
            let (windows, _) =
                HistoryFile::open(&listed.path).and_then(|file| file.windows()).unwrap_or_default();
            sums.extend(sums::spans_alone(&windows));
        }
        while let Some(index) = sums.iter().position(|sum| overlap(sum, &span)) {
            span = hull(span, sums.swap_remove(index));
        }
        span
    }

    fn read_into(
        &self,
        query: &Query,
        profile: &mut Profile,
        mut steps: Option<&mut Steps>,
    ) -> Result<Sampled> {
        let _reading = self.shared.reading.read();
        let span = if steps.is_some() { query.span.clone() } else { self.widen(query.span.clone()) };
        let query = &Query { span, ..*query };
        let mut sampled = Sampled { maybe_idle: self.maybe_idle(), ..Sampled::default() };
        for listed in self.files.iter().filter(|listed| overlap(&listed.span, &query.span)) {
            let problem = match read_file(listed, query, profile, steps.as_deref_mut(), &mut sampled) {
                Ok(true) => continue,
                Err(error @ (Error::Cancelled | Error::TooLarge(_))) => return Err(error),
                Ok(false) | Err(Error::Damaged) => {
                    self.shared.report_damage(listed.number);
                    Error::Damaged
                }
                Err(error) => error,
            };
            profile
                .coverage
                .missing
                .push(format!("some of {} cannot be read: {problem}", listed.path.display()));
        }
        Ok(sampled)
    }
}

/// False if it met damage.
fn read_file(
    listed: &Listed,
    query: &Query,
    profile: &mut Profile,
    steps: Option<&mut Steps>,
    sampled: &mut Sampled,
) -> Result<bool> {
    let file = HistoryFile::open(&listed.path)?;
    let (mut windows, is_whole) = file.windows()?;
    windows.retain(|window| window.summed.as_ref().map_or(window.id, |ids| *ids.end()) <= listed.last_id);
    // A late window does not tell that its time was idle but for its own samples.
    let holes = Vec::from_iter(listed.stores_idle.then(|| i64::MIN..sums::file_start(&windows)));
    let mut reader = Reader {
        file: &file,
        query,
        profile,
        steps,
        is_whole,
        covered: stretches::of(&windows),
        holes,
        lacks_waits: false,
        known: Known::default(),
        threads: Vec::new(),
        weights: Vec::new(),
    };

    let mut is_summed = vec![false; windows.len()];
    for sum in windows.iter().filter(|window| window.summed.is_some() && overlap(&window.span, &query.span)) {
        let parts = sums::parts(&windows, sum);
        let has_parts = parts.clone().next().is_some();
        let fits_a_step = reader.steps.as_ref().is_none_or(|steps| steps.holds(&sum.span));
        if (!has_parts || fits_a_step && parts.clone().all(|part| overlap(&part.span, &query.span)))
            && reader.add(sum, has_parts)?
        {
            parts.for_each(|part| is_summed[windows.partition_point(|window| window.id < part.id)] = true);
        }
    }
    for (window, is_summed) in windows.iter().zip(is_summed) {
        if !is_summed && window.summed.is_none() && overlap(&window.span, &query.span) {
            reader.add(window, false)?;
        }
    }
    reader.finish(sampled)
}

struct Reader<'a> {
    file: &'a HistoryFile,
    query: &'a Query<'a>,
    profile: &'a mut Profile,
    /// If set, it gets the samples' time, and the profile gets no samples.
    steps: Option<&'a mut Steps>,
    is_whole: bool,
    covered: Covered,
    /// Taken out of `covered` last, since a sum with a late window reaches back over earlier holes.
    holes: Vec<Range<i64>>,
    /// The query wants them. All of a file is from one run of the daemon.
    lacks_waits: bool,
    known: Known,
    /// `None` for those that are not wanted.
    threads: Vec<Option<ThreadId>>,
    /// By stack, when threads are not kept.
    weights: Vec<Weight>,
}

impl Reader<'_> {
    fn check(&self) -> Result<()> {
        if self.query.is_cancelled.load(Ordering::Relaxed) {
            return Err(Error::Cancelled);
        }
        if self.profile.bytes() > self.query.most_bytes {
            Err(Error::TooLarge(self.query.most_bytes))
        } else {
            Ok(())
        }
    }

    /// False if they are damaged.
    fn define_up_to(&mut self, row: i64) -> Result<bool> {
        let Query { selector, keeps_threads, .. } = *self.query;
        while self.known.lacks(row) {
            self.check()?;
            for thread in self.known.read_row(self.file)? {
                let wanted = Some(thread).filter(|thread| selector.accepts(thread));
                let kept = wanted.map(|thread| if keeps_threads { thread } else { Thread::default() });
                self.threads.push(kept.map(|thread| self.profile.add_thread(thread)));
            }
        }
        self.weights.resize(if keeps_threads { 0 } else { self.known.stack_count() }, Weight::default());
        Ok(self.known.has(row))
    }

    /// If it is damaged, its samples count as lost, unless it `has_parts` to read instead: then this is false.
    fn add(&mut self, window: &Window, has_parts: bool) -> Result<bool> {
        self.check()?;
        let counts = match unless_damaged(self.file.counts::<Counts>(window.id))? {
            Some(counts) if self.define_up_to(counts.definitions)? => counts,
            _ => {
                self.is_whole = false;
                if has_parts {
                    return Ok(false);
                }
                lost(window)
            }
        };
        let (coverage, period_ns) = (&mut self.profile.coverage, window.period_ns as u64);
        if counts.is_hole() {
            self.holes.push(window.span.clone());
        } else if has_parts {
            // Some of those may be gone.
            self.covered.add(window.span.clone());
        }
        if self.query.selector.wants_waits() && !counts.has_waits {
            self.lacks_waits = true;
            if !coverage.missing.iter().any(|missing| missing == NO_WAITS) {
                coverage.missing.push(NO_WAITS.into());
            }
            return Ok(true);
        }
        if window.summed.is_some() && !has_parts {
            coverage.start_unix_ns = coverage.start_unix_ns.min(window.span.start);
            coverage.end_unix_ns = coverage.end_unix_ns.max(window.span.end);
        }
        if !counts.threads.is_empty() && (coverage.period_ns == 0 || period_ns < coverage.period_ns) {
            coverage.period_ns = period_ns;
        }
        coverage.throttled = coverage.throttled.saturating_add(counts.throttled);
        add_losses(&mut coverage.lost, counts.lost);
        for counts in &counts.threads {
            let Some(thread) = *self.threads.get(counts.thread as usize).ok_or(Error::Damaged)? else {
                continue;
            };
            if let Some(steps) = &mut self.steps {
                let samples = counts.stacks().fold(0u64, |sum, (_, samples)| sum.saturating_add(samples));
                steps.add(window.span.clone(), samples.saturating_mul(period_ns));
                continue;
            }
            for (stack, samples) in counts.stacks() {
                let weight = Weight { samples, ns: samples.saturating_mul(period_ns) };
                if self.query.keeps_threads {
                    let stack = self.known.stack(stack, self.profile).ok_or(Error::Damaged)?;
                    self.profile.add_samples(thread, stack, weight);
                } else {
                    *self.weights.get_mut(stack as usize).ok_or(Error::Damaged)? += weight;
                }
            }
        }
        Ok(true)
    }

    fn finish(mut self, sampled: &mut Sampled) -> Result<bool> {
        let weights = std::mem::take(&mut self.weights).into_iter().zip(0..);
        if let Some(thread) = self.threads.iter().flatten().next().copied() {
            for (weight, stack) in weights.filter(|(weight, _)| weight.samples > 0) {
                let stack = self.known.stack(stack, self.profile).ok_or(Error::Damaged)?;
                self.profile.add_samples(thread, stack, weight);
                self.check()?;
            }
        }
        self.holes.drain(..).for_each(|hole| self.covered.remove(hole));
        let times = if self.lacks_waits { &mut sampled.without_waits } else { &mut sampled.covered };
        times.add_all(&self.covered);
        self.check().map(|()| self.is_whole)
    }
}
