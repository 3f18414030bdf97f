//! Reading a profile of any origin: pprof, folded text or GraalPy's JSON, gzipped or not.

#[cfg(test)]
mod tests;

use profiler_proto::v1::Unit;

use crate::format::budget::Budget;
pub use crate::format::unpacked::MAX_BYTES;
use crate::format::unpacked::{self, pieces};
use crate::format::{folded, graalpy, pprof};
use crate::profile::{Corrupt, Profile};

/// `period_ns` is for a file that has counts of samples and no times.
pub fn read(file: &[u8], period_ns: Option<u64>) -> Result<Profile, Corrupt> {
    // Text may look like protobuf for a while, but it lacks the small numbers that pprof is full of.
    let is_binary = pieces(file).next().transpose()?.unwrap_or_default().iter().any(|byte| *byte < b'\t');
    let mut profile = match pprof::read(file, &Budget::for_file_of(file.len())) {
        Some(read) if read.is_ok() || is_binary => read?,
        _ => read_text(file, &Budget::for_file_of(file.len()))?,
    };
    Budget::for_file_of(file.len()).check_copies(&profile)?;
    if let Some(period_ns) = period_ns.filter(|_| profile.coverage.unit() == Unit::Samples) {
        profile
            .samples
            .weights
            .iter_mut()
            .for_each(|weight| weight.ns = weight.samples.saturating_mul(period_ns));
        profile.coverage.period_ns = period_ns;
        profile.coverage.set_unit(Unit::Nanoseconds);
    }
    if profile.total().ns.max(profile.total().samples) > i64::MAX as u64 {
        return Err(Corrupt("its counts add up to more than 2^63".into()));
    }
    Ok(profile.into_saved())
}

fn read_text(file: &[u8], budget: &Budget) -> Result<Profile, Corrupt> {
    let mut pieces = unpacked::text_pieces(file);
    let mut text = pieces.next().transpose()?.unwrap_or_default();
    if graalpy::begins(&text) {
        for piece in &mut pieces {
            let piece = piece?;
            budget.spend(2 * piece.len())?;
            text += &piece;
        }
        // Only a line of folded text ends with a digit.
        if !text.trim_end().ends_with(|last: char| last.is_ascii_digit()) {
            return graalpy::read(&text, budget);
        }
    }
    folded::read(text, pieces, budget)
}
