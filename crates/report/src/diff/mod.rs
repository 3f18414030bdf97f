//! Two profiles compared.

mod align;
mod noise;
#[cfg(test)]
mod tests;
mod words;

use profiler_proto::v1::{GroupBy, Row, SortBy, Table};

pub(crate) use self::noise::Judge;
pub use self::noise::{Change, Verdict};
pub use self::words::{describe, relative, signed};
use crate::accounting::frame_keys;
use crate::profile::{Map, Profile, Set, Weight};
use crate::{Covered, Key, Measure, table};

/// How the earlier profile is made comparable with the later.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scale {
    /// Both did the same work.
    None,
    /// To the same length of time, not counting holes.
    Time,
    /// To the same total, so that shares are compared.
    Total,
}

#[derive(Debug, thiserror::Error)]
pub enum Incomparable {
    #[error("the {0} side has no samples")]
    Empty(&'static str),
    #[error(
        "one side holds {0} and the other {1}: give the period with --frequency, or compare shares with --scale total"
    )]
    Measures(String, String),
    #[error("one side holds wall time and the other does not: --mode cpu compares their CPU time")]
    Modes,
    #[error("a side does not say how long it took, so it cannot be scaled by time")]
    NoSpan,
}

/// Profiles in which a function that is in both has one identity.
pub struct Pair {
    pub before: Profile,
    pub after: Profile,
    pub(crate) scale: Scale,
    /// What `before` is multiplied by.
    pub(crate) factor: f64,
}

pub struct Diff {
    /// Without rows.
    pub sides: [Table; 2],
    pub scale: Scale,
    pub factor: f64,
    pub by: GroupBy,
    /// Whether rows compare cumulative time, and not self time.
    pub is_cumulative: bool,
    pub total: Change,
    /// The greatest change first. The rows have no counts.
    pub rows: Vec<(Row, Change)>,
    /// The rows that have really changed by the other of self and cumulative time. A function whose
    /// callees are everyone's can grow while no row's self time stands out.
    pub others: Vec<(Row, Change)>,
    /// Those of `others` that have changed even without the samples of the marked `rows`.
    pub unexplained: Vec<(Row, Change)>,
}

impl Pair {
    pub fn new(before: &Profile, after: &Profile, scale: Scale) -> Result<Self, Incomparable> {
        for (name, side) in [("first", before), ("second", after)] {
            if side.total().ns == 0 {
                return Err(Incomparable::Empty(name));
            }
        }
        let [old, new] = [before, after].map(|side| Measure::of(&side.coverage).name);
        let length = |side: &Profile| Covered::of(&side.coverage).length_ns();
        let is_wall = |side: &Profile| side.coverage.measure == crate::WALL;
        let is_time = |side: &Profile| Measure::of(&side.coverage).is_time();
        let factor = match scale {
            _ if is_wall(before) != is_wall(after) && is_time(before) && is_time(after) => {
                return Err(Incomparable::Modes);
            }
            Scale::Total => after.total().ns as f64 / before.total().ns as f64,
            _ if old != new => return Err(Incomparable::Measures(old, new)),
            Scale::None => 1.0,
            Scale::Time if length(before) == 0 || length(after) == 0 => return Err(Incomparable::NoSpan),
            Scale::Time => length(after) as f64 / length(before) as f64,
        };
        let [before, after] = align::align([before, after]);
        Ok(Self { before, after, scale, factor })
    }

    pub(crate) fn judge(&self, compared: impl Iterator<Item = [Weight; 2]>) -> Judge {
        let measures = [&self.before, &self.after].map(|side| Measure::of(&side.coverage));
        let clump =
            measures.iter().all(|side| side.is_sampled).then(|| measures[0].clump.max(measures[1].clump));
        Judge::new([self.before.total(), self.after.total()], self.factor, clump, compared)
    }

