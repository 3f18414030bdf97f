//! Whether a change is more than sampling would give by chance.

use std::f64::consts::TAU;

use crate::profile::Weight;

/// The chance that two profiles of the same work have any row that is called real.
const FALSE_ALARMS: f64 = 0.01;
/// A row with fewer samples on both sides together is always noise, and so adds nothing to that chance.
const FEWEST_SAMPLES: u64 = 10;
/// With fewer samples outside a row, nothing can be said of how the rest moved.
const FEWEST_OTHERS: u64 = 2000;

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Noise,
    /// The rest has moved too: a machine that runs slower changes every row so.
    WithTotal,
    Real,
}

#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Change {
    /// Scaled.
    pub before_ns: u64,
    pub after_ns: u64,
    /// A smaller change is noise. Zero if the profiles are not a timer's, so that it is unknown.
    pub noise_ns: u64,
    pub verdict: Verdict,
}

impl Change {
    pub fn ns(&self) -> i128 {
        i128::from(self.after_ns) - i128::from(self.before_ns)
    }
}

pub(crate) struct Judge {
    totals: [Weight; 2],
    factor: f64,
    /// How many standard deviations a row must move.
    deviations: f64,
    pub(crate) total: Change,
}

/// Beyond this many standard deviations lies a chance of [`FALSE_ALARMS`] in one of so many trials.
fn deviations(trials: usize) -> f64 {
    // The normal distribution's tail is just under its density over z.
    let odds = 2.0 * trials.max(1) as f64 / FALSE_ALARMS;
    (0..4).fold(3.0, |z, _| (2.0 * (odds / (z * TAU.sqrt())).ln()).sqrt())
}

impl Judge {
    /// A `clump` of samples may stem from one observation. It is `None` if they are not a timer's.
    pub(super) fn new(
        totals: [Weight; 2],
        factor: f64,
        clump: Option<u64>,
        compared: impl Iterator<Item = [Weight; 2]>,
    ) -> Self {
        let trials = compared.filter(|weights| samples(*weights) >= FEWEST_SAMPLES).count();
        let [alone, among_all] =
            [1, trials].map(|trials| deviations(trials) * (clump.unwrap_or(0) as f64).sqrt());
        let total = absolute_change(totals, totals, factor, alone);
        Self { totals, factor, deviations: among_all, total }
    }

    pub(crate) fn change(&self, weights: [Weight; 2]) -> Change {
        let change = absolute_change(weights, self.totals, self.factor, self.deviations);
        if change.verdict == Verdict::Noise || self.deviations == 0.0 {
            return change;
        }
        let rest = 1.0 - samples(weights) as f64 / samples(self.totals) as f64;
        let to_same_total = self.totals[1].ns as f64 / self.totals[0].ns as f64;
        let share =
            absolute_change(weights, self.totals, to_same_total, self.deviations * rest.max(0.0).sqrt());
        let has_new_share =
            share.verdict == Verdict::Real && share.ns().signum() == change.ns().signum() && rest > 0.0;
        let growth = |before_ns: u64, after_ns: u64| after_ns as f64 / before_ns as f64 - 1.0;
        let Change { before_ns, after_ns, .. } = self.total;
        let rest_growth =
            growth(before_ns.saturating_sub(change.before_ns), after_ns.saturating_sub(change.after_ns));
        let has_moved_alone = samples(self.totals) - samples(weights) >= FEWEST_OTHERS
            && rest_growth / growth(change.before_ns, change.after_ns) < 0.25;
        let verdict = match self.total.verdict {
            _ if has_new_share || has_moved_alone => Verdict::Real,
            Verdict::Real => Verdict::WithTotal,
            _ => Verdict::Noise,
        };
        Change { verdict, ..change }
    }
}

fn samples([before, after]: [Weight; 2]) -> u64 {
    before.samples.saturating_add(after.samples)
}

/// Counts are taken as Poisson's, which overstates the noise of a timer with a fixed period.
fn absolute_change(weights: [Weight; 2], totals: [Weight; 2], factor: f64, deviations: f64) -> Change {
    let [old_period, new_period] = totals.map(|total| total.ns as f64 / total.samples.max(1) as f64);
    let variance = samples(weights).max(FEWEST_SAMPLES) as f64 * old_period * factor * new_period;
    let (before_ns, after_ns) = ((weights[0].ns as f64 * factor).round() as u64, weights[1].ns);
    let noise_ns = (deviations * variance.sqrt()).round() as u64;
    let is_enough = samples(weights) >= FEWEST_SAMPLES || deviations == 0.0;
    let is_real = is_enough && before_ns.abs_diff(after_ns) > noise_ns;
    Change { before_ns, after_ns, noise_ns, verdict: if is_real { Verdict::Real } else { Verdict::Noise } }
}
