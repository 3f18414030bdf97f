//! What a profile weighs. Ours weigh time, and another tool's file may hold bytes or bare samples.

use profiler_proto::v1::{Coverage, Unit};

use crate::text::{duration, printable};

#[derive(Clone, Debug)]
pub struct Measure {
    pub name: String,
    pub unit: Unit,
    /// Whether its samples are those of a timer, and so have a known error.
    pub is_sampled: bool,
}

impl Measure {
    pub fn of(coverage: &Coverage) -> Self {
        let unit = coverage.unit();
        let name = match (coverage.measure.as_str(), unit) {
            (_, Unit::Samples) => "samples".into(),
            ("", _) => "CPU time".into(),
            (name, Unit::Nanoseconds) => format!("{} time", printable(name)),
            (name, _) => printable(name).into(),
        };
        let is_sampled = unit == Unit::Samples || (unit == Unit::Nanoseconds && coverage.period_ns != 0);
        Self { name, unit, is_sampled }
    }

    pub fn is_time(&self) -> bool {
        self.unit == Unit::Nanoseconds
    }

    pub fn amount(&self, weight: u64) -> String {
        match self.unit {
            Unit::Nanoseconds => duration(weight),
            Unit::Bytes => bytesize::ByteSize(weight).to_string(),
            Unit::Samples | Unit::Count => weight.to_string(),
        }
    }

    /// `2991 samples, 3.00 s of CPU time`
    pub fn total(&self, samples: u64, weight: u64) -> String {
        match self.unit {
            Unit::Samples => format!("{samples} samples of an unknown period"),
            _ if self.is_sampled => format!("{samples} samples, {} of {}", self.amount(weight), self.name),
            _ => format!("{} of {}", self.amount(weight), self.name),
        }
    }

    /// As a key in a format for programs.
    pub(crate) fn unit_name(&self) -> String {
        self.unit.as_str_name().trim_start_matches("UNIT_").to_lowercase()
    }
}
