//! What a profiler's processes and BPF programs have used.

use std::collections::HashMap;
use std::fs::{read_dir, read_to_string};
use std::time::{Duration, Instant};

use profiler_tests::{Daemon, Source, field};
use serde_json::Value;

/// One window of history, so that each measurement pays for writing one.
pub(crate) const WINDOW: Duration = Duration::from_secs(5);

pub(crate) struct Reading {
    at: Instant,
    /// By thread, since a worker may come or go.
    cpu_ns: HashMap<String, f64>,
    bpf_us: f64,
}

/// Microseconds a second.
#[derive(Clone, Copy)]
pub(crate) struct Use {
    pub(crate) cpu: f64,
    pub(crate) bpf: f64,
}

fn texts(folder: String, name: &str) -> impl Iterator<Item = (String, String)> {
    let paths =
        read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path().display().to_string());
    paths.filter_map(move |path| Some((path.clone(), read_to_string(path + name).ok()?)))
}

impl Reading {
    pub(crate) fn of(pids: &[String]) -> Self {
        let threads = pids.iter().flat_map(|pid| texts(format!("/proc/{pid}/task"), "/schedstat"));
        let cpu_ns = threads.filter_map(|(thread, stat)| Some((thread, field(&stat, "")?))).collect();
        let files = pids.iter().flat_map(|pid| texts(format!("/proc/{pid}/fdinfo"), ""));
        let programs = files
            .filter_map(|(_, info)| Some((field(&info, "prog_id:")? as u64, field(&info, "run_time_ns:")?)));
        let bpf_ns: f64 = programs.collect::<HashMap<_, _>>().values().sum();
        Self { at: Instant::now(), cpu_ns, bpf_us: bpf_ns / 1e3 }
    }

    pub(crate) fn until(self, later: Self) -> Use {
        let seconds = (later.at - self.at).as_secs_f64();
        let cpu_ns: f64 =
            later.cpu_ns.iter().map(|(thread, ns)| ns - self.cpu_ns.get(thread).unwrap_or(&0.0)).sum();
        Use { cpu: cpu_ns / 1e3 / seconds, bpf: (later.bpf_us - self.bpf_us) / seconds }
    }
}

/// Microseconds a sample.
#[derive(Clone, Copy)]
pub(crate) struct Cost {
    pub(crate) user: f64,
    pub(crate) bpf: f64,
}

impl Cost {
    pub(crate) fn of(used: Use, samples_a_second: f64) -> Self {
        Self { user: used.cpu / samples_a_second, bpf: used.bpf / samples_a_second }
    }

    pub(crate) fn total(self) -> f64 {
        self.user + self.bpf
    }
}

pub(crate) struct Steady {
    pub(crate) used: Use,
    pub(crate) cost: Cost,
    pub(crate) samples_a_second: f64,
    pub(crate) lost: u64,
    /// While the daemon was starting.
    pub(crate) lost_before: u64,
    pub(crate) throttled: u64,
    pub(crate) whole_percent: f64,
}

/// Once the daemon has met the programs, named their frames and begun its file.
pub(crate) fn steady(daemon: &Daemon, warm_up: Duration, length: Duration) -> Steady {
    std::thread::sleep(warm_up);
    daemon.table(&["--limit=1"]);
    let (first, before) = (daemon.status(), Reading::of(&daemon.pids()));
    std::thread::sleep(length);
    let (last, after) = (daemon.status(), Reading::of(&daemon.pids()));
    let count = |status: &Value, name: &str| match status[name].as_object() {
        Some(reasons) => reasons.values().map(|count| count.as_u64().unwrap()).sum(),
        None => status[name].as_u64().unwrap(),
    };
    let more = |name: &str| count(&last, name) - count(&first, name);
    let samples_a_second = more("stored") as f64 / (after.at - before.at).as_secs_f64();
    let used = before.until(after);
    Steady {
        used,
        cost: Cost::of(used, samples_a_second),
        samples_a_second,
        lost: more("lost"),
        lost_before: count(&first, "lost"),
        throttled: more("throttled"),
        whole_percent: 100.0 - 100.0 * more("incomplete") as f64 / more("stored").max(1) as f64,
    }
}

pub(crate) fn median<const N: usize>(mut values: [f64; N]) -> f64 {
    values.sort_by(f64::total_cmp);
    values[N / 2]
}
