//! `--children`

use std::collections::{BTreeMap, BTreeSet};

use profiler_tests::{Daemon, Interpreter, Saved, Source, Talking, profctl, stdout, wait_until};
use serde_json::Value;

fn family(source: &impl Source, pid: u32) -> BTreeSet<u32> {
    let table = source.table(&["--by=process", "--focus=^burn$", "--children", &format!("--pid={pid}")]);
    assert!(table.missing.iter().all(|missing| !missing.contains("--children")), "{table:?}");
    table.rows.iter().map(|row| row.pid.unwrap()).collect()
}

#[test]
fn children_are_the_descendants_alive_or_not_and_no_others() {
    let mut target = Talking::start(&Interpreter::debian().run("descendants.py", &[]));
    let daemon = Daemon::on(&target.pid(), &["--frequency=997"]);
    target.say("go");
    let lines = [(); 6].map(|()| target.hear());
    let pids: BTreeMap<&str, u32> = lines
        .iter()
        .map(|line| line.split_once(' ').unwrap())
        .map(|(role, pid)| (role, pid.parse().unwrap()))
        .collect();
    let left = BTreeSet::from(["left", "left-child", "left-orphan"].map(|role| pids[role]));
    assert_eq!(family(&daemon, pids["left"]), left);
    assert_eq!(family(&daemon, target.pid().parse().unwrap()), pids.values().copied().collect());
    assert_eq!(daemon.table(&["--by=process", &format!("--pid={}", pids["left"])]).rows.len(), 1);

    let saved = Saved(daemon.scratch.path("all.pb.gz"));
    stdout(daemon.query().args(["-o", &saved.0]));
    assert_eq!(family(&saved, pids["left"]), left);
    let side = |role| format!("pid={},children=true", pids[role]);
    let diff = ["diff", "--format=json", "--input", &saved.0, &side("left"), &side("right")];
    let diff: Value = serde_json::from_str(&stdout(profctl().args(diff))).unwrap();
    let before = saved.table(&["--children", &format!("--pid={}", pids["left"])]);
    assert_eq!(diff["total"]["before_ns"], before.total_ns);

    let dumped = || {
        let dump = ["dump", "--format=json", "--children", &format!("--pid={}", pids["left"])];
        let dump: Value = serde_json::from_str(&stdout(daemon.profctl().args(dump))).unwrap();
        dump["children"].as_array().unwrap().clone()
    };
    wait_until("its child is dumped in its Python code", || dumped()[0].to_string().contains("\"stay\""));
    assert_eq!(Vec::from_iter(dumped().iter().map(|child| child["pid"].clone())), [pids["left-child"]]);
}
