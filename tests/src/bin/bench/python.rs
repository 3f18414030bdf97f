//! What a sample of Python costs, beside the profilers that read a process from outside.

use profiler_tests::Daemon;

use crate::meter::{WINDOW, steady};
use crate::peers;
use crate::sections::{cells, cpus, heading, ours, times};
use crate::targets::{crowd, python, spawn};

type Workload = (&'static str, &'static [&'static str]);

const SHALLOW: Workload = ("30 distinct", &["chain.py", "30"]);
const DEEP: Workload = ("500 distinct", &["chain.py", "500"]);
const SHALLOW_RECURSION: Workload = ("30 recursive", &["deep.py", "30", "600"]);
const DEEP_RECURSION: Workload = ("500 recursive", &["deep.py", "500", "600"]);
const UNPARSING: Workload = ("ast and difflib", &["unparse.py"]);
const DEFAULT_HZ: u32 = 97;
/// Where Debian keeps Pygments, which is pure Python.
const PACKAGES: &str = "/usr/lib/python3/dist-packages";

pub(crate) fn samples() {
    let newest = beside_tachyon();
    at_the_default_rate();
    beside_austin_and_py_spy(newest);
}

/// Gives our cost for each workload.
fn beside_tachyon() -> [f64; 5] {
    let columns = ["Stack", "BPF + daemon", "Whole", "Tachyon", "Tachyon, flat out", "Ours to that"];
    heading("Python 3.15, µs a sample", &columns);
    [SHALLOW, DEEP, SHALLOW_RECURSION, DEEP_RECURSION, UNPARSING].map(|(name, workload)| {
        let target = spawn(&python("3.15", workload));
        let ours = ours(&target.pid(), 997);
        let cost = ours.cost.total();
        let [paced, flat_out] = ["1khz", "1000khz"].map(|rate| peers::tachyon(&target.pid(), rate).total());
        println!(
            "| {name} | {} | {} | {flat_out:.1} | {:.2} |",
            cells(&ours),
            times(paced, cost),
            cost / flat_out
        );
        cost
    })
}

fn at_the_default_rate() {
    heading("The same at the default 97 Hz", &["Stack", "BPF + daemon", "Whole", "Tachyon"]);
    for (name, workload) in [SHALLOW, UNPARSING] {
        let target = spawn(&python("3.15", workload));
        let ours = steady(&Daemon::on(&target.pid(), &[]), 3 * WINDOW, 3 * WINDOW);
        let tachyon = times(peers::tachyon(&target.pid(), "97hz").total(), ours.cost.total());
        println!("| {name} | {} | {tachyon} |", cells(&ours));
    }
}

fn beside_austin_and_py_spy(newest: [f64; 5]) {
    let columns = ["Stack", "BPF + daemon", "Whole", "Austin", "py-spy", "Ours to that on 3.15"];
    heading("Python 3.12, µs a sample", &columns);
    for ((name, workload), newest) in [SHALLOW, DEEP].into_iter().zip(newest) {
        let target = spawn(&python("3.12", workload));
        let ours = ours(&target.pid(), 997);
        let cost = ours.cost.total();
        let [austin, py_spy] = [peers::austin(&target.pid()), peers::py_spy(&target.pid(), 1000)]
            .map(|peer| times(peer.total(), cost));
        println!("| {name} | {} | {austin} | {py_spy} | {:.1} |", cells(&ours), cost / newest);
    }
}

/// The default settings, over a PID namespace in which every core runs library code.
pub(crate) fn libraries() {
    let command = format!("env PYTHONPATH={PACKAGES} {}", python("3.12", &["varied.py"]).join(" "));
    let (steady, megabytes) = {
        // The tests install libc's DWARF, and few hosts have it.
        let script = format!(
            "mount -t tmpfs none /usr/lib/debug; {} exec \"$@\"",
            crowd(&[(cpus(), command.clone())])
        );
        let daemon = Daemon::system_wide(&script, &[]);
        (steady(&daemon, 3 * WINDOW, 4 * WINDOW), daemon.footprint().0)
    };
    let targets: Vec<_> = (0..cpus()).map(|_| spawn(&["sh", "-c", &format!("exec {command}")])).collect();
    std::thread::sleep(WINDOW / 5);
    let py_spy = peers::py_spy(&targets[0].pid(), DEFAULT_HZ).total();
    let of_the_machine = |cost: f64| cost * steady.samples_a_second / 1e4 / cpus() as f64;
    heading(
        "Every core on ast, Pygments and minidom, Python 3.12 at 97 Hz",
        &["BPF + daemon, µs a sample", "Whole", "Of the machine", "Memory", "py-spy", "Of the machine"],
    );
    println!(
        "| {} | {:.3}% | {megabytes:.0} MB | {} | {:.1}% |",
        cells(&steady),
        of_the_machine(steady.cost.total()),
        times(py_spy, steady.cost.total()),
        of_the_machine(py_spy)
    );
}