    /// By cumulative time if it is to `sort` by that, and otherwise by self time.
    pub fn diff(&self, key: &Key, sort: SortBy) -> Diff {
        let is_cumulative = sort == SortBy::Cumul;
        let mut sides = [&self.before, &self.after].map(|side| table(side, key.clone(), SortBy::Name));
        let (compared, mut others) = weights(&mut sides, is_cumulative);
        others.retain(|row, weights| compared.get(row) != Some(weights));
        let judge = self.judge(compared.values().chain(others.values()).copied());
        let [mut rows, mut others] = [compared, others].map(|weights| {
            let mut rows: Vec<_> =
                weights.into_iter().map(|(row, weights)| (row, judge.change(weights))).collect();
            rows.sort_by(|(a, _), (b, _)| a.name.cmp(&b.name));
            rows
        });
        let by_size = |(_, change): &(Row, Change)| std::cmp::Reverse(change.ns().unsigned_abs());
        if sort != SortBy::Name {
            rows.sort_by_key(by_size);
        }
        others.retain(|(_, change)| change.verdict == Verdict::Real);
        others.sort_by_key(by_size);
        let marked = rows.iter().filter(|(_, change)| change.verdict == Verdict::Real);
        let (marked, mut unexplained): (Set<&Row>, _) =
            (marked.map(|(row, _)| row).collect(), others.clone());
        if !marked.is_empty() && !others.is_empty() {
            let mut rests = [&self.before, &self.after]
                .map(|side| table(&without(side, key.by, &marked, is_cumulative), key.clone(), SortBy::Name));
            let (_, rests) = weights(&mut rests, is_cumulative);
            unexplained.retain(|(row, whole)| {
                let rest = judge.change(rests.get(row).copied().unwrap_or_default());
                rest.verdict == Verdict::Real && rest.ns().signum() == whole.ns().signum()
            });
        }
        Diff {
            sides,
            scale: self.scale,
            factor: self.factor,
            by: key.by,
            is_cumulative,
            total: judge.total,
            rows,
            others,
            unexplained,
        }
    }
}

/// A row's weight on each side.
type Weights = Map<Row, [Weight; 2]>;

/// Takes the tables' rows. Gives them by the time that is compared, and by the other.
fn weights(sides: &mut [Table; 2], is_cumulative: bool) -> (Weights, Weights) {
    let [mut own, mut cumulative] = [(); 2].map(|()| Weights::default());
    for (side, table) in sides.iter_mut().enumerate() {
        for row in std::mem::take(&mut table.rows) {
            let Row { name, module, file, line, kind, .. } = row;
            let identity = Row { name, module, file, line, kind, ..Row::default() };
            if row.self_samples > 0 || row.self_ns > 0 {
                own.entry(identity.clone()).or_default()[side] +=
                    Weight { samples: row.self_samples, ns: row.self_ns };
            }
            cumulative.entry(identity).or_default()[side] +=
                Weight { samples: row.cumul_samples, ns: row.cumul_ns };
        }
    }
    if is_cumulative { (cumulative, own) } else { (own, cumulative) }
}

/// Less the samples that count towards those rows.
fn without(profile: &Profile, by: GroupBy, rows: &Set<&Row>, is_cumulative: bool) -> Profile {
    let mut keys = Set::default();
    let key_of = frame_keys(profile, by, &mut keys);
    let is_among: Vec<bool> = keys.iter().map(|key| rows.contains(&key)).collect();
    let mut counts = vec![false; profile.stack_count()];
    for (stack, caller, frame) in profile.stacks() {
        counts[stack.index()] = is_among[key_of[frame.0 as usize]] || is_cumulative && counts[caller.index()];
    }
    let mut rest = Profile::covering(profile.coverage.clone());
    rest.copy_from(profile, |_, stack| !counts[stack.index()], |_| true);
    rest
}

impl Diff {
    pub fn measure(&self) -> Measure {
        Measure::of(&self.sides[1].coverage.clone().unwrap_or_default())
    }

    /// What has really grown by more than this part of the earlier total. `None` is the total itself.
    pub fn regressions(&self, part: f64) -> impl Iterator<Item = (Option<&Row>, &Change)> {
        let changes = self.rows.iter().map(|(row, change)| (Some(row), change)).chain([(None, &self.total)]);
        changes.filter(move |(_, change)| {
            change.verdict == Verdict::Real && change.ns() as f64 > part * self.total.before_ns as f64
        })
    }
}
