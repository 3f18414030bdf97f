//! Reading `profctl query`'s answers.

use std::process::Command;

use serde::Deserialize;

use crate::stdout;

/// Something that can be queried.
pub trait Source {
    fn query(&self) -> Command;

    fn table(&self, arguments: &[&str]) -> Table {
        serde_json::from_str(&stdout(self.query().arg("--format=json").args(arguments))).unwrap()
    }

    fn folded(&self, arguments: &[&str]) -> Folded {
        Folded::parse(&stdout(self.query().arg("--format=folded").args(arguments)))
    }
}

#[derive(Debug, Deserialize)]
pub struct Table {
    pub samples: u64,
    #[serde(deserialize_with = "zero_if_null")]
    pub total_ns: u64,
    #[serde(deserialize_with = "zero_if_null")]
    pub period_ns: u64,
    #[serde(default)]
    pub tasks_ns: u64,
    #[serde(default)]
    pub awaiting_ns: u64,
    pub lost: u64,
    pub incomplete: u64,
    pub missing: Vec<String>,
    pub rows: Vec<Row>,
}

#[derive(Debug, Deserialize)]
pub struct Row {
    pub name: String,
    pub module: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub kind: Option<String>,
    pub pid: Option<u32>,
    pub tid: Option<u32>,
    #[serde(rename = "self")]
    pub own: u64,
    #[serde(deserialize_with = "zero_if_null")]
    pub self_ns: u64,
    pub cumul: u64,
    pub recursive: u64,
    pub frames: u64,
    pub max_depth: u32,
    #[serde(default)]
    pub in_pool: bool,
}

fn zero_if_null<'a, D: serde::Deserializer<'a>>(value: D) -> Result<u64, D::Error> {
    Option::deserialize(value).map(Option::unwrap_or_default)
}

/// A profile that some tool has saved.
pub struct Saved(pub String);

impl Source for Saved {
    fn query(&self) -> Command {
        let mut query = crate::profctl();
        query.args(["query", "--input", &self.0]);
        query
    }
}

impl Table {
    #[track_caller]
    pub fn row(&self, name: &str) -> &Row {
        let names = || self.rows.iter().take(30).map(|row| &row.name).collect::<Vec<_>>();
        self.rows
            .iter()
            .find(|row| row.name == name)
            .unwrap_or_else(|| panic!("no row {name} among {:?}", names()))
    }

    pub fn percent(&self, samples: u64) -> f64 {
        100.0 * samples as f64 / self.samples as f64
    }

    pub fn seconds(&self, samples: u64) -> f64 {
        (samples * self.period_ns) as f64 / 1e9
    }
}

/// The builtin by which Python workloads time themselves.
pub const CLOCK: &str = "thread_time";

/// Stacks from the root, and their counts. They lack the process's name and [`CLOCK`].
pub struct Folded(pub Vec<(Vec<String>, u64)>);

impl Folded {
    pub fn parse(text: &str) -> Self {
        let stacks = text.lines().map(|line| {
            let (stack, count) = line.rsplit_once(' ').unwrap();
            (
                stack.split(';').skip(1).filter(|frame| *frame != CLOCK).map(String::from).collect(),
                count.parse().unwrap(),
            )
        });
        Self(stacks.collect())
    }

    pub fn count(&self, test: impl Fn(&[String]) -> bool) -> u64 {
        self.0.iter().filter(|(stack, _)| test(stack)).map(|(_, count)| count).sum()
    }

    /// Asserts that at least `fewest` samples have `frame`, and that 99% of those pass `is_right`.
    #[track_caller]
    pub fn assert_nearly_all(&self, frame: &str, fewest: u64, is_right: impl Fn(&[String]) -> bool) {
        let has_frame = |stack: &[String]| stack.iter().any(|other| other == frame);
        let is_wrong = |stack: &[String]| has_frame(stack) && !is_right(stack);
        let (all, wrong) = (self.count(has_frame), self.count(is_wrong));
        let mut example =
            self.0.iter().find(|(stack, _)| is_wrong(stack)).or(self.0.first()).unwrap().0.clone();
        example.dedup();
        example.truncate(100);
        assert!(
            all >= fewest && wrong * 100 <= all,
            "{wrong} of {all} stacks with {frame} are wrong, such as {example:?}"
        );
    }
}
