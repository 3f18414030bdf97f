//! Which of another tool's values are a sample's count and weight.

use profiler_proto::pprof::{self, ValueType};
use profiler_proto::v1::{Coverage, Unit};

pub(super) struct Columns {
    /// The values of a sample that give its count and its weight.
    pub(super) count: Option<usize>,
    pub(super) weight: usize,
    /// What the weight is multiplied by.
    pub(super) factor: u64,
    pub(super) coverage: Coverage,
}

fn nanoseconds_in(unit: &str) -> Option<u64> {
    match unit {
        "nanoseconds" | "ns" => Some(1),
        "microseconds" | "us" => Some(1_000),
        "milliseconds" | "ms" => Some(1_000_000),
        "seconds" | "s" => Some(1_000_000_000),
        _ => None,
    }
}

impl Columns {
    /// `text` gives one of the file's strings.
    pub(super) fn of<'a>(file: &pprof::Profile, text: impl Fn(i64) -> &'a str) -> Self {
        if file.format_version != 0 {
            return Self {
                count: Some(0),
                weight: 1,
                factor: 1,
                coverage: file.coverage.clone().unwrap_or_default(),
            };
        }
        let types = &file.sample_types;
        // As pprof chooses.
        let named = types.iter().position(|each| each.r#type != 0 && each.r#type == file.default_sample_type);
        let weight = named.unwrap_or(types.len() - 1);
        let count = types.iter().position(|each| matches!(text(each.r#type), "samples" | "sample"));
        let timer = file.period_type.and_then(|ValueType { r#type, unit }| {
            let period_ns = nanoseconds_in(text(unit))?.checked_mul(file.period.try_into().ok()?)?;
            (period_ns != 0).then(|| (text(r#type), period_ns))
        });
        let (name, unit) = (text(types[weight].r#type), text(types[weight].unit));
        let (name, unit, factor, period_ns) = match (nanoseconds_in(unit), timer) {
            (Some(factor), timer) => {
                (name, Unit::Nanoseconds, factor, timer.map_or(0, |(_, period_ns)| period_ns))
            }
            (None, Some((name, period_ns))) if count == Some(weight) => {
                (name, Unit::Nanoseconds, period_ns, period_ns)
            }
            _ if count == Some(weight) => ("cpu", Unit::Samples, 1, 0),
            _ => (name, if unit == "bytes" { Unit::Bytes } else { Unit::Count }, 1, 0),
        };
        let has_span = file.start_unix_ns > 0 && file.duration_ns > 0;
        let coverage = Coverage {
            start_unix_ns: if has_span { file.start_unix_ns } else { 0 },
            end_unix_ns: if has_span { file.start_unix_ns.saturating_add(file.duration_ns) } else { 0 },
            period_ns,
            measure: if name == "cpu" { String::new() } else { name.into() },
            unit: unit.into(),
            ..Coverage::default()
        };
        Self { count, weight, factor, coverage }
    }
}
