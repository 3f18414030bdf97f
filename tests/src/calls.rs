//! Reading `profctl calls`' answers.

use std::ffi::OsStr;

use serde::Deserialize;

use crate::profctl;

#[derive(Debug, Deserialize)]
pub struct Counted {
    pub rows: Vec<CallRow>,
    pub ended: String,
    pub overhead_ns: u64,
    pub notes: Vec<String>,
    pub remarks: Vec<String>,
    /// What the command wrote to stderr, and its status.
    #[serde(skip)]
    pub printed: String,
    #[serde(skip)]
    pub status: Option<i32>,
}

#[derive(Debug, Deserialize)]
pub struct CallRow {
    pub name: String,
    pub ncalls: u64,
    pub primitive: u64,
    pub tottime_ns: u64,
    pub cumtime_ns: u64,
    #[serde(default)]
    pub exact: bool,
    #[serde(default)]
    pub inexact: Vec<String>,
    #[serde(default)]
    pub callers: Vec<CallRow>,
}

pub fn count_calls(options: &[&str], command: &[impl AsRef<OsStr>]) -> Counted {
    let output =
        profctl().args(["calls", "--format=json"]).args(options).arg("--").args(command).output().unwrap();
    let printed = String::from_utf8(output.stderr).unwrap();
    let counted = serde_json::from_slice(&output.stdout).unwrap_or_else(|error| panic!("{error}: {printed}"));
    Counted { printed, status: output.status.code(), ..counted }
}

impl Counted {
    #[track_caller]
    pub fn row(&self, name: &str) -> &CallRow {
        self.rows
            .iter()
            .find(|row| row.name == name)
            .unwrap_or_else(|| panic!("no row {name}; notes: {:?}", self.notes))
    }

    #[track_caller]
    pub fn assert_exactly(&self, name: &str, ncalls: u64, primitive: u64) {
        let row = self.row(name);
        assert_eq!((row.ncalls, row.primitive, row.exact), (ncalls, primitive, true), "{row:?}");
    }

    #[track_caller]
    pub fn assert_inexact(&self, name: &str, reason: &str) {
        let row = self.row(name);
        assert!(!row.exact && row.inexact.iter().any(|given| given.contains(reason)), "{row:?}");
    }
}
