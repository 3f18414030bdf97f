//! Callers, callees, the tree and the source.

use profiler_tests::{Interpreter, Scratch, Source, failure, record_prepared, stdout, workload};

#[test]
fn every_view_agrees_with_the_table() {
    let scratch = Scratch::default();
    let script = scratch.path("split.py");
    std::fs::copy(workload("split.py"), &script).unwrap();
    let recorded = record_prepared(&Interpreter::debian().command_line(&[&script, "5"]));
    let table = recorded.table(&[]);
    let sum = |options: &[&str]| recorded.table(options).rows.iter().map(|row| row.cumul).sum::<u64>();
    let (spin, sixty) = (table.row("spin"), table.row("sixty"));
    assert_eq!([sum(&["--callers=spin"]), sum(&["--source=split.spin"])], [spin.cumul; 2]);
    assert_eq!(sum(&["--callees=sixty"]), sixty.cumul - sixty.own);
    assert_eq!(recorded.table(&["--tree"]).row("sixty").cumul, sixty.cumul);
    assert!(failure(recorded.query().arg("--callers=SIX")).contains("named SIX; there are sixty, spin"));

    let focused = stdout(recorded.query().arg("--focus=^sixty$"));
    assert!(focused.contains(&format!("that is {:.1}% of the", table.percent(sixty.cumul))), "{focused}");
    assert!(stdout(recorded.query().arg("--source=spin")).contains("        for i in range(5_000):\n"));
    std::fs::write(&script, "edited\n".repeat(40)).unwrap();
    let stale = stdout(recorded.query().arg("--source=spin"));
    assert!(stale.contains("has changed since") && !stale.contains("edited"), "{stale}");
}
