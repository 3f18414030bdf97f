//! What a profiler's processes and BPF programs have used.

use std::collections::HashMap;
use std::fs::{read_dir, read_to_string};
use std::time::{Duration, Instant};

use profiler_tests::{Daemon, Source, field};

/// One window of history, so that each measurement pays for writing one.
pub(crate) const WINDOW: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub(crate) struct Reading {
    at: Instant,
    cpu_us: f64,
    bpf_us: f64,
}

/// Microseconds a second.
#[derive(Clone, Copy)]
pub(crate) struct Use {
    pub(crate) cpu: f64,
    pub(crate) bpf: f64,
}

fn texts(folder: String, name: &str) -> impl Iterator<Item = String> {
    let paths =
        read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path().display().to_string());
    paths.filter_map(move |path| read_to_string(path + name).ok())
}

impl Reading {
    pub(crate) fn of(pids: &[String]) -> Self {
        let threads = pids.iter().flat_map(|pid| texts(format!("/proc/{pid}/task"), "/schedstat"));
        let cpu_ns: f64 = threads.filter_map(|stat| field(&stat, "")).sum();
        let files = pids.iter().flat_map(|pid| texts(format!("/proc/{pid}/fdinfo"), ""));
        let programs =
            files.filter_map(|info| Some((field(&info, "prog_id:")? as u64, field(&info, "run_time_ns:")?)));
        let bpf_ns: f64 = programs.collect::<HashMap<_, _>>().values().sum();
        Self { at: Instant::now(), cpu_us: cpu_ns / 1e3, bpf_us: bpf_ns / 1e3 }
    }

    pub(crate) fn until(self, later: Self) -> Use {
        let seconds = (later.at - self.at).as_secs_f64();
        Use { cpu: (later.cpu_us - self.cpu_us) / seconds, bpf: (later.bpf_us - self.bpf_us) / seconds }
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
    /// Of those taken since the daemon started.
    pub(crate) lost: u64,
    pub(crate) throttled: u64,
    pub(crate) whole_percent: f64,
}

/// Once the daemon has met the programs and named their frames.
pub(crate) fn steady(daemon: &Daemon, warm_up: Duration, length: Duration) -> Steady {
    std::thread::sleep(warm_up);
    daemon.table(&["--limit=1"]);
    let pids = daemon.pids();
    let taken = || (daemon.status()["taken"].as_f64().unwrap(), Instant::now());
    let (first, before) = (taken(), Reading::of(&pids));
    std::thread::sleep(length);
    let (used, last) = (before.until(Reading::of(&pids)), taken());
    let samples_a_second = (last.0 - first.0) / (last.1 - first.1).as_secs_f64();
    let status = daemon.status();
    let sum = |reasons: &str| {
        status[reasons].as_object().unwrap().values().map(|count| count.as_u64().unwrap()).sum::<u64>()
    };
    Steady {
        used,
        cost: Cost::of(used, samples_a_second),
        samples_a_second,
        lost: sum("lost"),
        throttled: status["throttled"].as_u64().unwrap(),
        whole_percent: 100.0 - 100.0 * sum("incomplete") as f64 / status["stored"].as_f64().unwrap().max(1.0),
    }
}
