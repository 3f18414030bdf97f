//! Reading a profile of any origin: pprof, folded text or GraalPy's JSON, gzipped or not.

use std::io::Read;

use flate2::read::MultiGzDecoder;
use profiler_proto::v1::{Kind, Unit};

use crate::format::{folded, graalpy, pprof};
use crate::profile::{Corrupt, Profile};

/// The most that a file may hold, unpacked.
pub const MAX_BYTES: u64 = 1 << 30;
pub(crate) const MAX_DEPTH: usize = 1 << 16;
const MAX_STACKS: usize = 50_000_000;
const GZIP: [u8; 2] = [0x1f, 0x8b];

/// `period_ns` is for a file that has counts of samples and no times.
pub fn read(bytes: &[u8], period_ns: Option<u64>) -> Result<Profile, Corrupt> {
    let mut unpacked = Vec::new();
    if bytes.starts_with(&GZIP) {
        (MultiGzDecoder::new(bytes).take(MAX_BYTES + 1).read_to_end(&mut unpacked))
            .map_err(|error| Corrupt(format!("it is not a whole gzip file ({error})")))?;
    }
    let bytes = if bytes.starts_with(&GZIP) { &unpacked } else { bytes };
    if bytes.len() as u64 > MAX_BYTES {
        return Err(Corrupt("it holds more than 1 GiB".into()));
    }
    let mut profile = pprof::read(bytes).unwrap_or_else(|| {
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        if text.contains('\0') {
            return Err(Corrupt("it is neither a whole pprof file nor folded text".into()));
        }
        if graalpy::is_it(&text) { graalpy::read(&text) } else { folded::read(&text) }
    })?;
    if let Some(period_ns) = period_ns.filter(|_| profile.coverage.unit() == Unit::Samples) {
        profile.samples.values_mut().for_each(|weight| weight.ns = weight.samples.saturating_mul(period_ns));
        profile.coverage.period_ns = period_ns;
        profile.coverage.set_unit(Unit::Nanoseconds);
    }
    if profile.total().ns.max(profile.total().samples) > i64::MAX as u64 {
        return Err(Corrupt("its counts add up to more than 2^63".into()));
    }
    Ok(profile)
}

/// For each stack that is read: a small file can describe a huge tree.
pub(crate) fn check_size(profile: &Profile, depth: usize) -> Result<(), Corrupt> {
    if depth > MAX_DEPTH {
        Err(Corrupt(format!("it has a stack of more than {MAX_DEPTH} frames")))
    } else if profile.stack_count() > MAX_STACKS {
        Err(Corrupt("its tree of calls has more than 50 million nodes".into()))
    } else {
        Ok(())
    }
}

/// Other tools do not say what kind a function is.
pub(crate) fn kind_by_file(file: &str) -> Option<Kind> {
    match file.rsplit('.').next()? {
        "py" => Some(Kind::Python),
        "pyx" | "pxi" | "pxd" => Some(Kind::Cython),
        "scm" => Some(Kind::Scheme),
        "java" => Some(Kind::Java),
        "c" | "cc" | "cpp" | "h" | "go" | "rs" | "s" | "S" => Some(Kind::Native),
        _ => (file.starts_with("<frozen ") || file == "<string>").then_some(Kind::Python),
    }
}
